"""Our transfers beside the script's own collectives: their order, their number and the waits."""

import functools
import gc
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fastdp
from fastdp.parallel.parameters import ParameterInfo
from fastdp.parallel.update.fused import FusedUpdate
from fastdp.parallel.wrapper import coordinator_of
from tests.cuda.simulation import (
    blocking_calls,
    claiming_to_capture,
    nccl_launches,
    needs_simulation,
)
from tests.twins import Setting, assert_close, compare_each, weights

NCCL = Setting("cuda", "nccl", False)
CYCLES = 400_000_000  # a fifth of a second


def both_ways(script):
    """Of DDP and of fastdp, each on a new "nccl" group and from the same seed."""
    results = []
    for wrap in (DistributedDataParallel, fastdp.fuse):
        gc.collect()
        torch.manual_seed(dist.get_rank())
        results.append(script(wrap, dist.new_group(backend="nccl")))
    return results


def normed(group):
    layers = (nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh()) for _ in range(4))
    return nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(*layers), group).cuda()


def sync_batch_norm_overlaps(job):
    def script(wrap, group):
        net = normed(group)
        model, counts = wrap(net, process_group=group, bucket_cap_mb=0.001), []
        net[0][0].weight.register_hook(lambda _: counts.append(nccl_launches()))
        for _ in range(3):
            net.zero_grad()
            loss = model(torch.randn(5, 16).cuda()).square().mean()
            before = nccl_launches()
            loss.backward()
        return [p.grad for p in net.parameters()], counts[-1] - before - len(net)

    (expected, theirs), (actual, ours) = both_ways(script)
    assert_close(actual, expected)
    assert ours >= theirs > 1, (ours, theirs)  # buckets that left before the first layer

    model = fastdp.fuse(normed(None), find_unused_parameters=True)
    assert model.stats()["overlap"] == "none"


def delay_side_stream(engine):
    """Returns the end of the delay."""
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(CYCLES)
        engine.follow(stream.cuda_stream)
        return stream.record_event()


def sync_batch_norm_waits_for_the_buckets(job):
    net = normed(group := dist.new_group(backend="nccl"))
    model = fastdp.fuse(net, process_group=group, bucket_cap_mb=0.001)
    engine, ends, passed = coordinator_of(model).plan.engine, [], []

    def look(_):
        torch.cuda.current_stream().synchronize()
        passed.append(ends[-1].query())

    net[1][0].weight.register_hook(lambda _: ends.append(delay_side_stream(engine)))
    net[0][0].weight.register_hook(look)
    for _ in range(2):
        model(torch.randn(5, 16).cuda()).square().mean().backward()
    assert passed == [True, True]


def a_collective_after_step_waits_for_the_gathers(job):
    net, group = job.mlp(), dist.new_group(backend="nccl")
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    model = fastdp.fuse(net, optimizer, process_group=group, overlap="forward")
    dist.all_reduce(total := torch.ones(1, device="cuda"), group=group)  # NCCL connects
    job.train(model, optimizer, 2)
    end = delay_side_stream(coordinator_of(model).plan.engine)  # as if the gathers were slow
    before = blocking_calls()
    dist.all_reduce(total, group=group)
    assert blocking_calls() == before
    torch.cuda.current_stream().synchronize()
    assert end.query()
    model.close()


def buffers_and_channels_last_cost_what_they_cost_ddp(job):
    def script(wrap, group):
        layers = nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 1, 3), nn.BatchNorm2d(1)
        net = nn.Sequential(*layers).cuda().to(memory_format=torch.channels_last)
        model, optimizer = wrap(net, process_group=group), torch.optim.SGD(net.parameters(), 0.01)
        # Which strides a convolution gives to dimensions of size 1 depends on the library.
        net[0].weight.register_hook(lambda g: g.as_strided(g.shape, (4, 1, 7, 7)).clone())
        for _ in range(3):
            inputs = torch.randn(2, 4, 5, 5).cuda().to(memory_format=torch.channels_last)
            optimizer.zero_grad()
            before = nccl_launches()
            (model(inputs) - 1).pow(3).mean().backward()
            optimizer.step()
        assert net[0].weight.grad.stride() != net[0].weight.stride()
        return weights(net), nccl_launches() - before

    with (
        mock.patch.object(ParameterInfo, "conform", side_effect=AssertionError),
        mock.patch.object(FusedUpdate, "_add_irregular", side_effect=AssertionError),
    ):
        (expected, theirs), (actual, ours) = both_ways(script)
    assert_close(actual, expected)
    assert ours == 2 <= theirs, (ours, theirs)  # the buffers, and the one bucket


def join_waits_no_more_than_ddp(job):
    def script(wrap, group):
        net = job.mlp()
        net[0].requires_grad_(False)
        model, optimizer = wrap(net, process_group=group), torch.optim.SGD(net.parameters(), 0.1)
        inputs, waits = torch.randn(5, 8).cuda(), []
        for unfreezes in (False, True):
            with model.join():
                for step in range(4 + 2 * job.rank):
                    net[0].requires_grad_(unfreezes and step == 4)  # no new plan may begin
                    before = blocking_calls()
                    optimizer.zero_grad()
                    model(inputs).square().mean().backward()
                    net[0].zero_grad()
                    optimizer.step()
                    waits.append(blocking_calls() - before)
        return weights(net), waits[3]

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Training goes on")
        (expected, theirs), (actual, ours) = both_ways(script)
    assert_close(actual, expected)
    assert ours == 0 <= theirs, (ours, theirs)


def join_survives_a_rank_that_evaluated_alone(job):
    def script(wrap, group):
        net = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)).cuda()
        model, optimizer = wrap(net, process_group=group), torch.optim.SGD(net.parameters(), 0.1)
        inputs = torch.randn(5, 8).cuda() + job.rank
        for _ in range(2):
            with model.join():
                for _ in range(2 + job.rank):
                    optimizer.zero_grad()
                    model.train()(inputs).pow(3).mean().backward()
                    optimizer.step()
            if job.rank == 0:  # which DDP allows only on the plain model
                with torch.no_grad():
                    (net if type(model) is DistributedDataParallel else model).eval()(inputs)
        return weights(net)

    expected, actual = both_ways(script)
    assert_close(actual, expected)


def a_model_may_be_collected_during_a_capture(job):
    model, optimizer = job.start()
    job.train(model, optimizer, 1)
    coordinator = weakref.ref(coordinator_of(model))
    with torch.cuda.stream(torch.cuda.Stream()), claiming_to_capture():
        del model, optimizer
        gc.collect()
    assert coordinator() is None


SCRIPTS = [
    sync_batch_norm_overlaps,
    sync_batch_norm_waits_for_the_buckets,
    a_collective_after_step_waits_for_the_gathers,
    buffers_and_channels_last_cost_what_they_cost_ddp,
    join_waits_no_more_than_ddp,
    join_survives_a_rank_that_evaluated_alone,
    a_model_may_be_collected_during_a_capture,
]


def checked(script, job):
    if job.fused:
        script(job)
    return {"weights": {}}


CHECKS = [functools.partial(checked, script) for script in SCRIPTS]


@needs_simulation
@pytest.mark.cuda_core
@pytest.mark.parametrize("check", CHECKS, ids=[script.__name__ for script in SCRIPTS])
def test_beside_ddp(check):
    compare_each(CHECKS, NCCL, check)
