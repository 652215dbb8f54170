"""Net files under the solver and the commands, on one rank and on two."""

import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import fastdp
from fastdp import cli
from fastdp.bench import workload
from fastdp.errors import InputError
from fastdp.netfile import layers
from fastdp.solver.checkpoint import archive
from tests import programs
from tests.netfile.cases import TEST, TRAIN, classifier, data, dense, inputs, layer, python
from tests.programs import ROOT
from tests.ranks import run

SOLVER = """
net: "net.prototxt" base_lr: 0.01 momentum: 0.9 lr_policy: "fixed" random_seed: 1
max_iter: 6 test_iter: 3 test_interval: 3 snapshot_prefix: "out/a" display: 3
"""
FILLED = 'num_output: 4 weight_filler { type: "xavier" }'


def write_net(batch=4, transform="", *more):
    lines = [
        data("x label", "raw", f"scale: 0.01 {transform}", batch, TRAIN),
        data("x label", "encoded", f"scale: 0.01 {transform}", 2, TEST),
        layer("InnerProduct", "x", "scores", FILLED),
        *more,
        layer("SoftmaxWithLoss", "scores label", "loss", more="loss_weight: 0.5"),
        layer("Accuracy", "scores label", "accuracy by_class", more=TEST),
    ]
    Path("net.prototxt").write_text("\n".join(lines))


