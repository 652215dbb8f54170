"""When a process that serves may end: not too soon, not too late, and cleanly."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from fastdp.errors import TrainingError
from fastdp.parallel.peers import Peers, side_channel
from tests.launch.test_launch import is_running
from tests.parallel.peers.test_peers import CPU, eventually
from tests.programs import ROOT
from tests.ranks import run


def rank_1_ends_first(rank, size, how):
    side_channel._NOT_YET_AT_EXIT_SECONDS = 1
    peers = Peers(None, CPU, 3 if how == "timeout" else 100)
    pid = peers.all_gather_json(os.getpid())[1]
    provider = None if how == "no provider" else lambda ready: [torch.ones(1)] if ready else None
    service = rank_1_ends_first.kept = peers.serve(provider, "ones")
    if rank == 1:
        return
    if how != "no provider":
        time.sleep(1)
        assert service.fetch({1: True})[1][0].item() == 1
    if how == "not yet":
        with pytest.raises(TrainingError, match="its script ended before"):
            service.fetch({1: False})
    if how in ("close", "not yet"):
        service.close()
    elif how == "exchange":
        peers.note_exchange()
    eventually(lambda: not is_running(pid))
    if how == "timeout":
        with pytest.raises(TrainingError, match="rank 1 has exited, and its ones with it"):
            service.fetch({1: True})


@pytest.mark.parametrize("how", ["close", "no provider", "not yet", "exchange", "timeout"])
def test_a_rank_stays_only_while_it_may_be_asked(how):
    run(rank_1_ends_first, 2, how)


def loses_the_owner_half_way(rank, size):
    def provide(_):
        signal.setitimer(signal.ITIMER_REAL, 0.02)  # which ends the process
        return [large]

    large = torch.zeros(200_000_000 * (rank == 1), dtype=torch.uint8)
    service = Peers(None, CPU, 100).serve(provide, "zeros")
    if rank == 1:
        time.sleep(60)
    with pytest.raises(TrainingError, match="rank 1 has exited"):
        service.fetch({1: 0})


def test_an_owner_that_dies_during_its_answer_is_named():
    run(loses_the_owner_half_way, 2, may_die=[1])


def loses_a_rank_while_connecting(rank, size):
    if rank == 2:
        dist.ProcessGroupGloo = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(TrainingError, match="rank 2 has exited"):
        Peers(None, CPU, 100)
    time.sleep(2)  # as long as an interpreter takes to exit


def test_a_rank_that_dies_before_there_is_a_side_channel_is_named():
    run(loses_a_rank_while_connecting, 3, may_die=[2])


ENDS_WITH_CLOSE = """
import os, sys, time, torch, torch.distributed as dist
from fastdp import _C
from fastdp.parallel.peers import Peers

rank = int(sys.argv[1])
for attempt in range(12):
    if child := os.fork():  # each attempt ends an interpreter, and none pays for the imports
        assert os.waitpid(child, 0)[1] == 0, f"attempt {attempt}"
        continue
    store = f"file://{sys.argv[2]}/{attempt}"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    peers = Peers(None, torch.device("cpu"), 60)
    communicator = peers.communicator(_C.CpuDevice())
    peers.serve(lambda _: [torch.ones(9)], "ones").fetch({1 - rank: 0})
    dist.barrier()
    del communicator
    peers.close()
    time.sleep(0.015 * attempt)  # so that the exit meets each stage of the thread's end
    break
"""


def test_a_script_that_ends_with_close_exits_cleanly(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", ENDS_WITH_CLOSE]
    ranks = [subprocess.Popen([*command, rank, tmp_path], env=environment) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
