"""A rank that fails while fastdp builds its own Gloo group: the others raise, and name it.

An error at `timeout` reads differently, so the right one shows that the fault was noticed.
"""

import threading

import pytest
import torch.distributed as dist
from torch import nn, optim

import fastdp
from tests.parallel.peers.test_failures import die, meet_at_rank_0
from tests.ranks import run


def refuse(*_):
    raise RuntimeError("Too many open files")


def hang(*_):
    threading.Event().wait()


def fails_to_connect(rank, world_size, victim, fault, message, timeout):
    meet_at_rank_0(rank, world_size)
    if rank == victim:
        dist.ProcessGroupGloo = fault
    net = nn.Linear(2, 2)
    with pytest.raises(fastdp.FastdpError, match=message):
        fastdp.fuse(net, optim.SGD(net.parameters()), transport="gloo", timeout=timeout)
    if fault is not die:
        dist.barrier()  # the script's own group still works


@pytest.mark.parametrize(
    ("victim", "fault", "message", "timeout"),
    [
        (1, refuse, "rank 1 could not connect .*Too many open files", 100),
        (1, die, "rank 1 has exited", 100),
        (0, die, "rank 0 has exited", 100),
        (1, hang, "rank 1 did not connect over Gloo within 3 s", 3),
    ],
)
def test_a_rank_that_cannot_connect_is_named(victim, fault, message, timeout):
    run(fails_to_connect, 2, victim, fault, message, timeout, may_die=[victim] * (fault is die))
