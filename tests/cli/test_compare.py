"""`fastdp compare` on real ranks. No test here judges a time."""

import json
import os
import re
import shlex
import signal
import statistics
import subprocess
import sys
import time
import warnings

import pytest

from fastdp import cli
from tests.launch.test_launch import is_running
from tests.programs import ROOT, TORCHRUN, python

COMPARE = "-m", "fastdp", "compare"

# It sets no seed, and resumes from a checkpoint if it finds one.
SCRIPT = """
import atexit, os, signal, sys, time, safetensors.torch, torch
import torch.distributed as dist
from torch import nn

def train(rank, store):
    options = {"store": dist.FileStore(store, 2), "rank": rank, "world_size": 2} if store else {}
    dist.init_process_group("gloo", **options)
    if "clock" in sys.argv:
        torch.manual_seed(time.time_ns())
    net = nn.Sequential(nn.Linear(512, 512), nn.Dropout(), nn.Linear(512, 1))
    if os.path.exists("new.pt"):
        net.load_state_dict(torch.load("new.pt"))
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3, momentum=0.9)
    atexit.register(os.mknod, "went on")
    signal.signal(signal.SIGTERM, lambda *_: os.mknod("went on"))
    for step in range(5 if "short" in sys.argv else 10**6):
        model(torch.randn(4, 512)).square().mean().backward()
        if "waits" in sys.argv:
            os.mknod(f"pid {os.getpid()}")
            time.sleep(300)
        optimizer.step()
        optimizer.zero_grad()
        print("noise")
        if dist.get_rank() == 0:
            torch.save(net.state_dict(), "new.pt")
            torch.save(net.state_dict(), "real.pt")
            safetensors.torch.save_file(net.state_dict(), "real.safetensors")
    atexit.unregister(os.mknod)
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    if "spawns" in sys.argv:
        torch.multiprocessing.spawn(train, (f"../store {time.time_ns()}",), nprocs=2)
        os.mknod("went on")
    else:
        train(None, None)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Afterwards it must be as it was."""
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    files = {"my train.py": SCRIPT, "real.pt": "real", "real.safetensors": "real"}
    for name, text in files.items():
        (work / name).write_text(text)
    yield work
    assert {path.name: path.read_text() for path in work.iterdir()} == files


def keys_of(result):
    return result.keys(), result["runs"][0].keys(), result["repeat"].keys()


def test_every_run_gets_the_same_batches_and_leaves_the_files_alone(folder):
    words = "--ranks", 2, "--transport", "gloo", "--compress", "int4", "--steps", 6, "--json"
    finished = python(*COMPARE, *words, "my train.py", "a b")
    result = json.loads(finished.stdout)
    stored = json.loads((ROOT / "tests/compare/data/result_version_1.json").read_text())
    assert result["version"] == 1 and keys_of(result) == keys_of(stored)
    ddp, default, lossy = result["runs"]
    assert [row["name"] for row in result["runs"]] == ["ddp", "fastdp", "--compress int4"]
    assert result["repeat"]["weight_gap"] == ddp["weight_gap"] == 0
    assert default["weight_gap"] < 1e-4 < lossy["weight_gap"] < 0.5
    assert ddp["bytes_sent"] == default["bytes_sent"] == 4 * result["parameters"]
    assert lossy["bytes_sent"] == pytest.approx(0.135 * ddp["bytes_sent"], rel=0.05)
    for row in default, lossy:
        assert len(row["ms"]) == 4 and row["median_ms"] == statistics.median(row["ms"])
        assert row["peak_bytes"] > ddp["bytes_sent"] and row["transport"] == "gloo"
    flags = ["--ranks", "2", "--transport", "gloo", "--compress", "int4"]
    assert shlex.split(lossy["command"]) == ["fastdp", "run", *flags, "my train.py", "a b"]
    assert "running --compress int4" in finished.stderr and "noise" not in finished.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "names"),
    [
        ([*COMPARE, "--steps=4", "--json", "my train.py", "spawns"], ["--shard"]),
        (
            [*TORCHRUN, "--nproc-per-node=2", *COMPARE, "--steps=4", "--json", "--transport=gloo"],
            ["--shard", "--compress int8"],
        ),
    ],
)
def test_the_usual_candidates_with_ranks_that_others_start(folder, words, names):
    result = json.loads(python(*words, "my train.py").stdout)
    assert [row["name"] for row in result["runs"]] == ["ddp", "fastdp", *names]
    assert result["ranks"] == 2 and all(row["weight_gap"] < 1e-4 for row in result["runs"][:3])


