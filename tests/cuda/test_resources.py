"""What a model on a GPU holds while it trains, and gives back afterwards."""

import gc
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fastdp
from fastdp.parallel.wrapper import coordinator_of
from tests.cuda.simulation import live_objects, needs_simulation
from tests.cuda.toolkit import needs_gpu
from tests.twins import Setting, run_fused, settings

NCCL = Setting("cuda", "nccl", False)


def eventually(read, expected):
    """Other threads do the freeing."""
    deadline = time.monotonic() + 30
    while read() != expected and time.monotonic() < deadline:
        time.sleep(0.02)
    assert read() == expected, (read(), expected)


def peak_and_wrapped(job, wrap, is_view):
    nccl = dist.new_group(backend="nccl")  # an old one frees DDP's bucket at its next call
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    net = nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 256), nn.Linear(256, 256)).cuda()
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)  # torch's leanest
    plain = torch.cuda.memory_allocated()
    model = wrap(net, process_group=nccl, gradient_as_bucket_view=is_view)
    wrapped = torch.cuda.memory_allocated() - plain
    job.train(model, optimizer, 3)
    return torch.cuda.max_memory_allocated() - before, wrapped


def peaks(job):
    job.loss(job.mlp()).backward()  # cuBLAS keeps the workspaces that it takes here
    for is_view in (False, True):
        theirs, _ = peak_and_wrapped(job, DistributedDataParallel, is_view)
        ours, buckets = peak_and_wrapped(job, fastdp.fuse, is_view)
        assert buckets >= 4 * (9 + 257 + 257) * 256, (is_view, buckets)
        assert ours <= theirs, (is_view, ours, theirs)


@needs_gpu
@pytest.mark.cuda_core
def test_torch_counts_the_buckets_and_the_peak_is_no_more_than_ddps():
    run_fused(peaks, NCCL)


def held():
    gc.collect()
    torch.cuda.empty_cache()
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "CUDA's and NCCL's objects": live_objects(),
        "bytes": torch.cuda.memory_allocated(),
    }


def comes_and_goes(job):
    job.loss(job.mlp()).backward()  # starts autograd's threads
    dist.all_reduce(job.randn(1))  # and the streams that torch's group uses
    net = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)).cuda()
    before = held()
    # The simulation starts one for the default stream, on which "nccl" packs its buckets.
    before["threads"] += job.setting.transport == "nccl"
    for closes in (True, False):
        model, optimizer = job.start(model=net)
        job.train(model, optimizer, 2)
        assert all(held()[what] > count for what, count in before.items())
        optimizer.zero_grad()
        if closes:
            model.close()
            optimizer.state.clear()
        else:
            del model, optimizer
        eventually(held, before)


@needs_simulation
@settings(lambda setting: setting.device == "cuda" and not setting.shard)
def test_a_closed_or_dropped_model_frees_its_communicator_threads_and_memory(setting):
    run_fused(comes_and_goes, setting)


def hands_over_ahead_of_rank_1(job):
    store = dist.distributed_c10d._get_default_store()
    model, optimizer = job.start()
    job.train(model, optimizer, 4)
    coordinator = coordinator_of(model)
    before = torch.cuda.memory_allocated()
    if job.rank == 1:
        store.wait(["rank 0 has gone on"])
    with torch.cuda.stream(torch.cuda.Stream()):  # so that only this one waits for rank 1
        torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
        coordinator.average_now()
    coordinator.hand_over("the test says so")
    if job.rank == 0:
        assert torch.cuda.memory_allocated() == before
        store.set("rank 0 has gone on", "")
    eventually(lambda: torch.cuda.memory_allocated() < before, True)


@needs_gpu
def test_buckets_that_are_in_use_are_freed_later_and_nobody_waits_for_that():
    run_fused(hands_over_ahead_of_rank_1, NCCL)
