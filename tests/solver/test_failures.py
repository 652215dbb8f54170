"""A solver's run survives uneven data, kills, a full disk and bad snapshots, on each transport."""

import errno
import os
import re
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn

from fastdp import FastdpError, Solver, SolverConfig
from fastdp.solver.checkpoint import archive
from tests.programs import TORCHRUN, python
from tests.ranks import run
from tests.solver import nets
from tests.solver.commands import train_as_rank, transports

CASE = "adam_legacy_big_delta"
SOLVER = nets.CASES[CASE]["solver"] + " snapshot: 5"
SGD = 'base_lr: 0.05 lr_policy: "fixed" '


def name(iteration):
    return f"solver_iter_{iteration}.safetensors"


def unequal(rank, world_size, folder, transport):
    def start():
        net = nets.golden(rank, world_size)
        net.train = net.train[: 2 + rank]
        net.tests = [net.train[: 3 * rank]]
        return Solver(SolverConfig.from_text(SGD), net, folder, transport=transport, timeout=60)

    solver = start()
    solver.step(5)
    path = solver.snapshot()
    solver.step(6)
    resumed = start()
    resumed.restore(path)
    resumed.step(6)
    nets.assert_identical(nets.weights(resumed), nets.weights(solver))
    return nets.weights(solver), solver.test()[0]["loss"]


@transports
def test_each_loader_starts_again_when_it_runs_out(tmp_path, transport):
    model, first, second = nets.golden().model, nets.golden(0, 2).train, nets.golden(1, 2).train
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step in range(11):
        optimizer.zero_grad()
        for batch in (first[step % 2], second[step % 3]):
            (nets.squared_error(model, batch) / 2).backward()
        optimizer.step()
    test_loss = sum(nets.squared_error(model, batch).item() for batch in second[:3]) / 3
    for found in run(unequal, 2, tmp_path, transport):
        torch.testing.assert_close(found, (model.state_dict(), test_loss), rtol=1e-5, atol=1e-6)


def killed_while_writing(rank, world_size, folder, transport, has_unnamed_files):
    real_open, real_fsync = os.open, os.fsync

    def limited_open(path, flags, *arguments, **options):
        if not has_unnamed_files and flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "not supported")
        return real_open(path, flags, *arguments, **options)

    def fatal_fsync(descriptor):
        if (folder / name(10)).exists() and os.path.isfile(f"/proc/self/fd/{descriptor}"):
            os.ftruncate(descriptor, 100)
            os.kill(os.getpid(), signal.SIGKILL)
        real_fsync(descriptor)

    os.open, os.fsync = limited_open, fatal_fsync
    return train_as_rank(rank, world_size, folder, transport, SOLVER)


def resume(rank, world_size, folder, transport, solver=SOLVER):
    """Returns the exit status, and what was printed."""
    with mock.patch("sys.stderr") as stderr:
        status = train_as_rank(rank, world_size, folder, transport, solver, ["--resume"])
    return status, "".join(call.args[0] for call in stderr.write.call_args_list)


def assert_resumes_from(iteration, folder, transport, solver=SOLVER):
    (status, log), (other_status, _) = run(resume, 2, folder, transport, solver)
    assert (status, other_status) == (0, 0), log
    assert f"transport {transport}" in log
    assert f"Resuming from {folder / name(iteration)}" in log
    nets.assert_as_in_caffe(archive.read(folder / name(20))["model"], CASE)
    return log


@transports
@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_kill_during_a_snapshot(tmp_path, transport, has_unnamed_files):
    arguments = tmp_path, transport, has_unnamed_files
    assert run(killed_while_writing, 2, *arguments, may_die=[0]) == [None, 1]
    left = set() if has_unnamed_files else {f".{name(15)}.partial"}
    assert set(os.listdir(tmp_path)) == {name(5), name(10), *left}
    # Even a run that does not write that snapshot again clears up.
    assert_resumes_from(10, tmp_path, transport, nets.CASES[CASE]["solver"])
    assert set(os.listdir(tmp_path)) == {name(5), name(10), name(20)}


