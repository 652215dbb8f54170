"""`fastdp train`: in this process where one rank will do, and else as people start it."""

import json
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from fastdp import cli
from fastdp.cli import devices
from fastdp.cli import train as command
from fastdp.solver.checkpoint import archive
from tests.ranks import run
from tests.solver import nets

ROOT = Path(__file__).parents[2]
NET = ROOT / "tests" / "solver" / "golden_net.py"
CASE = "adam_legacy_big_delta"


@pytest.fixture(autouse=True)
def solver_file(in_empty_folder, monkeypatch):
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    text = f'net: "{NET}"\nsnapshot_prefix: "out/a"\n{nets.CASES[CASE]["solver"]}'
    Path("solver.prototxt").write_text(text)


def train(*options):
    return cli.main(["train", "solver.prototxt", *map(str, options)])


def launch(*options, launcher=(), **variables):
    arguments = [sys.executable, *launcher, "-m", "fastdp", "train", "solver.prototxt", *options]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"} | variables
    return subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=200)


def assert_reached_caffes_weights():
    nets.assert_as_in_caffe(archive.read(Path("out/a_iter_20.safetensors"))["model"], CASE)


def test_resume_takes_the_newest_good_snapshot(capsys):
    with pytest.warns(UserWarning, match="no snapshot at out/a_iter_"):
        assert train("--resume", "--set", "max_iter=12", "--set", "snapshot=3") == 0
    Path("out/a_iter_12.safetensors").write_bytes(b"")
    # On resuming, weights are not even opened.
    assert train("--resume", "--weights", "absent") == 0
    log = capsys.readouterr().err
    assert "Skipping a snapshot: out/a_iter_12.safetensors is damaged" in log
    assert "Resuming from out/a_iter_9.safetensors" in log
    assert_reached_caffes_weights()
    with pytest.warns(UserWarning, match="pass --resume"):
        train("--set", "max_iter=1")


def test_resume_does_not_start_afresh_over_damaged_snapshots(capsys):
    Path("out").mkdir()
    Path("out/a_iter_20.safetensors").write_bytes(b"precious")
    assert train("--resume") == 1
    assert "damaged" in capsys.readouterr().err
    assert Path("out/a_iter_20.safetensors").read_bytes() == b"precious"


def test_net_beside_the_solver_file_comes_before_one_in_the_working_directory():
    Path("model").mkdir()
    Path("model/my_net.py").write_text("from tests.solver.nets import golden as net")
    Path("my_net.py").write_text("raise SystemExit('the wrong net')")
    Path("solver.prototxt").rename("model/solver.prototxt")
    assert cli.main(["train", "model/solver.prototxt", "--set", "net=my_net.py"]) == 0
    assert_reached_caffes_weights()


def test_a_schedule_reaches_the_engine():
    schedule = "--transport", "gloo", "--overlap", "forward", "--compress", "fp16"
    run(_trains_as_rank, 2, os.getcwd(), schedule)
    start = json.loads(Path("run/stats.jsonl").read_text().splitlines()[0])
    assert start["engine"] == {
        "transport": "gloo",
        "shard": True,
        "overlap": "forward",
        "compress": "fp16",
    }


