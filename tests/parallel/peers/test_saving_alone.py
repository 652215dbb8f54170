"""One rank reads sharded optimizer state alone, whatever has become of the others."""

import copy
import gc
import logging
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch.optim import AdamW

import fastdp
from fastdp.parallel.peers import peers
from tests.twins import assert_close, compare, run_fused, settings, weights

served = settings(lambda setting: not setting.lone_reads)


def read(optimizer):
    return copy.deepcopy(optimizer.state_dict()["state"])


def saves_last(job, others):
    model, optimizer = job.start(AdamW)
    job.train(model, optimizer, 3)
    result = {"weights": weights(model)}
    if job.rank == 0:
        time.sleep(1.2 * job.fused)
        result["state"] = read(optimizer)
    elif others == "close" and job.fused:
        optimizer.zero_grad()
        model.close()
    elif others == "drop":
        del model, optimizer
        gc.collect()
    return result


@served
@pytest.mark.parametrize("others", ["close", "drop"])
def test_one_rank_saves_after_the_others_have_finished(setting, others):
    compare(saves_last, setting, others, world_size=3)


def loses_an_owner(job, how):
    pids = [None] * job.world_size
    dist.all_gather_object(pids, os.getpid())
    job.options["timeout"] = 60 if how == signal.SIGKILL else 5
    model, optimizer = job.start(AdamW)
    job.train(model, optimizer, 2)
    weights(model)
    dist.barrier()
    if job.rank == 1:
        os.kill(os.getpid(), how)
    time.sleep(0.2)
    problem = "rank 1 has exited" if how == signal.SIGKILL else "5 s of waiting for rank 1 to send"
    with pytest.raises(fastdp.FastdpError, match=problem):
        read(optimizer)
    if how == signal.SIGSTOP:
        os.kill(pids[1], signal.SIGKILL)


@served
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_owner_is_named(setting, how):
    run_fused(loses_an_owner, setting, how, may_die=[1])


def ends_early(job, then):
    model, optimizer = job.start(AdamW)
    job.train(model, optimizer, 2)
    if job.rank == 0:
        with pytest.raises(RuntimeError, match=r"rank 1 has exited|by peer"):
            dist.barrier() if then == "barrier" else job.train(model, optimizer, 1)
    ends_early.kept = model  # until the process ends


@settings(lambda setting: setting.device == "cpu" and not setting.lone_reads)
@pytest.mark.parametrize("then", ["barrier", "train"])
def test_a_rank_does_not_stay_for_ranks_that_wait_for_it(setting, then):
    run_fused(ends_early, setting, then)


def has_no_server(job):
    peers._without_side_channel.add(dist.group.WORLD)
    lines = []
    logging.getLogger("fastdp").addFilter(lambda record: lines.append(record.getMessage()))
    model, optimizer = job.start(AdamW)
    assert job.rank or any("One rank alone cannot read" in line for line in lines)
    job.train(model, optimizer, 1)
    assert len(read(optimizer)) == 6  # on every rank
    job.train(model, optimizer, 1)
    optimizer.consolidate_state_dict()
    assert job.rank != 0 or len(read(optimizer)) == 6
    job.train(model, optimizer, 1)  # after which that consolidation must not count
    with pytest.raises(fastdp.FastdpError, match=r"consolidate_state_dict\(\) on every rank"):
        read(optimizer) if job.rank == 0 else job.train(model, optimizer, 1)
        job.notice_errors(model)


@served
def test_without_a_server_every_rank_must_take_part(setting):
    run_fused(has_no_server, setting)


SCRIPT = """
import sys, time, torch, torch.distributed as dist, fastdp

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}/store", rank=rank, world_size=2)
torch.manual_seed(0)
net = torch.nn.Linear(300, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
model = fastdp.fuse(net, optimizer, transport="gloo", shard=True)
model(torch.arange(300.0)).backward()
optimizer.step()
dist.destroy_process_group()
if rank == 0:
    time.sleep(2)
    torch.save(optimizer.state_dict(), f"{sys.argv[2]}/saved.pt")
"""


def test_a_script_saves_after_its_last_line_on_the_other_rank(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, "-c", SCRIPT, str(rank), tmp_path], env=environment)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    saved = torch.load(tmp_path / "saved.pt")["state"][0]["momentum_buffer"]
    assert_close(saved, torch.arange(300.0)[None], tolerance=0)
