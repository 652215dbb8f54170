"""`fastdp run`: the script runs as under `python`, and fastdp reaches every rank."""

import argparse
import contextlib
import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
import time
import warnings

import pytest
import torch

from fastdp import cli
from fastdp.cli import engine
from fastdp.cli import script as script_options
from fastdp.dropin import settings
from fastdp.launch.anonymous_file import AnonymousFile
from fastdp.parallel.options import Averaging, Options
from tests.launch.test_launch import is_running, listening_addresses
from tests.programs import ROOT, TORCHRUN, python

RUN = "-m", "fastdp", "run"

# It needs no torch, and so starts at once.
DESCRIBES_ITSELF = """
import json, os, sys
seen = [__name__, sys.argv, sys.path, sys.flags.optimize, "torch" in sys.modules]
print(json.dumps([*seen, os.getenv("HIDDEN_SITECUSTOMIZE")]))
sys.exit(7)
"""
WAITS = """
import os, signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: os._exit(5) if os.environ["RANK"] == "1" else None)
signal.signal(signal.SIGINT, lambda *_: sys.exit(0))
os.write(1, b"%d\\n" % os.getpid())
time.sleep(300)
"""
TRAINS = """
import os, sys, torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

def train(rank, store):
    options = {"store": dist.FileStore(store, 2), "rank": rank, "world_size": 2} if store else {}
    dist.init_process_group("gloo", **options)
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    stats = model.stats()
    os.write(1, f"{stats['fused_steps']} steps on {stats['transport']};".encode())
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    if sys.argv[1:]:
        torch.multiprocessing.spawn(train, (sys.argv[1],), nprocs=2)
    else:
        train(None, None)
"""


@pytest.mark.parametrize(
    "target", [["script.py"], pytest.param(["-m", "script"], marks=pytest.mark.slow)]
)
def test_the_script_sees_what_it_sees_under_python(tmp_path, in_empty_folder, target):
    (tmp_path / "script.py").write_text(DESCRIBES_ITSELF)
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import os; os.environ['HIDDEN_SITECUSTOMIZE'] = 'ran'")
    words = *target, "--ranks", "x y", "--", "-m", "--help"
    options = {"check": False, "PYTHONPATH": f"{ROOT}:{site}"}
    expected, actual = (python("-O", *way, *words, **options) for way in ((), RUN))
    assert (actual.returncode, actual.stdout) == (7, expected.stdout)
    assert json.loads(actual.stdout)[-1] == "ran"
    assert actual.stderr == ""


@pytest.mark.parametrize(
    ("ending", "is_success"),
    [("", True), ("sys.exit(0)", True), ("sys.exit(2)", False), ("raise SystemExit('no')", False)],
)
def test_only_a_script_that_succeeds_is_told_that_it_wrapped_nothing(tmp_path, ending, is_success):
    """With the variables of the command, which takes seconds to import torch."""
    (script := tmp_path / "script.py").write_text(f"import sys\n{ending}")
    with contextlib.closing(AnonymousFile()) as used:
        variables = {settings.USED: used.address, settings.IS_SCRIPT: "yes"}
        result = python(script, check=False, **settings.variables_for({}), **variables)
    assert ("pass --ranks" in result.stderr) == is_success


@pytest.mark.parametrize(
    "how",
    ["mp.spawn", *(pytest.param(how, marks=pytest.mark.slow) for how in ("--ranks", "torchrun"))],
)
def test_every_rank_gets_fastdp(tmp_path, how):
    (script := tmp_path / "script.py").write_text(TRAINS)
    command = {
        "--ranks": [*RUN, "--ranks", 2, "--transport", "gloo", script],
        "mp.spawn": [*RUN, "--transport", "gloo", script, tmp_path / "store"],
        "torchrun": [*TORCHRUN, "--nproc-per-node=2", *RUN, "--transport", "gloo", script],
    }[how]
    result = python(*command)
    assert result.stdout.count("3 steps on gloo;") == 2 and "fastdp: warning" not in result.stderr
    (line,) = re.findall("^fastdp: .*", result.stderr, re.M)
    expected = "3 of 3 steps fused; 2 ranks on gloo; not sharded; not compressed; peak memory"
    assert re.fullmatch(rf"fastdp: {expected} [\d.]+ .iB on rank 0\.", line)


