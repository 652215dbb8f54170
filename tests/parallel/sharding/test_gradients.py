"""What is particular to a sharded `.grad`."""

import ctypes

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.dlpack import to_dlpack

from fastdp import FastdpError
from tests.parallel.gradients.test_gradients import grads
from tests.parallel.sharding.helpers import fused_only, sharded
from tests.twins import compare_each, run_fused, settings, weights


def collectives_take_it(job):
    model, optimizer = job.start()
    seen = []

    def communicate():
        a, b, c, d, e, f = grads(model)
        dist.all_reduce(a)
        dist.all_reduce(b.data, dist.ReduceOp.MAX)
        dist.all_reduce(c[2], async_op=True).wait()
        dist.broadcast(d, 1)
        seen.extend(parts := [torch.empty_like(e) for _ in range(job.world_size)])
        dist.all_gather(parts, e)
        f.div_(job.world_size)
        dist.all_reduce(f)

    job.train(model, optimizer, 2, communicate)
    return {"weights": weights(model), "seen": seen}


def read_in_inference_mode(job):
    """There, the operators that may or may not copy reach the tensor as they are."""
    model, optimizer = job.start()
    seen = []

    @torch.inference_mode()
    def read():
        grad = grads(model)[0]
        views = grad.double(), grad.t().contiguous(), grad.t().reshape(-1), grad.flatten()
        seen.extend([*(view.clone() for view in views), grad.cpu().clone(), grad[0, 1].item()])
        grad.reshape(-1)[:3].zero_()

    job.train(model, optimizer, 2, read)
    return {"weights": weights(model), "seen": seen}


def given_data_in_another_layout(job):
    model, optimizer = job.start()
    seen = []

    def assign():
        grad = grads(model)[0]
        grad.data = grad.t().contiguous().t() * 2
        seen.append(grad[1].clone())

    job.train(model, optimizer, 2, assign)
    return {"weights": weights(model), "seen": seen}


def equal_gradients_are_assigned(job):
    model, optimizer = job.start()
    for _ in range(3):
        found = torch.autograd.grad(job.loss(model.module), list(model.parameters()))
        for p, grad in zip(model.parameters(), found, strict=True):
            dist.all_reduce(grad)
            p.grad = grad
        optimizer.step()
    return {"weights": weights(model)}


@fused_only
def unequal_gradients_are_refused(job):
    model, optimizer = job.start()
    before = weights(model)
    for p in model.parameters():
        p.grad = torch.full_like(p, job.rank)
    with pytest.raises(FastdpError, match="was edited differently"):
        optimizer.step()
        job.notice_errors(model)
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)


@fused_only
def an_unequal_write_is_refused(job):
    model, _ = job.start()
    job.loss(model).backward()
    with pytest.raises(FastdpError, match="rank 1"):
        grads(model)[0].add_(job.randn(33, 8))


@fused_only
def an_overwritten_one_is_never_read_as_the_new_one(job):
    model, optimizer = job.start()
    job.train(model, optimizer, 1)
    kept, alias = grads(model)[0], grads(model)[1].detach()
    job.train(model, optimizer, 1)
    for stale in (kept, alias):
        with pytest.raises(FastdpError, match=r"overwritten.*clone\(\)"):
            stale.sum()


@fused_only
def its_memory_can_be_read_and_not_written(job):
    model, optimizer = job.start()
    job.loss(model).backward()
    grad = grads(model)[0]
    lent = torch.from_dlpack(grad)
    assert torch.equal(lent, grad)
    if grad.is_cpu:
        assert ctypes.c_float.from_address(grad.data_ptr()).value == grad[0, 0].item()
        with pytest.raises(ValueError, match="read-only"):
            grad.numpy()[0] = 0
    with pytest.raises(RuntimeError, match=r"'0.weight' is sharded.*clone\(\)"):
        to_dlpack(grad)  # which asks no class, as an extension would not
    lent.zero_()
    with pytest.raises(FastdpError, match=r"'0.weight' is sharded.*written to that copy"):
        optimizer.step()


@fused_only
def it_is_reused_from_step_to_step(job):
    model, optimizer = job.start(model=nn.Linear(8, 3))
    values = []
    job.train(model, optimizer, 3, lambda: values.append(grads(model)[0].sharded_value))
    assert len(set(values)) == 1


@fused_only
def few_whole_gradients_exist_at_once(job):
    """Also when they accumulate without no_sync, and after zero_grad(set_to_none=False)."""
    net = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(48)))
    model, optimizer = job.start(model=net)
    counts = []

    def is_whole(grad):
        value = getattr(grad, "sharded_value", None)
        return (value.addend if value else grad) is not None

    def count(_):
        counts.append(sum(is_whole(p.grad) for p in net.parameters()))

    for layer in net:
        layer.weight.register_hook(count)
    for set_to_none in (True, False, False):
        for _ in range(2):
            job.loss(model).backward()
            count(None)
        optimizer.step()
        optimizer.zero_grad(set_to_none=set_to_none)
    in_a_bucket = len(net) / model.stats()["buckets"]
    assert 0 < max(counts) <= 3 * in_a_bucket < len(net) / 2 and counts[-1] == 0
    assert model.stats()["gathers"] == 0


SCRIPTS = [
    collectives_take_it,
    read_in_inference_mode,
    given_data_in_another_layout,
    equal_gradients_are_assigned,
    an_overwritten_one_is_never_read_as_the_new_one,
    its_memory_can_be_read_and_not_written,
    it_is_reused_from_step_to_step,
    few_whole_gradients_exist_at_once,
    unequal_gradients_are_refused,
    an_unequal_write_is_refused,
]


@sharded
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_sharded_gradient(setting, script):
    compare_each(SCRIPTS, setting, script)


def lone_read_is_refused(job):
    model, optimizer = job.start()
    job.loss(model).backward()
    with pytest.raises(FastdpError, match=r"reading a sharded \.grad.*shard=False"):
        if job.rank == 0:
            grads(model)[0].abs()
        optimizer.step()
        job.notice_errors(model)


@settings(lambda setting: not setting.lone_reads)
def test_a_lone_read_names_the_fix_where_it_cannot_work(setting):
    run_fused(lone_read_is_refused, setting)
