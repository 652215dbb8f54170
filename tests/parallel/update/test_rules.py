"""Every rule, option, dtype and schedule against torch.optim under DDP."""

import copy
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD, Adam, AdamW

import fastdp
from tests.twins import (
    SETTINGS,
    assert_close,
    compare,
    run_fused,
    saved_state,
    settings,
    weights,
)

STEPS = 20
RULES = [
    (SGD, {}),
    (SGD, {"weight_decay": 0.1, "maximize": True, "lr": 0.001}),
    (SGD, {"momentum": 0.9}),
    (SGD, {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    (SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (Adam, {}),
    (Adam, {"betas": (0.4, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    (Adam, {"amsgrad": True, "betas": (0.9, 0.5), "maximize": True, "weight_decay": 0.1}),
    (Adam, {"decoupled_weight_decay": True, "weight_decay": 0.1, "foreach": True}),
    (AdamW, {"fused": True}),
    (AdamW, {"amsgrad": True, "betas": (0.9, 0.5), "weight_decay": 0.3}),
    (AdamW, {"maximize": True, "lr": torch.tensor(0.002)}),
]


def every_rule(job):
    trained, states = [], []
    for optimizer_class, options in copy.deepcopy(RULES):
        net = job.mlp()
        groups = [{"params": net[:3].parameters()}, {"params": net[3:].parameters(), "lr": 0.003}]
        optimizer = optimizer_class(groups, **{"lr": 0.01} | options)
        model = job.wrap(net, optimizer)
        job.train(model, optimizer, STEPS // 2)
        optimizer.param_groups[0]["lr"] *= 0.5
        optimizer.param_groups[1]["weight_decay"] = 0.05
        job.train(model, optimizer, STEPS // 2)
        trained.append(weights(model))
        states.append(saved_state(optimizer))
        if job.fused:
            model.close()
    return {"weights": trained, "states": states}


@settings()
@pytest.mark.parametrize(
    "world_size", [1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 4))]
)
def test_every_rule(setting, world_size):
    compare(every_rule, setting, world_size=world_size)


def adam_and_momentum(job):
    results = []
    for optimizer_class in (AdamW, SGD):
        model, optimizer = job.start(optimizer_class)
        job.train(model, optimizer, STEPS)
        results.append(weights(model))
    return {"weights": results}


@settings()
@pytest.mark.parametrize("overlap", ["reduce", "none", "update"])
@pytest.mark.parametrize("world_size", [1, 3])
def test_every_schedule(setting, overlap, world_size):
    compare(adam_and_momentum, setting, world_size=world_size, overlap=overlap)


def test_more_ranks_than_cores():
    compare(adam_and_momentum, SETTINGS[0], world_size=min(2 * os.cpu_count() + 3, 9))


class Assortment(nn.Module):
    """Parameters of awkward shapes and layouts, each with a gradient that depends on its value."""

    def __init__(self, seed, dtypes=(torch.float32,)):
        super().__init__()
        pick = random.Random(seed)
        shapes = [(), (0,), (1,), (3, 0), (2,), (63,), (65,), (7, 11), (257, 3), (2, 3, 5, 7)]
        tensors = [torch.randn(pick.choice(shapes)) for _ in range(pick.randint(1, 8))]
        tensors.append(torch.randn(4, 3, 2, 5).contiguous(memory_format=torch.channels_last))
        tensors.append(torch.randn(pick.randint(1, 40), pick.randint(1, 40)).t())
        pick.shuffle(tensors)
        self.items = nn.ParameterList(t.to(dtypes[i % len(dtypes)]) for i, t in enumerate(tensors))
        self.items.append(self.items[0])  # tied

    def forward(self, job):
        return sum(((p.float() - job.randn(*p.shape)) ** 2).sum() for p in self.items) / 8


def assortments(job):
    results = []
    for seed in range(12):
        optimizer_class, options = copy.deepcopy(RULES[seed % len(RULES)])
        options.pop("fused", None)  # torch's own fused kernel mishandles unusual strides
        net = Assortment(seed).to(job.device)
        strides = [p.stride() for p in net.parameters()]
        optimizer = optimizer_class(net.parameters(), **{"lr": 0.01} | options)
        job.options["bucket_cap_mb"] = [1e-6, 0.001, 25][seed % 3]
        model = job.wrap(net, optimizer)
        for _ in range(4):
            optimizer.zero_grad()
            model(job).backward()
            optimizer.step()
        assert [p.stride() for p in net.parameters()] == strides
        results.append((weights(model), saved_state(optimizer)))
        if job.fused:
            model.close()
    return {"weights": results}


@settings()
@pytest.mark.parametrize("world_size", [1, 4])
def test_awkward_shapes(setting, world_size):
    compare(assortments, setting, world_size=world_size)


MIXED = torch.bfloat16, torch.float32, torch.float16


def exact_gradient(job, parameter):
    """Multiples of 1/8, so that averaging them over two ranks rounds nothing in any dtype."""
    return (job.randn(*parameter.shape) * 8).round() / 8


def averaged(gradients):
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(flat)
    parts = (flat / dist.get_world_size()).split([gradient.numel() for gradient in gradients])
    return [part.view(gradient.shape) for part, gradient in zip(parts, gradients, strict=True)]


class GivenGradients(Assortment):
    def forward(self, gradients):
        return sum((p.float() * g).sum() for p, g in zip(self.parameters(), gradients, strict=True))


def mixed_precision(job, kernels=None):
    if kernels:
        os.environ["FASTDP_CPU_KERNELS"] = kernels
        assert fastdp._C.CpuDevice().kernels == kernels
    for optimizer_class, options in RULES:
        options = {"lr": 0.01} | options | {"fused": None}
        net = GivenGradients(5, MIXED).to(job.device)
        optimizer = optimizer_class(net.parameters(), **options)
        job.options["master_weights"] = True
        model = job.wrap(net, optimizer)
        masters = [p.detach().float().clone() for p in net.parameters()]
        reference = optimizer_class(masters, **options)
        for _ in range(STEPS):
            gradients = [exact_gradient(job, p) for p in masters]
            optimizer.zero_grad()
            model(gradients).backward()
            optimizer.step()
            for master, gradient in zip(masters, averaged(gradients), strict=True):
                master.grad = gradient
            reference.step()
        state = saved_state(optimizer)
        for i, (p, master) in enumerate(zip(net.parameters(), masters, strict=True)):
            ours = p.detach() if p.dtype == torch.float32 else state[i]["master"]
            assert_close(ours, master)
            assert_close(p.detach(), ours.to(p.dtype), tolerance=0)
        model.close()


@settings()
@pytest.mark.parametrize("world_size", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_half_precision_follows_fp32_masters(setting, world_size):
    run_fused(mixed_precision, setting, world_size=world_size)


@pytest.mark.parametrize("kernels", fastdp._C.supported_cpu_kernels())
def test_each_instruction_set(kernels):
    run_fused(mixed_precision, SETTINGS[0], kernels)


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("FASTDP_CPU_KERNELS", "mmx")
    with pytest.raises(fastdp.FastdpError, match=r"'mmx'.*portable"):
        fastdp._C.CpuDevice()


def without_masters(job):
    """The reference works in fp32 and rounds what it stores, as torch's fused optimizers do."""
    net = GivenGradients(5, (torch.bfloat16, torch.float16)).to(job.device)
    optimizer = SGD(net.parameters(), lr=0.125, momentum=0.5)
    model = job.wrap(net, optimizer)
    expected = [(p.detach().clone(), torch.zeros_like(p)) for p in net.parameters()]
    for _ in range(STEPS):
        gradients = [exact_gradient(job, p) for p in net.parameters()]
        optimizer.zero_grad()
        model(gradients).backward()
        optimizer.step()
        for (weight, buffer), gradient in zip(expected, averaged(gradients), strict=True):
            momentum = 0.5 * buffer.float() + gradient
            weight.copy_(weight.float() - 0.125 * momentum)
            buffer.copy_(momentum)
    assert_close([p.detach() for p in net.parameters()], [w for w, _ in expected], tolerance=0)
    wanted = {i: {"momentum_buffer": buffer} for i, (_, buffer) in enumerate(expected)}
    assert_close(saved_state(optimizer), wanted, tolerance=0)


@settings()
def test_without_masters_the_state_has_the_weights_dtype(setting):
    run_fused(without_masters, setting, master_weights=False)


def large_layer(job, threads):
    torch.set_num_threads(threads)
    net = nn.Linear(700_001, 1, bias=False)
    optimizer = SGD(net.parameters(), lr=0.01, momentum=0.9)
    model = job.wrap(net, optimizer)
    for _ in range(3):
        optimizer.zero_grad()
        model(job.randn(700_001)).sum().backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 100)
        optimizer.step()
    return {"weights": weights(model)}


def test_threads_do_not_change_the_bits():
    compare(large_layer, SETTINGS[0], 3)
    assert_close(*(run_fused(large_layer, SETTINGS[0], n) for n in (1, 3)), tolerance=0)
