"""A rank dies, freezes or runs dry: the others end, and name it.

These ranks have no launcher. Nothing here is timed, but an error at `timeout` reads differently,
so an error of the right kind shows that the fault was noticed rather than waited out.
"""

import gc
import logging
import os
import signal
import socket
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import fastdp
from fastdp.parallel.wrapper import coordinator_of
from tests.ranks import run
from tests.twins import SETTINGS, Job, assert_close, run_fused, settings, weights

on_cpus = settings(lambda s: s.device == "cpu" and s.shard == (s.transport == "peer"))


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def meet_at_rank_0(rank, world_size):
    """Starts the group again around a store that rank 0 hosts, as `env://` does."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = [listener.getsockname()[1]]
    dist.broadcast_object_list(port)
    dist.barrier()
    dist.destroy_process_group()
    options = {"master_listen_fd": listener.detach()} if rank == 0 else {}
    store = dist.TCPStore(
        "127.0.0.1", *port, world_size, rank == 0, timedelta(seconds=60), **options
    )
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)


def loses_a_rank(job, victim, moment):
    meet_at_rank_0(job.rank, job.world_size)
    model, optimizer = job.start()
    job.train(model, optimizer, 2)
    dist.barrier()
    if job.rank == victim:
        if moment == "backward":  # some buckets have left
            model.module[0].weight.register_hook(die)
        if moment == "step":
            optimizer.register_step_pre_hook(die)
        if moment != "between":
            job.train(model, optimizer, 1)
        time.sleep(0.2)  # for the others to leave the barrier
        die()
    # A step that is not sharded needs no other rank, so the loss shows in the next backward pass.
    steps = 2 if moment == "step" and not job.setting.shard else 1
    with pytest.raises(RuntimeError, match=f"rank {victim} has exited") as caught:
        job.train(model, optimizer, steps)
    assert isinstance(caught.value, fastdp.FastdpError)
    assert len(optimizer.state_dict()["state"]) == 6
    time.sleep(0.5)  # as long as an interpreter takes to exit


@pytest.mark.alone
@on_cpus
@pytest.mark.parametrize(
    ("victim", "moment"), [(1, "between"), (1, "backward"), (2, "step"), (0, "backward")]
)
def test_a_killed_rank_is_named(setting, victim, moment):
    run_fused(loses_a_rank, setting, victim, moment, world_size=3, may_die=[victim])


def one_engine_fails(job):
    model, optimizer = job.start()
    if job.rank == 1:
        coordinator_of(model).plan.engine.fail("its own reason")
    else:
        with pytest.raises(RuntimeError, match="rank 1 failed: its own reason"):
            job.train(model, optimizer, 1)
    dist.distributed_c10d._get_default_store().set(f"done {job.rank}", "")
    dist.distributed_c10d._get_default_store().wait(["done 0", "done 2"])


@on_cpus
def test_a_rank_that_fails_and_lives_on_is_named(setting):
    run_fused(one_engine_fails, setting, world_size=3)


def runs_out_of_batches(job, then):
    model, optimizer = job.start()
    job.train(model, optimizer, 2)
    if job.rank != 1:
        with pytest.raises(RuntimeError, match=r"rank 1 .*batches") as caught:
            job.train(model, optimizer, 1)
        assert (then == "barrier") == ("barrier()" in str(caught.value))
    if then == "barrier":
        dist.barrier()


@on_cpus
@pytest.mark.parametrize("then", ["barrier", "exit"])
def test_a_rank_that_runs_out_of_batches_is_named(setting, then):
    run_fused(runs_out_of_batches, setting, then, world_size=3)


def waits_for_a_slow_rank(job):
    pair = dist.new_group([1, 2])
    model, optimizer = job.start()
    if job.rank == 2:
        time.sleep(2.5)
    if job.rank:  # rank 1 is in a barrier, but not for rank 0
        dist.barrier(pair)
    job.train(model, optimizer, 1)


@on_cpus
def test_a_slow_rank_is_no_fault(setting):
    run_fused(waits_for_a_slow_rank, setting, world_size=3)


def freezes(rank, world_size):
    """Both transports at once, since this takes over 30 s."""
    groups = [dist.new_group([0, 1, 2]), dist.new_group([3, 4, 5])]
    pids = [None] * world_size
    dist.all_gather_object(pids, os.getpid())
    options = {"process_group": groups[rank // 3], "timeout": 33}
    job = Job(rank % 3, 3, SETTINGS[[0, 3][rank // 3]], options=options)
    model, optimizer = job.start()
    if job.rank == 1:
        time.sleep(2)  # for the others to finish setting up
        os.kill(os.getpid(), signal.SIGSTOP)
    lines = []
    logging.getLogger("fastdp").addFilter(lambda record: lines.append(record.getMessage()))
    with pytest.raises(fastdp.FastdpError, match="after 33 s of waiting for rank 1 to") as caught:
        job.train(model, optimizer, 1)
    assert isinstance(caught.value, TimeoutError) or "failed: " in str(caught.value)
    assert len(lines) == 1 and "has waited 30 s for rank 1 to" in lines[0]
    time.sleep(2)
    if job.rank == 0:
        os.kill(pids[rank + 1], signal.SIGKILL)


def test_a_frozen_rank_is_logged_and_then_named():
    run(freezes, 6, may_die=[1, 4])


def is_interrupted(job):
    model, optimizer = job.start()
    store = dist.distributed_c10d._get_default_store()
    if job.rank == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            job.train(model, optimizer, 1)
        store.set("interrupted", "")
    store.wait(["interrupted"])


@pytest.mark.alone
@on_cpus
def test_ctrl_c_ends_a_wait(setting):
    run_fused(is_interrupted, setting)


def forks_a_worker(job):
    held = list(job.start(model=nn.Linear(8, 3)))
    job.train(*held, 1)
    before = weights(held[0])

    def in_the_worker(_):
        with torch.no_grad():
            job.loss(held[0])
        with pytest.raises(fastdp.FastdpError, match="forked process"):
            job.loss(held[0])
        held.clear()
        gc.collect()  # the worker's copy of the engine goes, and the rank's must not

    loader = DataLoader(
        [0], num_workers=1, worker_init_fn=in_the_worker, multiprocessing_context="fork"
    )
    assert len(list(loader)) == 1
    assert_close(weights(held[0]), before, tolerance=0)
    time.sleep(0.1 * job.rank)  # long enough for the other rank to check that this one lives
    job.train(*held, 2)


@on_cpus
def test_a_forked_worker_neither_uses_nor_ends_the_engine(setting):
    run_fused(forks_a_worker, setting)
