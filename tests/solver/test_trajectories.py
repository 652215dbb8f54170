"""The solver's maths, against runs recorded from Caffe and against torch.optim."""

import copy
import functools
import types
import warnings

import pytest
import torch
from torch import nn

import fastdp
from tests.ranks import run
from tests.solver import nets
from tests.twins import settings


def replay(case, rank, world_size, options):
    solver = nets.golden_solver(case, rank, world_size, **options)
    record = {"lr": [], "loss": [], "grad_norm": [], "weights": {}}

    def note_norm():
        gradients = [p.grad for p in solver.net.model.parameters() if p.requires_grad]
        record["grad_norm"].append(torch.nn.utils.get_total_norm(gradients).item())

    # Reading the gradients takes another path through the engine, so most cases leave them be.
    if "clip" in case:
        solver.add_callback(types.SimpleNamespace(on_gradients_ready=note_norm))
    for _ in range(nets.CASES[case]["iterations"]):
        solver.step(1)
        record["lr"].append(solver.lr)
        record["loss"].append(solver.loss)
        record["weights"][solver.iter] = nets.weights(solver)
    record["gathers"] = solver._trainer.fused.stats()["gathers"]
    solver.close()
    return record


def replay_all(rank, world_size, options):
    warnings.filterwarnings("ignore", "momentum is not set")
    return {case: replay(case, rank, world_size, options) for case in nets.CASES}


@functools.cache
def records(world_size, device="cpu", **options):
    return run(replay_all, world_size, options | {"device": device}, device=device)


def test_all_recorded_runs_are_here():
    assert len(nets.CASES) == 24


@pytest.mark.parametrize("case", nets.CASES)
@pytest.mark.parametrize("world_size", [1, 2, pytest.param(4, marks=pytest.mark.slow)])
def test_run_matches_caffe(world_size, case):
    assert_matches_caffe(records(world_size), case)


# The default on CPUs is tested above.
@pytest.mark.slow
@settings(lambda setting: not (setting.lone_reads and setting.shard))
def test_runs_match_caffe_on_every_transport(setting):
    by_rank = records(2, setting.device, transport=setting.transport, shard=setting.shard)
    for case in nets.CASES:
        assert_matches_caffe(by_rank, case)


def assert_matches_caffe(by_rank, case):
    caffe = nets.CASES[case]
    first, *others = (of_rank[case] for of_rank in by_rank)
    assert first["lr"] == pytest.approx(caffe["lr"], rel=1e-5)
    assert first["loss"] == pytest.approx(caffe["loss"], rel=1e-5)
    for iteration in map(int, caffe["weights"]):
        nets.assert_as_in_caffe(first["weights"][iteration], case, iteration)
    if "clip" in case:
        passes = fastdp.SolverConfig.from_text(caffe["solver"]).iter_size
        summed = [norm * passes for norm in first["grad_norm"]]
        assert summed == pytest.approx(caffe["grad_norm"], rel=1e-5)
    assert first["gathers"] == 0
    for other in others:
        nets.assert_identical(other, first)


def adamw_with_cosine(rank, world_size):
    text = """type: "AdamW" base_lr: 0.05 lr_policy: "cosine" max_iter: 20 min_lr: 0.001
        momentum: 0.8 momentum2: 0.95 delta: 1e-3 weight_decay: 0.1"""
    net = nets.golden(rank, world_size, decay_mult={"*.bias": 0})
    solver = fastdp.Solver(fastdp.SolverConfig.from_text(text), net)
    solver.step(20)
    return nets.weights(solver)


def test_adamw_and_cosine_match_torch():
    net = nets.golden()
    layers = net.model.ip1, net.model.ip2
    groups = [
        {"params": [layer.weight for layer in layers], "weight_decay": 0.1},
        {"params": [layer.bias for layer in layers], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.05, betas=(0.8, 0.95), eps=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, eta_min=0.001)
    for iteration in range(20):
        optimizer.zero_grad()
        net.loss(net.model, net.train[iteration % 13]).backward()
        optimizer.step()
        scheduler.step()
    found, _ = run(adamw_with_cosine, 2)
    torch.testing.assert_close(found, dict(net.model.state_dict()), rtol=1e-5, atol=1e-5)


def warmed_up(rank, world_size):
    text = 'base_lr: 0.1 lr_policy: "fixed" momentum: 0.9 warmup_iter: 6'
    solver = fastdp.Solver(fastdp.SolverConfig.from_text(text), nets.golden(rank, world_size))
    solver.step(6)
    return nets.weights(solver)


def test_warm_up_makes_sgd_follow_torch():
    # Scaling the history by the ratio of the rates is the same as keeping the rate out of it.
    # The first rate is 0, which leaves no history.
    net = nets.golden()
    optimizer = torch.optim.SGD(net.model.parameters(), lr=0, momentum=0.9)
    for iteration in range(1, 6):
        optimizer.param_groups[0]["lr"] = 0.1 * iteration / 6
        optimizer.zero_grad()
        net.loss(net.model, net.train[iteration]).backward()
        optimizer.step()
    found, _ = run(warmed_up, 2)
    torch.testing.assert_close(found, dict(net.model.state_dict()), rtol=1e-5, atol=1e-5)


def sometimes_unused(rank, world_size, kind, clip):
    """Trains twice: leaving parameters out of the loss, and multiplying them by zero instead."""
    torch.manual_seed(0)
    initial = nn.ParameterDict({name: torch.randn(5) for name in ("always", "rare", "never")})
    results = []
    for leave_out in (True, False):

        def loss(model, iteration, leave_out=leave_out):
            used = ["always", "rare"] if iteration % 3 == 1 and rank == 0 else ["always"]
            terms = used if leave_out else model
            return sum((name in used) * model[name].sin().sum() for name in terms)

        config = fastdp.SolverConfig(
            type=kind, base_lr=0.1, lr_policy="fixed", momentum=0.9, weight_decay=0.1
        )
        config.clip_gradients = clip
        solver = fastdp.Solver(config, fastdp.Net(copy.deepcopy(initial), loss, range(9)))
        solver.step(9)
        results.append(nets.weights(solver))
        solver.close()
    assert not torch.equal(results[0]["never"], initial["never"])
    return results


@pytest.mark.parametrize(
    ("world_size", "kind", "clip"), [(1, "Adam", -1), (2, "Adam", -1), (2, "SGD", 1)]
)
def test_unused_parameter_has_a_zero_gradient_as_in_caffe(world_size, kind, clip):
    for left_out, times_zero in run(sometimes_unused, world_size, kind, clip):
        torch.testing.assert_close(left_out, times_zero, rtol=1e-6, atol=1e-6)
