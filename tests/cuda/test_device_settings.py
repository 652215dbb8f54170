"""A step whose settings are on the GPU: torch's own numbers, and no more waits than under DDP."""

import copy

import pytest
import torch
from torch import nn

from tests.cuda.simulation import SIMULATED, blocking_calls
from tests.cuda.toolkit import needs_gpu
from tests.twins import Setting, assert_close, compare_each, run_fused, saved_state, weights

NCCL = Setting("cuda", "nccl", False)


def count_waits(step):
    """On a real GPU, a wait of torch's raises instead."""
    count = blocking_calls if SIMULATED else int
    before = count()
    torch.cuda.set_sync_debug_mode("default" if SIMULATED else "error")
    step()
    torch.cuda.set_sync_debug_mode("default")
    return count() - before


def train(job, make_optimizer, scales=True, overflows=(0, 3), unscales=False):
    """The rate halves in place after each step. A steady step must not wait."""
    net = job.mlp()
    optimizer = make_optimizer(net.parameters())
    model = job.wrap(net, optimizer)
    scaler = torch.amp.GradScaler(init_scale=1024.0, enabled=scales)
    grads = []

    def step():
        optimizer.zero_grad()
        scaler.scale(model(inputs).square().mean()).backward()
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.param_groups[0]["lr"] *= 0.5

    for number in range(5):
        is_skipped = scales and number in overflows
        inputs = job.randn(5, 8) * (torch.inf if is_skipped and job.rank else 1)
        waits = count_waits(step) if number > 2 and job.fused else step()
        assert not waits, (number, waits)
        if not is_skipped:
            grads.append([parameter.grad.clone() for parameter in net.parameters()])
    assert not job.fused or model.stats()["fused_steps"] == 5
    state = copy.deepcopy(saved_state(optimizer))
    return {"weights": weights(model), "grads": grads, "state": state, "scale": scaler.get_scale()}


def on_gpu(rate):
    return torch.full((), rate, device="cuda")


def adamw_with_a_scaler(job):
    return train(job, lambda parameters: torch.optim.AdamW(parameters, 0.01, fused=True))


def adam_with_a_rate_and_unscaled_gradients(job):
    def make(parameters):
        return torch.optim.Adam(parameters, on_gpu(0.01), weight_decay=0.1, fused=True)

    return train(job, make, unscales=True)


def adamw_with_a_rate_alone(job):
    def make(parameters):
        return torch.optim.AdamW(parameters, on_gpu(0.01), weight_decay=0.5, fused=True)

    return train(job, make, scales=False)


def sgd_with_both(job):
    """torch leaves its momentum uninitialised if the first step is skipped."""

    def make(parameters):
        return torch.optim.SGD(parameters, on_gpu(0.1), 0.9, dampening=0.5, fused=True)

    return train(job, make, overflows=(1, 3))


def after_an_edit_of_the_weights(job):
    model, optimizer = job.start()
    inputs = job.randn(5, 8)

    def step():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.clamp_(-0.3, 0.3)

    for _ in range(3):
        step()
    assert not (count_waits(step) if job.fused else step())
    return {"weights": weights(model)}


SCRIPTS = [
    adamw_with_a_scaler,
    adam_with_a_rate_and_unscaled_gradients,
    adamw_with_a_rate_alone,
    sgd_with_both,
    after_an_edit_of_the_weights,
]


@needs_gpu
@pytest.mark.cuda_core
@pytest.mark.parametrize("script", SCRIPTS)
def test_the_host_does_not_wait_and_the_numbers_are_ddps(script):
    compare_each(SCRIPTS, NCCL, script)


def with_the_verdict_on_either_side(job):
    """The reference is an optimizer of torch's that the scaler steps only when it may."""
    for make, extra in [
        (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
        (torch.optim.AdamW, {"lr": 0.01}),
    ]:
        results = []
        for is_ours in (False, True):
            torch.manual_seed(0)
            net = nn.Linear(8, 3).cuda()
            optimizer = make(net.parameters(), **extra, fused=is_ours)
            model = job.wrap(net, optimizer) if is_ours else net
            scaler = torch.amp.GradScaler(init_scale=8.0)
            for value in (torch.inf, 1.0, 2.0, torch.inf, 3.0):
                scaler.scale(torch.zeros((), device="cuda"))
                scale = scaler.get_scale()
                # The weight's gradient is in another layout than the weight.
                net.weight.grad = torch.arange(24.0, device="cuda").view(8, 3).T * (value * scale)
                net.bias.grad = torch.full_like(net.bias, scale)
                scaler.step(optimizer)
                scaler.update()
            results.append([weights(net), net.weight.grad, net.bias.grad, saved_state(optimizer)])
            if is_ours:
                model.close()
        assert_close(*results)


@needs_gpu
def test_a_skipped_first_step_begins_nothing_and_any_gradient_is_unscaled():
    run_fused(with_the_verdict_on_either_side, NCCL, world_size=1)
