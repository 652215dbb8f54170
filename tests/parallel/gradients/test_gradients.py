"""What scripts do with `.grad` between backward() and step()."""

import contextlib
import copy
import io
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm

from tests.twins import compare, compare_each, run_fused, settings, weights


def grads(model):
    return [p.grad for p in model.parameters()]


def assert_no_gather(job, model):
    assert not job.fused or model.stats()["gathers"] == 0


def clip_by_norm(job):
    model, optimizer = job.start()
    norms = []

    def clip():
        norms.append(clip_grad_norm_(model.parameters(), 0.5))
        norms.append(clip_grad_norm_(model.parameters(), 0.3, foreach=False))
        norms.append(get_total_norm(grads(model)[:3]))
        clip_grads_with_norm_(list(model.parameters())[:3], 0.1, norms[-1])
        norms.extend(g.data.norm() for g in grads(model))

    job.train(model, optimizer, 5, clip)
    assert_no_gather(job, model)
    return {"weights": weights(model), "norms": norms}


def clip_otherwise(job):
    model, optimizer = job.start()
    norms = []

    def clip():
        norms.append(clip_grad_norm_(model.parameters(), 0.2, norm_type=math.inf))
        clip_grad_value_(model.parameters(), 0.05)
        norms.append(clip_grad_norm_(model.parameters(), 0.3))
        for p in model.parameters():  # adaptive clipping, by rows
            rows = p.grad.detach().norm(2, dim=-1, keepdim=True).clamp(min=1e-6)
            p.grad.detach().copy_(torch.where(rows < 0.02, p.grad, p.grad * (0.02 / rows)))

    job.train(model, optimizer, 5, clip)
    return {"weights": weights(model), "norms": norms}


def scaler_with_an_inf_on_one_rank(job):
    results = []
    for fused in (False, True):
        net = job.mlp()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9, fused=fused)
        model = job.wrap(net, optimizer)
        scaler = torch.amp.GradScaler(job.device.type, init_scale=1024, growth_interval=2)
        for step in range(8):
            optimizer.zero_grad()
            poison = math.inf if step in (2, 5) and job.rank == 1 else 1
            scaler.scale(job.loss(model) * poison).backward()
            if step % 2:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            results.append(scaler.get_scale())
        assert_no_gather(job, model)
        results.append(weights(model))
    return {"weights": results}


def autocast(job):
    model, optimizer = job.start()
    with torch.autocast(job.device.type, torch.bfloat16):
        loss = job.loss(model)
    loss.backward()
    optimizer.step()
    return {"weights": weights(model)}