@pytest.fixture
def small_disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "fastdp-test", tmp_path]
    if subprocess.run(command, capture_output=True, timeout=30).returncode:
        pytest.skip("this user may not mount a file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True, timeout=30)


@transports
def test_full_disk(small_disk, transport):
    run(train_as_rank, 2, small_disk, transport, SOLVER, ["--set", "max_iter=10"])
    # Room for a part of one more.
    disk = os.statvfs(small_disk)
    (small_disk / "ballast").write_bytes(bytes((disk.f_bavail - 1) * disk.f_frsize))
    for status, log in run(resume, 2, small_disk, transport):
        assert status == 1
        assert re.search(rf"Cannot write .*{name(15)}: No space left", log)
    assert set(os.listdir(small_disk)) == {name(5), name(10), "ballast"}
    (small_disk / "ballast").unlink()
    assert_resumes_from(10, small_disk, transport)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def corrupt(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def from_the_future(path):
    tree = archive.read(path)
    with mock.patch.object(archive, "VERSION", 2):
        archive.write(path, tree)


def from_another_model(path):
    tree = archive.read(path)
    tree["model"]["ip2.weight"] = nn.Linear(5, 4).weight  # after the tensors that do fit
    archive.write(path, tree)


@transports
def test_resume_says_what_it_skipped(tmp_path, transport):
    run(train_as_rank, 2, tmp_path, transport, SOLVER)
    expected = archive.read(tmp_path / name(20))["model"]
    truncate(tmp_path / name(20))
    corrupt(tmp_path / name(15))
    log = assert_resumes_from(10, tmp_path, transport)
    assert re.findall(r"Skipping a snapshot: .*iter_(\d+)", log) == ["20", "15"]
    nets.assert_identical(archive.read(tmp_path / name(20))["model"], expected)


def refuse_bad_snapshots(rank, world_size, folder, transport):
    undisturbed, solver = (
        nets.golden_solver(CASE, rank, world_size, run_dir=folder, transport=transport)
        for _ in range(2)
    )
    undisturbed.step(10)
    solver.step(2)
    good, bad = solver.snapshot(), folder / f"rank_{rank}.safetensors"
    for spoil, message in [
        (truncate, "is cut short"),
        (corrupt, "checksum does not match"),
        (from_the_future, "format version 2.* Upgrade fastdp"),
        (from_another_model, r"ip2\.weight.*shape \[4, 5\]|shape \[4, 5\].*ip2\.weight"),
    ]:
        solver.step(1)
        bad.write_bytes(good.read_bytes())
        spoil(bad)
        with pytest.raises(FastdpError, match=message):
            solver.restore(bad)
        solver.step(1)
    assert solver.iter == 10
    nets.assert_identical(nets.weights(solver), nets.weights(undisturbed))


@transports
def test_bad_snapshot_leaves_the_running_model_untouched(tmp_path, transport):
    run(refuse_bad_snapshots, 2, tmp_path, transport)


@pytest.mark.parametrize("transport", ["peer", pytest.param("gloo", marks=pytest.mark.slow)])
def test_torchrun_restarts_change_no_bit(tmp_path, transport):
    text = SGD + 'type: "Adam" momentum: 0.9 max_iter: 9 snapshot: 4 random_seed: 1'
    (tmp_path / "net.py").write_text("from tests.solver.golden_net import noisy as net")
    options = "--net", str(tmp_path / "net.py")
    run(train_as_rank, 2, tmp_path / "undisturbed", transport, text, options)

    (tmp_path / "solver.prototxt").write_text(text)
    launcher = *TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", "--monitor-interval=0.1"
    # After the restart one rank is late, so the other could find its old address in the store.
    delay = 'sleep $((2 * RANK * TORCHELASTIC_RESTART_COUNT)); exec "$@"'
    launcher += "--no-python", "sh", "-c", delay, "sh", sys.executable
    command = "-m", "fastdp", "train", tmp_path / "solver.prototxt", "--resume", *options
    result = python(*launcher, *command, TRANSPORT=transport, FAULT="kill", OMP_NUM_THREADS="1")
    assert re.findall(r"Resuming from .* at iteration (\d+)", result.stderr) == ["4"]
    assert result.stderr.count(f"transport {transport}") == 2
    found, expected = (archive.read(f / name(9)) for f in (tmp_path, tmp_path / "undisturbed"))
    for part in ("model", "history"):
        nets.assert_identical(found[part], expected[part])
