"""LARS and LARC, against a direct NumPy reading of their rules."""

import functools
import types

import numpy as np
import pytest
import torch

import fastdp
from tests.ranks import run
from tests.solver import nets
from tests.twins import settings

STEPS = 6
COMMON = {"lr_policy": "exp", "gamma": 0.8, "momentum": 0.9, "weight_decay": 0.05}
CASES = [
    {"base_lr": 0.5, "local_lr_auto": True, "local_gw_ratio": 0.05},
    {"base_lr": 0.5, "local_lr_auto": True, "local_gw_ratio": 0.05, "clip_gradients": 0.3},
    {"base_lr": 0.5, "larc": True, "larc_eta": 0.5, "iter_size": 2},
    {"base_lr": 0.1, "larc": True, "larc_eta": 0.3, "larc_policy": "clip", "clip_gradients": 2.0},
]
LR_MULT = {"ip1.weight": 1, "ip1.bias": 0, "ip2.weight": 3, "ip2.bias": 2}
DECAY_MULT = {"ip1.weight": 1, "ip1.bias": 1, "ip2.weight": 2, "ip2.bias": 0}


def make_net():
    """Every rank has the same batches, which any number of ranks can share."""
    net = nets.golden(lr_mult=LR_MULT, decay_mult=DECAY_MULT)
    net.model.ip2.bias.data.zero_()  # a norm of zero
    return net


def gradients(w, batch):
    x, y = (batch[key].double().numpy() for key in "xy")
    hidden = np.tanh(x @ w["ip1.weight"].T + w["ip1.bias"])
    error = (hidden @ w["ip2.weight"].T + w["ip2.bias"] - y) / len(x)
    back = error @ w["ip2.weight"] * (1 - hidden**2)
    return {"ip1.weight": back.T @ x, "ip2.weight": error.T @ hidden, "ip2.bias": error.sum(0)}


def rate_of(c, rate, w, g):
    w, g = np.linalg.norm(w), np.linalg.norm(g)
    if not (w and g):
        q = 1
    elif c.local_lr_auto:
        q = c.local_gw_ratio * w / (g + c.weight_decay * w)
    else:
        q = (1 - c.momentum) * c.larc_eta * w / g
    return min(rate, q) if c.larc_policy == "clip" else rate * q


def in_numpy(case):
    c, net = fastdp.SolverConfig(**COMMON, **case), make_net()
    w = {name: p.detach().double().numpy() for name, p in net.model.named_parameters()}
    history, batches = dict.fromkeys(w, 0), iter(net.train * STEPS)
    for i in range(STEPS):
        passes = [gradients(w, next(batches)) for _ in range(c.iter_size)]
        summed = {name: sum(one[name] for one in passes) for name in passes[0]}
        norm = np.sqrt(sum((g**2).sum() for g in summed.values()))
        scale = c.clip_gradients / norm if 0 <= c.clip_gradients < norm else 1
        for name, total in summed.items():
            g = total * scale / c.iter_size
            rate = rate_of(c, c.base_lr * c.gamma**i, w[name], g)
            decayed = g + c.weight_decay * DECAY_MULT[name] * w[name]
            history[name] = c.momentum * history[name] + rate * decayed
            w[name] = w[name] - history[name]
    return {name: torch.tensor(value).float() for name, value in w.items()}


def train(rank, world_size, device, options):
    results = []
    for case in CASES:
        net = make_net()
        net.model.to(device)
        solver = fastdp.Solver(fastdp.SolverConfig(**COMMON, **case), net, **options)
        solver.step(STEPS)
        stats = solver._trainer.fused.stats()
        assert (stats["gathers"], stats["fused_steps"]) == (0, STEPS)
        results.append(nets.weights(solver))
        solver.close()
    return results


def check(world_size, device="cpu", **options):
    first, *others = run(train, world_size, device, options, device=device)
    torch.testing.assert_close(first, [in_numpy(case) for case in CASES], rtol=1e-5, atol=1e-5)
    for other in others:
        nets.assert_identical(other, first)


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_rates_follow_the_rule(world_size):
    check(world_size)


@settings(lambda setting: str(setting) != "cpu-peer-sharded")
def test_on_every_transport(setting):
    check(2, setting.device, transport=setting.transport, shard=setting.shard)


def edits_when_the_gradients_are_ready(rank, world_size, device, options):
    def assign(model):
        model.weight.grad = torch.full_like(model.weight, 5.5)

    for edit in (assign, lambda model: model.bias.requires_grad_()):  # which makes a new plan
        model = torch.nn.Linear(64, 64).to(device)
        model.bias.requires_grad_(False)
        net = fastdp.Net(model, lambda m, x: m(x).square().mean(), [torch.randn(8, 64)] * 2)
        config = fastdp.SolverConfig(base_lr=1.0, lr_policy="fixed", larc=True, larc_eta=0.1)
        solver = fastdp.Solver(config, net, **options)
        solver.step(0)
        before = model.weight.detach().clone()
        solver.add_callback(
            types.SimpleNamespace(on_gradients_ready=functools.partial(edit, model))
        )
        solver.step(1)
        assert (model.weight - before).norm().item() == pytest.approx(
            0.1 * before.norm().item(), 1e-5
        )
        solver.close()


@settings(lambda setting: setting.shard)
def test_the_norms_are_of_what_the_update_uses(setting):
    options = {"transport": setting.transport, "shard": True}
    run(edits_when_the_gradients_are_ready, 2, setting.device, options, device=setting.device)


def test_update_during_backward_is_refused():
    config = fastdp.SolverConfig(**COMMON, **CASES[0])
    with pytest.raises(fastdp.FastdpError, match="Leave overlap out"):
        fastdp.Solver(config, make_net(), overlap="update").step(1)