def read_in_every_way(job):
    model, optimizer = job.start()
    seen = []

    def read():
        first, second, third, *_ = grads(model)
        seen.extend([first.clone(), first.abs().max(), first[1, 2].item(), second.tolist()])
        seen.append(torch.cat([g.flatten() for g in grads(model)]))
        seen.append(torch.from_numpy(third.cpu().numpy().copy()))
        seen.append(copy.deepcopy(second))
        stored = io.BytesIO()
        torch.save(third, stored)
        seen.append(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
        assert first.data_ptr() and "tensor([" in f"{first!r}" and "tensor([" in f"{first}"

    job.train(model, optimizer, 3, read)
    seen.append(grads(model)[-1].clone())  # step() leaves gradients alone
    return {"weights": weights(model), "seen": seen}


def edit_in_every_way(job):
    model, optimizer = job.start()

    def edit():
        a, b, c, d, e, f = model.parameters()
        a.grad.data.clamp_(-0.01, 0.01)
        a.grad[0] = 1
        b.grad.add_(b.data, alpha=0.5)
        b.grad /= 3
        c.grad.view(-1)[::2].zero_()
        c.grad.data *= 2
        d.grad.data = d.grad.data.sign()
        e.grad.mul_(torch.arange(17.0, device=job.device) / 17)
        dist.all_reduce(f.grad)

    job.train(model, optimizer, 4, edit)
    return {"weights": weights(model)}


def assign_and_clear(job):
    model, optimizer = job.start()

    def assign():
        a, b, c, d, e, _ = model.parameters()
        a.grad = a.grad * 0.5
        b.grad = None
        c.grad = torch.full_like(c, 0.1).t().contiguous().t()
        d.grad.mul_(0.25)
        e.grad.zero_()

    job.train(model, optimizer, 4, assign)
    return {"weights": weights(model)}


def accumulate(job):
    model, optimizer = job.start()
    # Whether each micro-batch synchronises.
    for pattern in ["001", "111", "101", "0101", "1", "01"]:
        for position, synchronised in enumerate(map(int, pattern)):
            if position % 2:
                model.require_backward_grad_sync = bool(synchronised)
                job.loss(model).backward()
                model.require_backward_grad_sync = True
            else:
                with contextlib.nullcontext() if synchronised else model.no_sync():
                    job.loss(model).backward()
            if synchronised:
                clip_grad_norm_(model.parameters(), 0.8)
        optimizer.step()
        if pattern != "0101":  # never clearing is accumulation too
            optimizer.zero_grad()
    assert_no_gather(job, model)
    return {"weights": weights(model)}


def read_and_edit_while_accumulating(job):
    model, optimizer = job.start()
    seen = []
    for _ in range(2):
        optimizer.zero_grad()
        job.loss(model).backward()
        grads(model)[0].view(-1)[:50].zero_()
        grads(model)[1].clamp_(-0.01, 0.01)
        with model.no_sync():
            job.loss(model).backward()
        seen.append(grads(model)[2].clone())  # the average so far, plus this rank's own
        job.loss(model).backward()
        optimizer.step()
    return {"weights": weights(model), "seen": seen}


def every_zero_grad(job):
    net = job.mlp()
    optimizer = torch.optim.SGD(net.parameters(), 0.05, 0.9, weight_decay=0.1, foreach=True)
    model = job.wrap(net, optimizer)
    for step in range(12):
        owner, to_none = [model, optimizer][step % 2], bool(step // 2 % 2)
        loss = job.loss(model)
        owner.zero_grad(set_to_none=to_none)  # between forward and backward
        loss.backward()
        if step in (5, 6):  # a step on zeros still decays; one on nothing does not
            owner.zero_grad(set_to_none=to_none)
        if step != 9:
            optimizer.step()
    assert_no_gather(job, model)
    return {"weights": weights(model)}


def penalty_and_second_order(job):
    model, optimizer = job.start()
    for _ in range(3):
        optimizer.zero_grad()
        inputs = job.randn(5, 8).requires_grad_()
        outputs = model(inputs).square().mean()
        (slope,) = torch.autograd.grad(outputs, inputs, create_graph=True)
        (outputs + slope.square().sum()).backward()
        optimizer.step()
    return {"weights": weights(model)}


def hooks_of_the_scripts_own(job):
    model, optimizer = job.start()
    first, second, *_ = model.parameters()
    seen = []
    first.register_hook(lambda grad: grad * 2)
    second.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    job.train(model, optimizer, 3)
    return {"weights": weights(model), "seen": seen}


def views_of_a_flat_buffer(job):
    model, optimizer = job.start()
    sizes = [p.numel() for p in model.parameters()]
    flat = torch.zeros(sum(sizes), device=job.device)
    for p, part in zip(model.parameters(), flat.split(sizes), strict=True):
        p.grad = part.view_as(p)
    for _ in range(3):
        flat.zero_()
        job.loss(model).backward()
        flat.clamp_(-0.05, 0.05)
        optimizer.step()
    return {"weights": weights(model)}


def a_cached_list_of_gradients(job):
    model, optimizer = job.start()
    cached = None
    for _ in range(4):
        optimizer.zero_grad(set_to_none=False)
        job.loss(model).backward()
        cached = cached or grads(model)
        torch._foreach_mul_(cached, (0.1 / get_total_norm(cached)).clamp(max=1))
        optimizer.step()
    assert_no_gather(job, model)
    return {"weights": weights(model)}


def clipped_twice_over(job):
    model, optimizer = job.start()
    parameters = list(model.parameters())
    job.train(model, optimizer, 3, lambda: clip_grad_norm_(parameters + parameters[-2:], 0.5))
    return {"weights": weights(model)}


IDIOMS = [
    views_of_a_flat_buffer,
    a_cached_list_of_gradients,
    clipped_twice_over,
    clip_by_norm,
    clip_otherwise,
    scaler_with_an_inf_on_one_rank,
    autocast,
    read_in_every_way,
    edit_in_every_way,
    assign_and_clear,
    accumulate,
    read_and_edit_while_accumulating,
    every_zero_grad,
    penalty_and_second_order,
    hooks_of_the_scripts_own,
]


@settings()
@pytest.mark.parametrize("script", IDIOMS)
def test_an_idiom_trains_as_under_ddp(setting, script):
    compare_each(IDIOMS, setting, script)


ON_THREE_RANKS = [clip_by_norm, accumulate, assign_and_clear]


@settings(lambda setting: setting.shard)
@pytest.mark.parametrize("script", ON_THREE_RANKS)
def test_on_three_ranks(setting, script):
    compare_each(ON_THREE_RANKS, setting, script, world_size=3)


def rank_0_looks(job):
    model, optimizer = job.start()
    seen = []
    for _ in range(4):
        optimizer.zero_grad()
        for _ in range(2):
            job.loss(model).backward()
            if job.rank == 0:
                seen += [get_total_norm(grads(model)), grads(model)[0].flatten().clone()]
            clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        if job.rank == 0:  # while the others are in their next backward pass
            seen.append(grads(model)[2].std())
    return {"weights": weights(model), "seen": seen}


def rank_0_looks_at_awkward_moments(job):
    net = job.mlp()
    optimizers = [
        torch.optim.SGD(net[:3].parameters(), lr=0.1),
        torch.optim.Adagrad(net[3:].parameters()),
    ]
    model, seen = job.wrap(net, optimizers), []
    for _ in range(20):  # past a comparison of the weights
        model.zero_grad()
        job.loss(model).backward()
        with model.no_sync():
            job.loss(model).backward()
        if job.rank == 0:
            seen += [g.norm() for g in grads(model)]
        job.loss(model).backward()
        if job.rank == 0:
            seen += [clip_grad_norm_(model.parameters(), math.inf), grads(model)[0].abs().max()]
        clip_grad_norm_(model.parameters(), 0.3)
        clip_grad_value_(model.parameters(), 0.02)
        for optimizer in optimizers:
            optimizer.step()
    return {"weights": weights(model), "seen": seen}


LONE_READS = [rank_0_looks, rank_0_looks_at_awkward_moments]


@settings(lambda setting: setting.lone_reads)
@pytest.mark.parametrize("script", LONE_READS)
def test_one_rank_may_read_alone(setting, script):
    compare_each(LONE_READS, setting, script, world_size=3)


def small_edit_in_bf16(job):
    model, _ = job.start(model=nn.Linear(8, 3).bfloat16())
    job.loss(model).backward()
    model.module.weight.grad.view(-1).mul_(1.02)
    model.module.weight.grad.mul_(0.5)
    edited = model.module.weight.grad.clone()
    (job.loss(model) * 0).backward()
    assert torch.equal(model.module.weight.grad, edited)


@settings()
def test_the_smallest_edit_through_a_view_is_kept(setting):
    run_fused(small_edit_in_bf16, setting)


def keeps_gradients_of_earlier_steps(job):
    model, optimizer = job.start()
    kept = []
    job.train(model, optimizer, 3, lambda: kept.extend([grads(model)[0], grads(model)[1][:4]]))
    optimizer.zero_grad()
    job.loss(model).backward(create_graph=job.fused)
    assert all(grad.requires_grad == job.fused for grad in grads(model))
    return {"weights": weights(model), "kept": kept, "last": [g.detach() for g in grads(model)]}


@settings(lambda setting: not setting.shard)
def test_unsharded_gradients_are_the_scripts_to_keep(setting):
    compare(keeps_gradients_of_earlier_steps, setting)
