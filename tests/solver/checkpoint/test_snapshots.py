"""Saving and resuming: exactly, at another world size, and from Caffe's own files."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from fastdp import FastdpError, Solver, SolverConfig
from fastdp.solver.checkpoint import snapshot
from tests.ranks import run
from tests.solver import nets
from tests.twins import settings

CAFFE = nets.DATA / "caffe_snapshots"
ADAM = "adam_legacy_big_delta"
SCHEDULE = """base_lr: 0.02 lr_policy: "multistep" gamma: 0.5 stepvalue: [3, 7, 7]
    weight_decay: 0.01 iter_size: 2 clip_gradients: 1 test_iter: 2 test_interval: 7 """
RUNS = {
    "SGD": ("momentum: 0.9", torch.float32, {}),
    "Nesterov": ("momentum: 0.9", torch.float32, {"forward_sync_buffers": False}),
    "AdaGrad": ("", torch.float32, {"shard": False}),
    "RMSProp": ("", torch.float32, {}),
    "AdaDelta": ("momentum: 0.9", torch.float32, {"transport": "gloo", "shard": True}),
    "Adam": ("momentum: 0.9", torch.bfloat16, {}),
    "AdamW": ("momentum: 0.9", torch.float32, {}),
}

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def noisy_runs(rank, world_size, folder, device, resume):
    results = {}
    for kind, (text, dtype, options) in RUNS.items():
        config = SolverConfig.from_text(f'{SCHEDULE} {text} type: "{kind}" random_seed: {resume:d}')
        if device == "cuda" and "transport" in options:
            continue
        net = nets.noisy(rank, dtype)
        net.model.to(device)
        solver = Solver(config, net, folder / kind, **options)
        path = folder / kind / "solver_iter_7.safetensors"
        if resume:
            solver.restore(path)
        else:
            solver.step(7)
            assert solver.snapshot() == path
        solver.step(8)
        results[kind] = nets.weights(solver), solver.loss, solver.lr, solver.test()
        # Back again, in a solver that has history of its own.
        solver.restore(path)
        solver.step(8)
        nets.assert_identical(nets.weights(solver), results[kind][0])
        solver.close()
    return results


@pytest.mark.parametrize("world_size", [1, 2])
@settings(lambda setting: setting.transport == "peer" and setting.shard)  # one for each device
def test_resuming_in_new_processes_is_bit_identical(tmp_path, setting, world_size):
    undisturbed, resumed = (
        run(noisy_runs, world_size, tmp_path, setting.device, resume, device=setting.device)
        for resume in (False, True)
    )
    nets.assert_identical(resumed, undisturbed)


def relay(rank, world_size, folder, start, end):
    solver = nets.golden_solver("adam_everything", rank, world_size, run_dir=folder)
    if start:
        solver.restore(folder / f"solver_iter_{start}.safetensors")
    solver.step(end - start)
    solver.snapshot()
    return nets.weights(solver)


def test_resuming_at_other_world_sizes_still_matches_caffe(tmp_path):
    for world_size, start, end in [(2, 0, 5), (4, 5, 11), (1, 11, 20)]:
        weights = run(relay, world_size, tmp_path, start, end)[0]
    nets.assert_as_in_caffe(weights, "adam_everything")


def from_files(rank, world_size):
    for case, path in [
        ("sgd_multistep", CAFFE / "sgd_multistep_iter_13.solverstate"),
        (ADAM, CAFFE / f"{ADAM}_iter_13.solverstate"),
        # Written by two ranks. Every later release must read it.
        (ADAM, nets.DATA / "snapshot_version_1.safetensors"),
    ]:
        solver = nets.golden_solver(case, rank, world_size)
        solver.step(2)
        solver.restore(path)
        solver.step(20 - solver.iter)
        nets.assert_as_in_caffe(nets.weights(solver), case)
        solver.close()


@pytest.mark.parametrize("world_size", [1, 2])
def test_stored_files_reach_caffes_weights(world_size):
    run(from_files, world_size)


def test_weights_field_takes_weights_and_nothing_else():
    trained = nets.golden_solver("sgd_multistep")
    trained.step(13)
    for path in (trained.snapshot(), CAFFE / "sgd_multistep_iter_13.caffemodel"):
        first = CAFFE / f"{ADAM}_iter_13.caffemodel"
        solver = nets.golden_solver(ADAM, extra=f'weights: "{first}, {path}"')
        assert solver.iter == 0
        torch.testing.assert_close(nets.weights(solver), nets.weights(trained), rtol=0, atol=1e-5)


def saved_by(case, change=lambda model: None):
    net = nets.golden()
    change(net.model)
    return Solver(SolverConfig.from_text(nets.CASES[case]["solver"]), net).snapshot()


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])
    return path


@pytest.mark.parametrize(
    ("make_file", "message"),
    [
        (lambda: Path("absent"), "No such file"),
        (lambda: Path(__file__), "neither a fastdp snapshot nor a .solverstate"),
        (lambda: cut_short(saved_by(ADAM)), "cut short"),
        (lambda: saved_by("sgd_defaults"), "history of SGD, and this solver is Adam"),
        (lambda: saved_by(ADAM, lambda m: m.append(nn.PReLU())), "the model lacks 3.weight"),
        (lambda: saved_by(ADAM, lambda m: delattr(m, "ip2")), "it lacks ip2.weight, ip2.bias"),
        (lambda: saved_by(ADAM, lambda m: setattr(m, "ip2", nn.Linear(5, 4))), r"shape \[4, 5\]"),
        (lambda: CAFFE / "sgd_multistep_iter_13.solverstate", "4 history blobs, and Adam needs 8"),
        (lambda: CAFFE / f"{ADAM}_iter_13.caffemodel", "no solver state"),
        (lambda: shutil.copy(CAFFE / f"{ADAM}_iter_13.solverstate", "."), "in the same folder"),
    ],
)
def test_snapshot_that_does_not_fit_changes_nothing(make_file, message):
    path, solver = make_file(), nets.golden_solver(ADAM)
    solver.step(5)
    with pytest.raises(FastdpError, match=message):
        solver.restore(path)
    solver.step(15)
    nets.assert_as_in_caffe(nets.weights(solver), ADAM)


def fail_to_write(rank, world_size, folder):
    solver = nets.golden_solver(ADAM, rank, world_size, run_dir=folder)
    solver.step(5)
    with pytest.raises(FastdpError, match=r"Cannot write .*solver_iter_5"):
        solver.snapshot()
    solver.step(15)
    nets.assert_as_in_caffe(nets.weights(solver), ADAM)


def test_failure_to_write_reaches_every_rank_and_training_can_go_on(tmp_path):
    (tmp_path / "solver_iter_5.safetensors").mkdir()
    run(fail_to_write, 2, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["solver_iter_5.safetensors", "stats.jsonl", "train.log"]


@pytest.mark.parametrize(
    ("prefix", "run_dir", "expected"),
    [
        (None, None, "models/lenet"),
        (None, Path("run"), "run/lenet"),
        ("out/", Path("run"), "out/lenet"),
        (".", None, "lenet"),
        ("out/v1.2", None, "out/v1.2"),
    ],
)
def test_prefix(prefix, run_dir, expected):
    config = SolverConfig(snapshot_prefix=prefix, _path="models/lenet.prototxt")
    assert snapshot.prefix(config, run_dir) == Path(expected)
