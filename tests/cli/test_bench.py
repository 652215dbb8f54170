"""`fastdp bench`: what it prints and what it refuses. No test here judges a time."""

import io
import json
import os
import re
import statistics
from contextlib import redirect_stderr, redirect_stdout

import pytest
import torch

from fastdp import cli
from fastdp.bench import contenders, tune
from tests.programs import TORCHRUN, python
from tests.ranks import run

NET = """
import torch, fastdp

class Tiny(torch.nn.Sequential):
    pass

def net(rank, world_size):
    print("noise from the net file")
    model = Tiny(
        torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout(), torch.nn.Linear(16, 3)
    )
    model.unused = torch.nn.Parameter(torch.ones(3))
    batch = {"x": torch.randn(6, 8), "y": torch.randint(3, (6,))}
    loss = lambda model, batch: torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"])
    return fastdp.Net(model, loss, [batch])
"""


@pytest.fixture
def net(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    return str(tmp_path / "net.py")


def as_rank(rank, world_size, words, sabotage=None):
    """Returns the status, stdout and stderr, on ranks that have a process group already."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
    if sabotage:
        sabotage()
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = cli.main(["bench", "--ranks", str(world_size), *words])
    return status, out.getvalue().replace("noise from the net file\n", ""), err.getvalue()


def parse_dlbs(output):
    lines = [re.fullmatch(r"__(\S+?)__=(.*)", line) for line in output.splitlines()]
    return {line[1]: json.loads(line[2]) for line in lines}


@pytest.mark.slow
def test_dlbs_from_its_own_ranks_has_nothing_else_on_stdout(net):
    options = "--ranks 2 --batch-size 10 --steps 7 --against ddp --format dlbs"
    values = parse_dlbs(python("-m", "fastdp", "bench", "--model", net, *options.split()).stdout)
    assert len(values["results.time_data"]) == len(values["results.ddp.time_data"]) == 7
    assert values["results.time"] == pytest.approx(statistics.fmean(values["results.time_data"]))
    assert values["results.throughput"] == pytest.approx(2 * 10 * 1000 / values["results.time"])
    assert (values["exp.model_title"], values["exp.phase"]) == ("Tiny", "training")
    assert values["exp.cuda"] == (torch.version.cuda or "") and "exp.cudnn" in values


@pytest.mark.slow
def test_json_under_torchrun_is_printed_once():
    words = "--nproc-per-node=2 -m fastdp bench --model many-small --steps 2 --format json"
    result = json.loads(python(*TORCHRUN, *words.split(), CUDA_VISIBLE_DEVICES="").stdout)
    assert (result["version"], result["ranks"], result["batch_size"]) == (1, 2, 8)
    assert result["engine"] == {"transport": "peer", "shard": True, "overlap": "reduce"}
    row = result["contenders"]["fastdp"]
    assert row["median_ms"] == statistics.median(row["ms"]) and len(row["ms"]) == 2


@pytest.mark.parametrize(("ranks", "dtype"), [(1, "float32"), (2, "float32"), (2, "bf16")])
def test_every_peer_reaches_the_same_weights(net, ranks, dtype):
    words = ["--model", net, "--dtype", dtype, "--against", "ddp, ZeRO,fsdp2", "--format", "json"]
    (status, output, error), *others = run(as_rank, ranks, words)
    assert status == 0, error
    rows = json.loads(output)["contenders"]
    assert list(rows) == ["fastdp", "ddp", "zero", "fsdp2"]
    ours, theirs = (torch.tensor(rows[name]["ms"]) for name in ("fastdp", "ddp"))
    assert len(ours) == 30
    assert rows["ddp"]["speed_up"] == pytest.approx(float((theirs / ours).quantile(0.5)), rel=1e-5)
    assert all(other[:2] == (0, "") for other in others)


def test_the_table_for_inference(net):
    words = ["--model", net, "--forward-only", "--against", "ddp", "--steps", "1"]
    status, output, _ = run(as_rank, 2, words)[0]
    assert status == 0 and "230 parameters, float32, inference, batch 6 x 2 ranks" in output
    assert re.search(r"^ddp .* [\d.]+x +0\.0e\+00$", output, re.M)


def test_tuning_races_each_schedule_once_and_sets_the_conditional_ones_apart(net):
    words = ["--model", net, "--tune", "--steps", "2", "--format", "json"]
    (status, output, error), other = run(as_rank, 2, words)
    assert status == 0 and other[:2] == (0, ""), error
    result = json.loads(output)
    rows = result["schedules"]
    assert [row["options"] for row in rows[:3]] == [{}, {"overlap": "reduce"}, {"shard": True}]
    assert {"transport": "gloo", "overlap": "forward"} in [row["options"] for row in rows]
    assert rows[0]["gain"] == 1 and rows[0]["held_bytes"] > 0
    for row in rows:
        is_conditional = row["options"].get("overlap") == "update" or "compress" in row["options"]
        assert bool(row["caveats"]) == is_conditional

    assert [row["options"].get("compress") for row in rows[-3:]] == ["bf16", "int8", "int4"]

    rows[-1]["gain"], rows[1]["gain"], result["best"] = 9, 1.5, 1
    plain, conditional, verdict = tune.table(result).split("\n\n")[1:]
    assert "compress" not in plain and 'compress="bf16"  [changes the numbers' in conditional
    assert "1.50x" in verdict and verdict.endswith(
        '= fastdp.fuse(model, optimizer, overlap="reduce")'
    )


def test_a_training_script_is_not_run_but_sent_to_compare(tmp_path, capsys):
    (script := tmp_path / "my train.py").write_text("net = 1 / 0")
    assert cli.main(["bench", "--model", str(script)]) == 1
    assert f"run: fastdp compare '{script}'" in capsys.readouterr().err


def ddp_that_does_not_average():
    contenders.DistributedDataParallel = lambda model, **_: model


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_peer_with_other_weights_fails_the_run(net, dtype):
    words = ["--model", net, "--dtype", dtype, "--against", "ddp", "--format", "dlbs"]
    for status, output, error in run(as_rank, 2, words, ddp_that_does_not_average):
        assert status == 1 and parse_dlbs(output) == {"results.status": "failure"}
        assert "fastdp and ddp did not reach the same weights" in error


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model resnet81", "resnet18"),
        ("--model missing.py", "missing.py"),
        ("--model mlp --dtype int8", "--dtype takes float32, bfloat16, float16"),
        ("--model mlp --against fsdp", "fsdp2"),
        ("--model mlp --tune", "--tune compares fastdp's own"),
        ("--model mlp --gpus 99", "--gpus"),
    ],
)
def test_bad_options_are_refused_before_any_rank_starts(words, message, capsys, monkeypatch):
    monkeypatch.delattr("fastdp.cli.launch.spawn")
    assert cli.main(["bench", *words.split(), "--format=dlbs"]) == 1
    output = capsys.readouterr()
    assert output.out == '__results.status__="failure"\n' and message in output.err


def test_an_option_that_cannot_be_parsed_is_a_dlbs_failure_too(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", "--model", "mlp", "--batch-size", "0", "--format", "dlbs"])
    assert capsys.readouterr().out == '__results.status__="failure"\n'
