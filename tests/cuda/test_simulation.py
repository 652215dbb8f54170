"""The simulation itself, on which the results of the other tests rest."""

import pytest
import torch
import torch.distributed as dist

from tests.cuda.simulation import configure, nccl_launches, needs_simulation
from tests.programs import python
from tests.ranks import run

pytestmark = [needs_simulation, pytest.mark.cuda_core]


def collectives(rank, size):
    nccl = dist.new_group(backend="nccl")
    for dtype in (torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.float64):
        results = []
        for group, device in ((None, "cpu"), (nccl, "cuda")):  # Gloo is the reference
            ours = (torch.arange(4 * size) * (rank + 1)).to(device, dtype)
            total, largest, at_root, copy, received = (ours.clone() for _ in range(5))
            gathered, part = ours.repeat(size), ours[:4].clone()
            dist.all_reduce(total, group=group)
            dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
            dist.reduce(at_root, 1, group=group)
            dist.broadcast(copy, 2, group=group)
            dist.all_gather_into_tensor(gathered, ours, group=group)
            dist.reduce_scatter_tensor(part, ours, group=group)
            ring = [
                dist.P2POp(dist.isend, ours, (rank + 1) % size, group),
                dist.P2POp(dist.irecv, received, (rank - 1) % size, group),
            ]
            for work in dist.batch_isend_irecv(ring):
                work.wait()
            results.append([total, largest, at_root * (rank == 1), copy, gathered, part, received])
        torch.testing.assert_close(*results, rtol=0, atol=0, check_device=False)
    large = torch.ones(1 << 19, device="cuda")  # more than a pipe holds
    dist.all_reduce(large, group=nccl)
    assert large.eq(size).all()
    return nccl_launches()


def test_nccl_gives_gloos_results_and_counts_a_group_once():
    assert run(collectives, 3, device="cuda") == [5 * 7 + 1] * 3


def read_behind_a_copy(rank, size):
    configure(lag_us=300_000)
    source, target = torch.ones(4).pin_memory(), torch.zeros(4, device="cuda")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        target.copy_(source, non_blocking=True)
    early = target.clone()
    torch.cuda.current_stream().wait_stream(side)
    return early.sum().item(), target.sum().item()


def test_an_operator_that_does_not_wait_reads_old_values():
    assert run(read_behind_a_copy, 1, device="cuda") == [(0, 4)]


def test_a_kernel_that_does_not_wait_for_torch_ends_the_process():
    script = """
import torch, fastdp
model = torch.nn.Linear(2, 2).cuda()
optimizer = torch.optim.SGD(model.parameters())
model = fastdp.fuse(model, optimizer)
model(torch.ones(2).cuda()).sum().backward()
with torch.cuda.stream(torch.cuda.Stream()):
    optimizer.step()
"""
    assert "MISSING STREAM WAIT" in python("-c", script, check=False).stderr
