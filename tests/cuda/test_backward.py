"""What a backward pass on GPUs holds, launches and lets a hook see, beside DDP's."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fastdp
from fastdp.parallel.wrapper import coordinator_of
from tests.cuda.simulation import kernel_launches, needs_simulation
from tests.cuda.toolkit import needs_gpu
from tests.twins import Setting, compare_each, run_fused, weights

NCCL = Setting("cuda", "nccl", False)


def a_hook_reads_a_gradient_that_has_left(job):
    """It is still this rank's own, however long the hook waits."""
    model, optimizer = job.start()
    first, *_, last = model.parameters()
    seen = []

    def look(_):
        torch.cuda.synchronize()
        seen.append(last.grad.clone())

    first.register_hook(look)
    job.train(model, optimizer, 3)
    return {"weights": weights(model), "seen": seen}


def with_views(job):
    """New gradients, zeroed ones and accumulated ones, in fp32 and in bf16."""
    job.options = job.options | {"gradient_as_bucket_view": True}
    net = job.mlp()
    net[0].bias.data = net[0].bias.data.bfloat16()
    net[0].forward = lambda inputs: inputs @ net[0].weight.T + net[0].bias
    model, optimizer = job.start(model=net, gradient_as_bucket_view=True)
    grads = []
    for step in range(4):
        optimizer.zero_grad(set_to_none=step != 1)
        if step == 2:
            with model.no_sync():
                job.loss(model).backward()
        job.loss(model).backward()
        grads.append([parameter.grad.clone() for parameter in model.parameters()])
    return {"weights": weights(model), "grads": grads}


class OnTwoStreams(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        self.streams = [torch.cuda.Stream(), torch.cuda.Stream()] * 2

    def forward(self, hidden):
        last = callers = torch.cuda.current_stream()
        for layer, stream in zip(self.layers, self.streams, strict=True):
            stream.wait_stream(last)
            hidden.record_stream(last := stream)
            with torch.cuda.stream(stream):
                hidden = layer(hidden).tanh()
        callers.wait_stream(last)
        hidden.record_stream(callers)
        return hidden


def with_gradients_from_two_streams(job):
    model, optimizer = job.start(model=OnTwoStreams())
    job.train(model, optimizer, 4)
    return {"weights": weights(model)}


SCRIPTS = [a_hook_reads_a_gradient_that_has_left, with_views, with_gradients_from_two_streams]


@needs_gpu
@pytest.mark.cuda_core
@pytest.mark.parametrize("script", SCRIPTS)
def test_gradients_are_packed_on_their_own_streams_with_ddps_results(script):
    compare_each(SCRIPTS, NCCL, script)


def peak_and_launches(job, wrap, is_view):
    """Of a steady backward pass: its bytes, and the launches of our own kernels."""
    gc.collect()
    nccl, before = dist.new_group(backend="nccl"), torch.cuda.memory_allocated()
    net = nn.Sequential(nn.Linear(8, 64), *(nn.Linear(64, 64) for _ in range(5))).cuda()
    model = wrap(net, process_group=nccl, gradient_as_bucket_view=is_view, bucket_cap_mb=0.03)
    for _ in range(3):
        net.zero_grad()
        loss = job.loss(model)
        torch.cuda.reset_peak_memory_stats()
        launches = kernel_launches()
        loss.backward()
    return torch.cuda.max_memory_allocated() - before, kernel_launches() - launches, model


def views_save_the_gradients_and_both_copies(job):
    launches = {}
    for is_view in (False, True):
        theirs = peak_and_launches(job, DistributedDataParallel, is_view)[0]
        ours, launches[is_view], model = peak_and_launches(job, fastdp.fuse, is_view)
        assert ours <= theirs, (is_view, ours, theirs)
        buckets = model.stats()["buckets"]
        model.close()
    assert buckets > 1 and launches[False] - launches[True] == 2 * buckets, (launches, buckets)

    shared = nn.Linear(8, 8).cuda()
    net = nn.Sequential(shared)
    net.forward = lambda x: checkpoint(shared, shared(x), use_reentrant=True)
    model = fastdp.fuse(net, gradient_as_bucket_view=True)
    with pytest.raises(fastdp.FastdpError, match="second gradient"):  # DDP raises too
        job.loss(model).backward()
    assert coordinator_of(model).plan.engine.buckets_sent == 0


@needs_simulation
@pytest.mark.cuda_core
def test_a_gradient_goes_into_its_view_in_one_pass_and_is_freed_as_under_ddp():
    run_fused(views_save_the_gradients_and_both_copies, NCCL)