@pytest.fixture(autouse=True)
def project(data_folder, tmp_path, monkeypatch):
    shutil.copytree(data_folder, tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    Path("solver.prototxt").write_text(SOLVER)
    write_net()


def train(rank, world_size, folder, snapshot=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        solver = fastdp.Solver(fastdp.SolverConfig.from_file("solver.prototxt"))
        first = solver.test()
        if snapshot:
            solver.restore(snapshot)
        else:
            solver.step(2)
            solver.snapshot()
        solver.step(6 - solver.iter)
        results = first, solver.test()
        solver.close()
    return solver.net.model.state_dict(), results


def test_two_ranks_equal_one_with_twice_the_batch_also_from_its_snapshot():
    weights, scores = train(0, 1, ".")
    shutil.copy("out/a_iter_2.safetensors", "alone.safetensors")
    write_net(2)
    for theirs, their_scores in run(train, 2, Path.cwd()):
        torch.testing.assert_close(theirs, weights)
        torch.testing.assert_close(their_scores, scores, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(run(train, 2, Path.cwd(), "alone.safetensors")[1][0], weights)


def test_a_resumed_run_is_bit_identical_with_crops_dropout_and_batch_norm():
    more = (layer(kind, "scores", "scores") for kind in ("BatchNorm", "Scale", "Dropout"))
    write_net(3, "crop_size: 4 mirror: true", *more)
    whole = run(train, 2, Path.cwd())[0][0]
    resumed = run(train, 2, Path.cwd(), "out/a_iter_2.safetensors")[0][0]
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_each_test_goes_on_in_the_data_where_the_last_one_ended():
    write_net(4, "", layer("Reduction", "label", "labels", more=TEST))
    solver = fastdp.Solver(fastdp.SolverConfig.from_file("solver.prototxt"))
    sums = [3 * solver.test()[0]["labels"] for _ in range(3)]
    assert sums == pytest.approx((np.arange(18) % 11 % 4).reshape(3, 6).sum(1))


def test_the_log_has_caffes_lines_and_the_input_time(capsys):
    assert cli.main(["train", "solver.prototxt", "--timing", "--run-dir", "run"]) == 0
    log = capsys.readouterr().err
    total = float(re.search(r"Iteration 0 .*, loss = (\S+)", log)[1])
    value, weighted = re.search(
        r"Train net output #0: loss = (\S+) \(\* 0.5 = (\S+) loss", log
    ).groups()
    assert [float(value) / 2, float(weighted)] == pytest.approx([total] * 2, rel=1e-4)
    names = re.findall(r"Test net output #\d: (\S+)", log)[:7]
    assert names == ["accuracy", *(f"by_class[{i}]" for i in range(4)), "loss", "accuracy"]
    assert re.search(r"scores +[\d.]+ +[\d.]+\n", log)
    assert '"prefetched": true' in Path("run/stats.jsonl").read_text().replace('":t', '": t')


def test_fastdp_test_gives_the_means_of_the_outputs(capsys):
    assert cli.main(["train", "solver.prototxt"]) == 0
    weights = archive.read(Path("out/a_iter_6.safetensors"))["model"]
    images = np.random.RandomState(0).randint(256, size=(11, 3, 6, 7), dtype=np.uint8)
    scores = torch.tensor(images[:10] * np.float32(0.01)).flatten(1) @ weights["scores.weight"].T
    scores, labels = scores + weights["scores.bias"], torch.arange(10) % 4
    expected = (
        (scores.argmax(1) == labels).float().mean(),
        torch.nn.functional.cross_entropy(scores, labels),
    )
    for options in (["net.prototxt"], ["--model", "net.prototxt", "--ranks", "2"]):
        capsys.readouterr()
        assert (
            cli.main(
                ["test", *options, "--weights", "out/a_iter_6.safetensors", "--iterations", "5"]
            )
            == 0
        )
        printed = dict(re.findall(r"^(\S+) = (\S+)", capsys.readouterr().out, re.M))
        assert [float(printed[x]) for x in ("accuracy", "loss")] == pytest.approx(
            [x.item() for x in expected], rel=1e-4
        )


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        ([inputs(x=(2, 3)), dense("y", "z", 1)], [], 'net.prototxt:2: layer "z": unknown bottom'),
        ([inputs(x=(2, 3)), dense("x", "z", 1)], [], "has no loss to train on"),
        (
            [layer("ImageData", "", "x label", 'source: "list"'), classifier()],
            [],
            'list:2: "gone.png" does not',
        ),
        (
            [
                layer("MemoryData", "", "x label", "batch_size: 1 channels: 1 height: 1 width: 1"),
                classifier(),
            ],
            [],
            "set_input_arrays",
        ),
        (
            [],
            ["--set", "test_net=net.prototxt", "--set", "test_iter=[]"],
            "0 test_iter for 1 test nets",
        ),
        ([], ["--set", "test_state=[{}, {}]"], "one test_state for each of the 1 test nets"),
        ([], ["--weights", "images.txt"], "images.txt is damaged"),
        ([], ["--layers", "absent.py"], "absent.py is none"),
    ],
)
def test_bad_input_is_one_message_before_any_rank_starts(
    lines, options, message, capsys, monkeypatch
):
    monkeypatch.setattr(cli.train, "run_on_ranks", None)
    Path("list").write_text("images/image 0.png 1\ngone.png 2")
    if lines:
        Path("net.prototxt").write_text("\n".join(lines))
    assert cli.main(["train", "solver.prototxt", "--ranks", "2", *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_test_net_whose_layer_has_other_shapes_is_refused():
    Path("net.prototxt").write_text(Path("net.prototxt").read_text().replace("encoded", "gray"))
    with pytest.raises(InputError, match=r'layer "scores": .*\[4, 42\].*\[4, 126\]'):
        fastdp.Solver(fastdp.SolverConfig.from_file("solver.prototxt"))


def test_the_command_runs_registered_and_python_layers_on_two_ranks(monkeypatch):
    monkeypatch.setattr(layers, "_registered", {})
    shutil.copy(Path(__file__).with_name("python_layers.py"), ".")
    Path("mine.py").write_text(
        "import fastdp, torch\n"
        "fastdp.netfile.register_layer('Norm', lambda _, shapes: torch.nn.LayerNorm(shapes[0][1]))"
    )
    write_net(2, "", layer("Norm", "scores", "scores"), python("scores", "scores", "Halve"))
    assert cli.main(["train", "solver.prototxt", "--ranks", "2", "--layers", "mine.py"]) == 0
    assert archive.read(Path("out/a_iter_6.safetensors"))["model"]["scores/Norm.bias"].all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bench_times_a_net_file(dtype):
    write_net(4, "", layer("BatchNorm", "scores", "scores"))
    (result,) = run(bench, 1, str(Path("net.prototxt").absolute()), dtype)
    assert result == ("Net", 6, 4 * 126 + 4)


def bench(rank, world_size, path, dtype):
    workload.check(path)
    load = workload.build(path, 6, getattr(torch, dtype), torch.device("cpu"))
    load.model(load.batch).backward()
    return load.title, load.batch_size, sum(p.grad.numel() for p in load.model.parameters())


def test_an_unchanged_pycaffe_script_trains_on_two_processes_under_fastdp_run():
    expected = train(0, 1, ".")[0]
    write_net(2)
    script = (ROOT / "examples" / "lenet" / "pycaffe_style.py").read_text()
    Path("script.py").write_text(script.replace("import fastdp.caffe as caffe", "import caffe"))
    programs.python("-m", "fastdp", "run", "script.py", "solver.prototxt", OMP_NUM_THREADS="1")
    torch.testing.assert_close(archive.read(Path("out/a_iter_6.safetensors"))["model"], expected)


@pytest.mark.cuda_core
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_give_the_weights_and_scores_of_two_cpus(capsys):
    shutil.copy(Path(__file__).with_name("python_layers.py"), ".")
    more = [layer(kind, "scores", "scores") for kind in ("BatchNorm", "Scale")]
    write_net(3, "mirror: true", *more, python("scores", "scores", "Halve"))
    weights = run(train, 2, Path.cwd())[0][0]
    assert cli.main(["train", "solver.prototxt", "--gpus", "0,1"]) == 0
    saved = archive.read(Path("out/a_iter_6.safetensors"))["model"]
    torch.testing.assert_close(saved, weights, rtol=1e-4, atol=1e-5)
    scores = []
    for options in ([], ["--gpus", "0"]):
        assert (
            cli.main(["test", "net.prototxt", "--weights", "out/a_iter_6.safetensors", *options])
            == 0
        )
        scores.append([float(x) for x in re.findall(r"= (\S+)", capsys.readouterr().out)])
    assert scores[1] == pytest.approx(scores[0], rel=1e-4)
