"""Plants each cause in a real run, and asks `fastdp diagnose`."""

import json
import os
import re
import signal
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import fastdp
from fastdp.cli import main
from fastdp.monitor import diagnosis, records
from fastdp.monitor.run import runs_in
from fastdp.parallel.peers.gloo import GlooCommunicator
from tests.monitor import loops
from tests.ranks import run

VERSION_1 = Path(__file__).parent / "data" / "stats_version_1.jsonl"
# Twenty times a step of the loop, so that a busy machine does not drown it.
LONG = 0.08

pytestmark = pytest.mark.alone


@pytest.fixture
def diagnose(capsys, tmp_path):
    def call(folder=tmp_path):
        assert main(["diagnose", str(folder), "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        assert sum(found["shares"].values()) == pytest.approx(1)
        return found

    return call


@pytest.mark.parametrize(
    "pauses, bottleneck, words",
    [
        ({"data": LONG}, "input", "waits for data on all ranks. A bigger batch will not help."),
        ({"other": LONG}, "host", "Python outside"),
        ({"test": LONG}, "test", "Test less often"),
        ({("snapshot", 0): LONG}, "snapshot", "faster disk"),
        ({"forward": LONG, "backward": LONG}, "compute", "forward and backward"),
        (
            {("forward", 0): [3 * LONG, 0], ("forward", 1): [0, 3 * LONG]},
            "straggler",
            "not always the same",
        ),
    ],
    ids=["input", "host", "test", "snapshot", "compute", "in-turn"],
)
def test_a_cause_on_all_ranks(tmp_path, diagnose, pauses, bottleneck, words):
    run(loops.train, 2, tmp_path, 8, pauses, {}, {"interval": 4})
    found = diagnose()
    assert (found["bottleneck"], found["stragglers"]) == (bottleneck, [])
    assert words in found["summary"] and found["status"] == "finished"


@pytest.mark.parametrize(
    "part, transport",
    [("data", "peer"), ("backward", "peer"), ("forward", "gloo"), ("backward", "gloo")],
)
def test_a_straggler_is_named_and_the_network_is_not_blamed(tmp_path, diagnose, part, transport):
    run(loops.train, 3, tmp_path, 6, {(part, 1): 2 * LONG}, {"transport": transport})
    found = diagnose()
    assert (found["bottleneck"], found["stragglers"]) == ("straggler", [1])
    assert "waits for rank 1" in found["summary"] and part in found["evidence"][1]


def _over_a_slow_link(rank, world_size, folder, slow, averaging=None):
    call = getattr(GlooCommunicator, slow)
    setattr(GlooCommunicator, slow, lambda *args: (time.sleep(LONG / 2), call(*args)))
    loops.train(rank, world_size, folder, 6, fuse={"transport": "gloo", "averaging": averaging})


# Gradients go by all_reduce. Only the small headers go by all_gather, as over a long distance.
@pytest.mark.parametrize("slow", ["all_reduce", "all_gather"])
def test_communication(tmp_path, diagnose, slow):
    run(_over_a_slow_link, 2, tmp_path, slow)
    found = diagnose()
    assert found["bottleneck"] == "communication" and 'transport="peer"' in found["advice"]

    # The same run, had its ranks been on two machines.
    lines = [json.loads(line) for line in (tmp_path / "stats.jsonl").read_text().splitlines()]
    for number, line in enumerate(lines):
        line.get("environment", {})["host"] = f"host{number}"
    (tmp_path / "stats.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    found = diagnose()
    gains = re.findall(r'compress="(\w+)" \(about ([\d.]+)x', found["advice"])
    expected = {"int8": 1 - 0.74 * found["share"], "int4": 1 - 0.865 * found["share"]}
    assert dict(gains) == {name: f"{1 / rest:.1f}" for name, rest in expected.items()}
    assert "--tune" in found["advice"] and "veraging" not in found["advice"]


def test_averaging_is_not_taken_for_the_update(tmp_path, diagnose):
    averaging = fastdp.Averaging(1)
    run(loops.train, 2, tmp_path, 6, {("forward", 1): 2 * LONG}, {"averaging": averaging})
    assert diagnose()["stragglers"] == [1]
    run(_over_a_slow_link, 2, tmp_path, "all_reduce", averaging)
    assert diagnose()["bottleneck"] == "communication"


def _with_a_heavy_update(rank, world_size, folder, optimizer_class):
    model = nn.Linear(8, 8)
    # Its gradient is made once and never cleared, so it costs nothing outside the update.
    model.large = nn.Parameter(torch.ones(4_000_000))
    optimizer = optimizer_class(model.parameters())
    model.large.grad = torch.ones(4_000_000)
    model = fastdp.fuse(model, optimizer)
    with fastdp.Monitor(model, folder):
        for _ in range(20):
            model(torch.ones(8)).sum().backward()
            optimizer.step()


@pytest.mark.parametrize(
    "optimizer_class, words",
    [(torch.optim.AdamW, "bigger batch"), (torch.optim.Adagrad, "in place of Adagrad")],
)
def test_update(tmp_path, diagnose, optimizer_class, words):
    run(_with_a_heavy_update, 1, tmp_path, optimizer_class)
    found = diagnose()
    assert found["bottleneck"] == "update" and words in found["advice"]


def _diagnosed_alive_then_killed(rank, world_size, folder):
    model, optimizer = loops.fused()
    watching = fastdp.Monitor(model, folder)
    for _ in watching.batches(time.sleep(LONG) for _ in range(6)):
        loops.step(model, optimizer)
    deadline = time.monotonic() + 60
    while (folder / "stats.jsonl").read_text().count('"interval"') < 12:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    if rank == 0:
        (folder / "alive").write_text(
            json.dumps(diagnosis.diagnose(*runs_in(records.read(folder))))
        )
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_run_that_is_going_or_was_killed(tmp_path, diagnose):
    assert run(_diagnosed_alive_then_killed, 2, tmp_path, may_die=(0, 1)) == [None, None]
    for found in (json.loads((tmp_path / "alive").read_text()), diagnose()):
        assert (found["bottleneck"], found["status"]) == ("input", "unfinished")
        assert len(found["ranks"]) == 2 and "still going, or was killed" in found["evidence"][-1]


def test_the_latest_run_in_a_folder_counts(tmp_path, diagnose):
    loops.train(0, 1, tmp_path, 2, {"data": LONG})
    loops.train(0, 1, tmp_path, 2, {"other": LONG})
    assert diagnose()["bottleneck"] == "host"


def test_version_1_stays_readable(capsys, diagnose):
    found = diagnose(VERSION_1)
    assert (found["bottleneck"], found["stragglers"]) == ("straggler", [1])
    assert found["max_speedup"] == pytest.approx(1 / (1 - found["shares"]["straggler"]))
    main(["diagnose", str(VERSION_1)])
    assert capsys.readouterr().out.startswith(f"Bottleneck: straggler. {found['summary']}\n")


@pytest.mark.parametrize("prefetched, bottleneck", [(True, "input"), (False, "straggler")])
def test_slow_loaders_that_are_out_of_phase(prefetched, bottleneck):
    found = records.read(VERSION_1)
    for record in (record for record in found if record["kind"] == "interval"):
        record["loader"]["prefetched"] = prefetched
        if record["rank"] == 0:
            moved = record["split"]["waiting"] / 5
            record["split"]["data"] += moved
            record["split"]["waiting"] -= moved
    assert diagnosis.diagnose(*runs_in(found))["bottleneck"] == bottleneck


def test_a_rank_that_never_reported_is_mentioned(tmp_path, diagnose):
    own = [line for line in VERSION_1.read_text().splitlines() if json.loads(line)["rank"] == 0]
    (tmp_path / "stats.jsonl").write_text("\n".join(own))
    found = diagnose()
    assert found["bottleneck"] == "straggler" and "have not reported" in found["summary"]


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize(
    "content, message",
    [
        (None, "no statistics in"),
        (b"\xff\x00[\n[1]\n" + b'{"version":1,"kind":"interval"}\n', "no statistics in"),
        (b'{"version":2}\n', "Upgrade fastdp"),
        ("start", "has not recorded a step"),
    ],
)
def test_folders_that_cannot_be_diagnosed(tmp_path, capsys, content, message):
    if content == "start":
        content = VERSION_1.read_bytes().splitlines()[0]
    if content:
        (tmp_path / "stats.jsonl").write_bytes(content)
    assert main(["diagnose", str(tmp_path)]) == 1
    assert message in capsys.readouterr().err
