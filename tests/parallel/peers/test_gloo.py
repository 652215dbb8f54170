"""The reduce-scatter and all-gather that fastdp builds from Gloo's sends and receives."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import fastdp
from fastdp import _C
from fastdp.parallel.peers import Peers
from fastdp.parallel.peers.gloo import GlooCommunicator
from fastdp.tensors import NATIVE_DTYPES
from tests.ranks import run


class Lent:
    """A tensor in the place of one of the engine's buffers."""

    def __init__(self, tensor):
        self.bytes = tensor.nbytes
        self.to_dlpack = tensor.view(torch.uint8).flatten().__dlpack__


def connect(timeout=60):
    peers = connect.kept = Peers(None, torch.device("cpu"), timeout)
    return GlooCommunicator(peers._private_gloo_group(timeout), peers._waiter)


def exchanges(rank, size):
    gloo = connect()
    for dtype, native in NATIVE_DTYPES.items():
        for count in (64, 300_000):
            terms = torch.randn(size, size, count, generator=torch.Generator().manual_seed(0))
            terms = terms.to(dtype)
            expected = sum(term.float() for term in terms).to(dtype)
            data = terms[rank].clone()
            gloo.reduce_scatter(Lent(data), native)
            gloo.wait()
            assert torch.equal(data[rank], expected[rank])
            gloo.all_gather(Lent(data))
            gloo.wait()
            assert torch.equal(data, expected)

    # Gathers arrive while the caller does something else.
    buckets = [torch.full((size, 500_000), float(rank)) for _ in range(8)]
    for bucket in buckets:
        gloo.all_gather(Lent(bucket))
    deadline = time.monotonic() + 30
    while not all(bucket[:, -1].tolist() == list(range(size)) for bucket in buckets):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    gloo.wait()


@pytest.mark.parametrize("size", [2, 4])
def test_sums_are_in_rank_order_and_gathers_need_no_caller(size):
    run(exchanges, size)


def loses_a_rank(rank, size, how):
    pids = [None] * size
    dist.all_gather_object(pids, os.getpid())
    gloo = connect(timeout=60 if how == signal.SIGKILL else 2)
    data = torch.zeros(size, 20_000_000)
    dist.barrier()
    time.sleep(0.1 * (rank == 1))  # so that its data leaves at once
    gloo.reduce_scatter(Lent(data), _C.DType.FLOAT32)
    if rank == 1:
        os.kill(os.getpid(), how)
    problem = "rank 1 has exited" if how == signal.SIGKILL else "2 s of waiting for rank 1 to"
    with pytest.raises(fastdp.FastdpError, match=problem):
        gloo.wait()
    time.sleep(1)
    if rank == 0 and how == signal.SIGSTOP:
        os.kill(pids[1], signal.SIGKILL)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_rank_that_is_lost_half_way_through_a_transfer_is_named(how):
    run(loses_a_rank, 3, how, may_die=[1])
