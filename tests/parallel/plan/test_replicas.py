"""Weights that differ between the ranks for good reasons, and the memory of old plans."""

import functools
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import SGD

import fastdp
from tests.twins import SETTINGS, Job, assert_close, compare, run_fused, settings, weights


def sharpness_aware(job, first_step, through_data):
    """Each rank adds its own perturbation and subtracts it, which leaves its own rounding error."""
    model, optimizer = job.start()
    for step in range(first_step + 18):
        with model.no_sync():
            job.loss(model).backward()
        nudges = [0.05 * p.grad * (step >= first_step) for p in model.parameters()]
        optimizer.zero_grad()
        for sign in (1, -1):
            for p, nudge in zip(model.parameters(), nudges, strict=True):
                if step >= first_step:
                    (p.data if through_data else p.detach()).add_(nudge, alpha=sign)
            if sign == 1:
                job.loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def heals_rounding_and_nothing_more(job):
    # A GPU's host waits for the comparison only early on, or when it can see the writes.
    for first_step, through_data in [(0, True), (5, job.device.type == "cpu")]:
        train = functools.partial(sharpness_aware, first_step=first_step, through_data=through_data)
        expected = weights(train(Job(job.rank, job.world_size, job.setting, fused=False))[0])
        model, optimizer = train(Job(job.rank, job.world_size, job.setting))
        assert_close(actual := weights(model), expected)
    model.module[2].weight.data[3, 3] += 1e-4 * job.rank
    with pytest.raises(fastdp.FastdpError, match=r"'2\.weight' differs between rank 0 and rank 1"):
        job.train(model, optimizer, 1)
        job.notice_errors(model)
    return actual


@settings()
def test_differences_of_rounding_are_healed(setting):
    assert_close(*run_fused(heals_rounding_and_nothing_more, setting), tolerance=0)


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