@pytest.mark.slow
def test_a_script_that_is_not_repeatable_and_a_candidate_that_fails(folder):
    words = "--ranks=2", "--steps=4", "--try=--per-tensor absent.Adam", "my train.py", "clock"
    output = python(*COMPARE, *words).stdout
    assert "not repeatable" in output and re.search(r"^fastdp .* \?$", output, re.M)
    assert re.search("^--per-tensor absent.Adam +failed$", output, re.M)
    assert 'cannot find "absent.Adam"' in output


@pytest.mark.slow
def test_a_script_that_ends_early_does_not_replace_its_checkpoint(folder):
    result = python(*COMPARE, "--ranks=2", "my train.py", "short", check=False)
    assert result.returncode == 1 and result.stdout == ""
    assert "ended after 5 of the 20 steps" in result.stderr and "--steps 5" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_ranks_end_with_the_command(folder, tmp_path, number):
    command = [sys.executable, *COMPARE, "--ranks=2", "my train.py", "waits"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
    deadline = time.monotonic() + 120
    with subprocess.Popen(command, env=environment) as launcher:
        try:
            while len(notes := list(folder.glob("pid *"))) < 2:
                assert time.monotonic() < deadline and launcher.poll() is None
                time.sleep(0.05)
        finally:
            launcher.send_signal(number)
    for note in notes:
        note.unlink()
        while is_running(int(note.name.split()[1])):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert number == signal.SIGKILL or not list(tmp_path.glob("fastdp-*"))


@pytest.fixture
def compare_here(in_empty_folder, tmp_path, monkeypatch, capsys):
    """Returns the status and stderr, for a script."""
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setattr(os, "environ", os.environ | {"PYTHONPATH": str(ROOT)})
    monkeypatch.setattr(sys, "orig_argv", [sys.executable, *sys.argv])

    def compare(source, *words):
        (tmp_path / "script.py").write_text(source)
        try:
            status = cli.main(["compare", *words, "script.py"])
        except SystemExit as stop:
            status = stop.code
        return status, capsys.readouterr().err

    return compare


ONE_RANK = """
import torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
while True:
    model(torch.ones(1))
"""


@pytest.mark.parametrize(
    ("source", "words", "message"),
    [
        ("pass", [], "without making a DistributedDataParallel. Libraries .* pass --ranks"),
        ("import os; os.environ['RANK']", [], "expects torchrun, pass --ranks(.|\n)*KeyError"),
        (
            "import os, time; time.sleep(300) if os.environ['RANK'] == '0' else exit('no data')",
            ["--ranks", "2"],
            "failed on rank 1 with status 1, before .*\n +no data$",
        ),
        pytest.param(ONE_RANK, ["--ranks", "1"], "no steps to time", marks=pytest.mark.slow),
        pytest.param(
            "import fastdp, torch; fastdp.fuse(torch.nn.Linear(1, 1))",
            [],
            "calls fastdp.fuse itself",
            marks=pytest.mark.slow,
        ),
        ("", ["--steps", "3"], "Pass --steps 4"),
        ("", ["--average-every", "30"], "a whole period"),
        ("", ["--try=--compress int3"], "compress is 'int3'"),
        ("", ["--try=--gpus 0"], "--try takes the flags"),
    ],
)
def test_what_cannot_be_compared_gets_one_message(compare_here, source, words, message):
    status, error = compare_here(source, *words)
    assert status == 1 and error.count("fastdp: error:") == 1 and re.search(message, error)
