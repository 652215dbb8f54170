"""Other references to a gradient read and write what they would under DDP."""

import contextlib
import functools
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.parallel.test_models import Branches
from tests.twins import compare_all, compare_each, saved_state, settings, weights


def taken_in_a_hook(job):
    model, optimizer = job.start()
    first, second, *_ = model.parameters()
    kept = []
    first.register_post_accumulate_grad_hook(lambda p: kept.append(p.grad))
    second.register_post_accumulate_grad_hook(lambda p: kept.append(p.grad[3:9]))
    job.train(model, optimizer, 3, lambda: kept[-1].mul_(2))
    return {"weights": weights(model), "kept": [grad.clone() for grad in kept]}


def taken_or_assigned_before_backward(job):
    model, optimizer = job.start()
    a, b, c, d, *_ = model.parameters()
    seen = []
    for _ in range(2):
        optimizer.zero_grad()
        with model.no_sync():
            job.loss(model).backward()
        loss = job.loss(model)
        kept = [a.grad, b.grad.detach()[::2], torch.ones_like(c).t().contiguous().t()]
        c.grad = kept[2]  # in another layout than the weight's
        array = d.grad.numpy() if d.is_cpu else d.grad.data
        loss.backward()
        seen += [*(grad.clone() for grad in kept), torch.as_tensor(array).clone()]
        kept[0].zero_()
        kept[2].clamp_(max=1)
        optimizer.step()
    return {"weights": weights(model), "seen": seen}


def views_across_accumulating_passes(job):
    model, optimizer = job.start()
    a, b, *_ = model.parameters()
    seen = []
    for _ in range(2):
        optimizer.zero_grad()
        job.loss(model).backward()
        row, alias = a.grad[1], b.grad.detach()
        for synchronised in (True, False, True):
            with contextlib.nullcontext() if synchronised else model.no_sync():
                job.loss(model).backward()
            seen += [row.clone(), alias.clone()]
        row.add_(1)
        optimizer.step()
    return {"weights": weights(model), "seen": seen}


class Joined(nn.Module):
    """Autograd cuts both gradients from one tensor."""

    def __init__(self):
        super().__init__()
        self.top, self.bottom = nn.Parameter(torch.randn(2, 8)), nn.Parameter(torch.randn(1, 8))

    def forward(self, inputs):
        return inputs[:3] * torch.cat([self.top, self.bottom])


def gradients_that_share_a_storage(job):
    model, optimizer = job.start(model=Joined())
    job.train(model, optimizer, 3)
    assert not job.fused or model.stats()["gathers"] == 0
    return {"weights": weights(model)}


def hessian_vector_products(job):
    """As AdaHessian takes them. DDP's graph has a stray 1/world, so the reference is by hand."""
    net = job.mlp()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
    model, parameters = job.wrap(net, optimizer), list(net.parameters())
    products = []
    for _ in range(2):
        optimizer.zero_grad()
        job.loss(model).backward()
        if job.fused:
            job.loss(model).backward(create_graph=True)
            grads = [p.grad for p in parameters]
        else:
            grads = torch.autograd.grad(job.loss(net), parameters, create_graph=True)
            for p, grad in zip(parameters, grads, strict=True):
                dist.all_reduce(mean := grad.detach() / job.world_size)
                p.grad += mean
        ones = [torch.ones_like(p) for p in parameters]
        products.append(torch.autograd.grad(grads, parameters, ones))
        optimizer.step()
    return {"weights": weights(model), "products": products}


class WithOffsets(nn.Module):
    """Each offset's `.grad` is the very memory that the layer before it has yet to read."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 64), nn.Linear(64, 3)
        self.offsets = nn.ParameterList(torch.zeros(5 * 64) for _ in range(2))

    def forward(self, inputs):
        hidden = self.first(inputs).tanh() + self.offsets[0].view(5, 64)
        return self.last(hidden.tanh().flatten().view(5, 64) + self.offsets[1].view(5, 64))


def a_gradient_that_backward_still_reads(job):
    job.options = job.options | {"overlap": "reduce"}
    model, optimizer = job.start(model=WithOffsets())
    job.train(model, optimizer, 5)
    return {"weights": weights(model)}


SCRIPTS = [
    a_gradient_that_backward_still_reads,
    taken_in_a_hook,
    taken_or_assigned_before_backward,
    views_across_accumulating_passes,
    gradients_that_share_a_storage,
    hessian_vector_products,
]


@settings()
@pytest.mark.parametrize("script", SCRIPTS)
def test_an_alias_behaves_as_under_ddp(setting, script):
    compare_each(SCRIPTS, setting, script)


def random_script(seed, job):
    """Every rank makes the same choices, except for the head that it uses."""
    dice = random.Random(seed)
    model, optimizer = job.start(model=Branches(), find_unused_parameters=True)
    trunk, seen, kept = list(model.module.trunk.parameters()), [], []

    def keep():
        if (grad := dice.choice(trunk).grad) is not None:
            kept.append(dice.choice([lambda g: g, torch.detach, lambda g: g[:5], torch.t])(grad))

    def passes(synchronised):
        with contextlib.nullcontext() if synchronised else model.no_sync():
            loss = job.loss(model, head=(dice.randrange(4) + job.rank * dice.randrange(2)) % 4)
            if dice.random() < 0.3:
                keep()
            loss.backward()

    def edit_state():
        for entry in optimizer.state_dict()["state"].values():
            entry["momentum_buffer"].mul_(0.5)

    def reset_state():
        if optimizer.state.get(parameter := dice.choice(trunk)):
            optimizer.state[parameter]["momentum_buffer"][:3] = 0

    between = [
        keep,
        edit_state,
        reset_state,
        lambda: kept and dice.choice(kept).mul_(0.5),
        lambda: kept and dice.choice(kept).add_(0.01),
        lambda: seen.extend(grad.clone() for grad in kept),
        lambda: dice.choice(trunk).grad.clamp_(-0.1, 0.1),
        lambda: dice.choice(trunk).data.mul_(0.99),
        lambda: seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.7)),
        lambda: passes(True),
        lambda: (passes(False), keep(), passes(True)),
    ]
    for _ in range(4):
        passes(True)
        for action in dice.choices(between, k=4):
            action()
        optimizer.step()
        seen.extend(grad.clone() for grad in kept)
        if choice := dice.randrange(3):
            optimizer.zero_grad(set_to_none=choice == 1)
        if choice == 1:
            kept.clear()
    return {"weights": weights(model), "seen": seen, "state": saved_state(optimizer)}


@settings()
@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 200), marks=pytest.mark.slow)])
def test_random_scripts(setting, seeds):
    compare_all([functools.partial(random_script, seed) for seed in seeds], setting)