@pytest.mark.slow
def test_quiet_leaves_the_closing_line_out(tmp_path):
    (script := tmp_path / "script.py").write_text(TRAINS)
    assert "fastdp" not in python(*RUN, "--ranks", 2, "--quiet", script).stderr


def test_every_option_of_install_has_a_flag_that_can_be_printed_again():
    parser = argparse.ArgumentParser()
    engine.define_options(parser, for_script=True)
    options = {
        "transport": "gloo",
        "shard": "all",
        "per_tensor": ["a.B", "c.D"],
        "overlap": "none",
        "compress": "int4",
        "bucket_cap_mb": 2.5,
        "timeout": 10,
        "forward_sync_buffers": False,
        "master_weights": True,
        "averaging": Averaging(8, "keep"),
    }
    of_ddp = {"gradient_as_bucket_view", "init_sync", "init_sync_buffers"}
    assert {field.name for field in dataclasses.fields(Options)} - of_ddp <= options.keys()
    assert engine.options_of(vars(parser.parse_args(engine.flags_of(options)))) == options


@pytest.mark.parametrize(
    ("number", "status"),
    [
        (signal.SIGUSR1, 5),  # one rank fails, and the other is ended
        (signal.SIGINT, 0),
        pytest.param(signal.SIGTERM, -signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, -signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_signals_reach_the_ranks_and_their_status_comes_back(tmp_path, number, status):
    (script := tmp_path / "script.py").write_text(WAITS)
    command = [sys.executable, *RUN, "--ranks", "2", script]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as launcher:
        try:
            pids = [int(launcher.stdout.readline()) for _ in range(2)]
            assert listening_addresses(launcher.pid) == {"0100007F"}  # loopback
            os.kill(pids[1] if number == signal.SIGUSR1 else launcher.pid, number)
            assert launcher.wait(60) == status
        finally:
            launcher.kill()
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name the script"),
        (["absent.py"], "no script absent.py"),
        (["--transport", "mpi", __file__], "transport is 'mpi'"),
        (["--shard", "--average-every", "2", __file__], "Leave shard out"),
        (["--shard", "all", __file__], "write --shard=all"),
        (["--average-state", "keep", __file__], "Pass --average-every"),
        (["--per-tensor", "Lamb", __file__], "Name it with its module"),
        (["--per-tensor", "a.B", "--no-shard", __file__], "Leave sharding on"),
        (["--gpus", "99", __file__], "--gpus .*GPU"),
        (["--run-dir", f"{__file__}/a", __file__], "Change --run-dir"),
    ],
)
def test_an_error_comes_before_the_script_starts(words, message, capsys, monkeypatch):
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.delattr(os, "execv")
    assert cli.main(["run", *words]) == 1
    assert re.search(message, capsys.readouterr().err)


def test_chosen_gpus_are_numbered_among_the_visible_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-b,6")
    chosen = [torch.device("cuda", 2), torch.device("cuda", 1)]
    assert script_options.device_variables(chosen) == {"CUDA_VISIBLE_DEVICES": "6,GPU-b"}


@pytest.mark.parametrize(
    ("has_its_own", "flags", "expected"),
    [(False, [], "fastdp.caffe"), (True, [], "caffe"), (True, ["--caffe"], "fastdp.caffe")],
)
def test_import_caffe_gives_ours_unless_there_is_another(tmp_path, has_its_own, flags, expected):
    (tmp_path / "caffe").mkdir()  # as a checkout of Caffe is, which is no package
    if has_its_own:
        (tmp_path / "caffe" / "__init__.py").touch()
    (script := tmp_path / "script.py").write_text("import caffe; print(caffe.__name__)")
    result = python(*RUN, *flags, script)
    assert result.stdout == f"{expected}\n"
    assert ("fastdp was not used" in result.stderr) == (expected == "caffe")
