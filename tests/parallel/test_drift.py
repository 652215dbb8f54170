"""Ranks that drift apart: one warning, and then DDP's numbers."""

import contextlib
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from tests.twins import SETTINGS, assert_close, compare, compare_each, run_fused, settings, weights


@contextlib.contextmanager
def one_warning(job, pattern):
    with (
        pytest.warns(UserWarning, match=pattern) if job.fused else contextlib.nullcontext() as seen
    ):
        yield
    assert not job.fused or len(seen) == 1


def drifts(job, change, pattern, kind=SGD):
    model, optimizer = job.start(kind)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        job.train(model, optimizer, 2)
    if job.rank == 1:
        change(model.module, optimizer)
    with one_warning(job, pattern):
        job.train(model, optimizer, 20, job.wait)
    return {"weights": [], "own": weights(model)}


def a_weight_is_edited(job):
    def edit(net, _):
        net[2].weight.data[-1, -1] += 1e-3

    return drifts(job, edit, r"'2\.weight' differs between rank 0 and rank 1")


def a_rate_differs(job):
    def edit(_, optimizer):
        optimizer.param_groups[0]["lr"] = 0.01

    return drifts(job, edit, "lr differs between rank 0 and rank 1")


def the_state_is_reset(job):
    return drifts(job, lambda _, optimizer: optimizer.state.clear(), "state|steps", AdamW)


def rows_are_swapped(job):
    """A linear checksum would miss it."""
    net = nn.Sequential(nn.Linear(8, 8, bias=False).requires_grad_(False), nn.Linear(8, 3))
    model, optimizer = job.start(SGD, net)
    net[0].weight.copy_(torch.eye(8).flip(0) if job.rank else torch.eye(8))
    with one_warning(job, r"'0\.weight' differs between rank 0 and rank 1"):
        job.train(model, optimizer, 20, job.wait)
    return {"weights": [], "own": weights(model)}


def sharpness_aware(job):
    """Each rank adds its own perturbation and subtracts it, which leaves its own rounding error."""
    model, optimizer = job.start()
    with one_warning(job, "differs between rank 0 and rank 1"):
        for _ in range(20):
            with model.no_sync():
                job.loss(model).backward()
            nudges = [0.05 * p.grad for p in model.parameters()]
            optimizer.zero_grad()
            torch._foreach_add_([p.data for p in model.parameters()], nudges)
            job.loss(model).backward()
            torch._foreach_sub_([p.data for p in model.parameters()], nudges)
            optimizer.step()
            optimizer.zero_grad()
            job.wait()
    return {"weights": [], "own": weights(model)}


def the_wrapper_is_bypassed(job):
    model, optimizer = job.start()
    with one_warning(job, "gradients that were not averaged"):
        job.train(model.module, optimizer, 3)
    return {"weights": [], "own": weights(model)}


DRIFTS = [
    a_weight_is_edited,
    a_rate_differs,
    the_state_is_reset,
    rows_are_swapped,
    sharpness_aware,
    the_wrapper_is_bypassed,
]


@settings(lambda setting: not setting.shard)
@pytest.mark.parametrize("script", DRIFTS)
def test_one_warning_and_then_as_under_ddp(setting, script):
    compare_each(DRIFTS, setting, script)


def embedding_with_max_norm(job):
    net = nn.Sequential(nn.Embedding(8, 8, max_norm=1.0), nn.Linear(8, 3))
    model, optimizer = job.start(SGD, net)
    for _ in range(18):
        optimizer.zero_grad()
        model(job.randn(2, 8).argmax(1)).square().mean().backward()
        optimizer.step()
    shared = weights(model)
    return {"own": shared.pop("0.weight"), "weights": shared}


@settings()
def test_a_weight_that_the_model_writes_drifts_as_under_ddp(setting):
    compare(embedding_with_max_norm, setting)


def keeps_a_view_at_each_plan(job):
    def arenas():
        return Path("/proc/self/maps").read_text().count("memfd:fastdp")

    net = job.mlp()
    optimizer, kept = SGD(net.parameters(), lr=0.1), []
    for layer in net[::2]:
        layer.bias.requires_grad_(False)
    model = job.wrap(net, optimizer)
    before = arenas()
    for layer in net[::2]:
        layer.bias.requires_grad_(True)
        kept.append(layer.weight.detach().numpy())
        job.train(model, optimizer, 2)
    assert arenas() == before
    assert_close([torch.from_numpy(array) for array in kept], [m.weight for m in net[::2]], 0)


def test_a_kept_view_follows_its_weight_and_pins_nothing_else():
    run_fused(keeps_a_view_at_each_plan, SETTINGS[0])