def _trains_as_rank(rank, size, folder, options):
    os.chdir(folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    assert train("--ranks", size, "--run-dir", "run", *options) == 0


def test_caffes_files_and_another_net():
    stem = nets.DATA / "caffe_snapshots" / f"{CASE}_iter_13"
    options = "--set", "net=lenet.prototxt", "--net", NET
    assert train(*options, "--weights", f"{stem}.caffemodel", "--set", "max_iter=0") == 0
    assert train(*options, "--snapshot", f"{stem}.solverstate") == 0
    assert_reached_caffes_weights()
    assert train(*options, "--snapshot", f"{stem}.solverstate", "--set", "max_iter=13") == 0
    first, second = (archive.read(Path(f"out/a_iter_{i}.safetensors"))["model"] for i in (0, 13))
    nets.assert_identical(first, second)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "solver_mode=GPU"], "solver_mode: GPU needs a GPU.* --ranks"),
        (["--gpus", "0,1"], "--gpus needs a GPU.* --ranks"),
        (["--ranks", 2, "--set", "base_rl=1"], 'Did you mean "base_lr"'),
        (["--ranks", 2, "--net", "lenet.prototxt"], "lenet.prototxt. does not exist"),
        (["--ranks", 2, "--net", "absent.py"], "no net file at"),
        (["--ranks", 2, "--snapshot", "absent"], "Cannot read absent"),
        (["--ranks", 2, "--weights", "absent"], "Cannot read absent"),
        (["--snapshot", "a", "--weights", "b"], "not both"),
        (["--ranks", 2, "--compress", "int2"], "compress is 'int2'. Pass one of"),
        (["--ranks", 2, "--average-every", 2, "--compress", "bf16"], "cast to bf16"),
        (["--net", nets.__file__], "defines no function net"),
    ],
)
def test_error_comes_before_any_process_starts(options, message, capsys, monkeypatch):
    monkeypatch.delattr("fastdp.cli.launch.spawn")
    assert train(*options) == 1
    error = capsys.readouterr().err
    assert error.startswith("fastdp: error: ") and re.search(message, error)


@pytest.mark.parametrize(
    ("settings", "gpus", "launched", "expected"),
    [
        ({}, "2, 0", None, [2, 0]),
        ({}, "all", None, [0, 1, 2]),
        ({"device_id": 1}, None, None, [1]),
        ({"device_id": [1, 2]}, None, None, [1, 2]),
        ({}, None, 2, [0, 1]),
        ({}, "0,0", None, "names a GPU twice"),
        ({}, "3", None, "this machine has 3"),
        ({}, "one", None, "numbers like 0,1"),
        ({}, "0", 2, "agree with --nproc-per-node"),
    ],
)
def test_choice_of_gpus(settings, gpus, launched, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE") if launched else ():
        monkeypatch.setenv(name, str(launched))
    config = command.SolverConfig(solver_mode="GPU", **settings)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            devices.choose(gpus, None, config.device_id)
    else:
        assert [device.index for device in devices.choose(gpus, None, config.device_id)] == expected


@pytest.mark.parametrize(
    ("world_size", "gpus", "expected"), [(4, None, [0, 1, 2]), (4, "1,2", [1, 2]), (1, None, [0])]
)
def test_gpus_under_a_launcher_that_does_not_count_local_ranks(
    world_size, gpus, expected, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    chosen = devices.choose(gpus, None, 0)
    assert [device.index for device in chosen] == expected


@pytest.mark.slow
def test_two_ranks_with_timing():
    options = "--set", "solver_mode=GPU", "--set", "display=10", "--run-dir", "run", "--timing"
    result = launch("--ranks", "2", *options)
    assert result.returncode == 0, result.stderr
    assert_reached_caffes_weights()
    log = Path("run/train.log").read_text()
    assert log.count("Iteration 10, lr = 0.005") == result.stderr.count("Iteration 10, lr") == 1
    for line in ("ip1", "tanh", "ip2", "exposed allreduce, with the update:"):
        rows = re.findall(rf"\] +{line} +([\d. ]+)\n", log)
        assert len(rows) == 3 and all(float(ms) > 0 for row in rows for ms in row.split())


@pytest.mark.slow
def test_under_torchrun():
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
    result = launch(launcher=(*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"))
    assert result.returncode == 0, result.stderr
    assert "2 ranks" in result.stderr
    assert_reached_caffes_weights()


def test_sigterm_to_the_launcher_leaves_a_snapshot():
    result = launch("--ranks", "2", "--set", "max_iter=1e9", FAULT="signal the launcher")
    assert result.returncode == 0, result.stderr
    assert "Optimization stopped early" in result.stderr
    (path,) = Path("out").iterdir()
    assert archive.read(path)["iteration"] >= 6


def test_failure_shows_the_first_real_traceback():
    result = launch("--ranks", "2", FAULT="raise")
    assert result.returncode == 1
    assert re.search(r"(?s)fastdp: error: rank 1 failed:.*KeyError: 'planted'\n$", result.stderr)
