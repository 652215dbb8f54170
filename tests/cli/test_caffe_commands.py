"""Caffe's command lines, with only the program's name changed."""

import os
import re
import shlex
import signal
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import fastdp.caffe as caffe
from fastdp import cli
from fastdp.cli import caffe_flags
from fastdp.formats import binary, databases
from fastdp.solver.optimizer import SolverOptimizer
from fastdp.solver.trainer import Trainer
from tests.netfile import datasets
from tests.netfile.cases import TEST, classifier, data, inputs, layer

BODY = [
    layer(
        "Convolution", "x", "conv", 'num_output: 4 kernel_size: 3 weight_filler { type: "xavier" }'
    ),
    layer("ReLU", "conv", "conv"),
    layer("Dropout", "conv", "conv", more='include { stage: "a" min_level: 2 }', name="staged"),
]
SOLVER = 'net: "net" momentum: 0.9 lr_policy: "fixed" snapshot_prefix: "out/a" random_seed: 1'
CONVERT = "convert_imageset --resize_height=6 --resize_width=6 --shuffle images/ list db"


@pytest.fixture(autouse=True)
def project(in_empty_folder, monkeypatch):
    """Nine images, whose class is the colour that is strongest."""
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    Path("images").mkdir()
    for index, image in enumerate(np.random.RandomState(0).randint(99, size=(9, 3, 6, 6))):
        image[index % 3] += 150
        Path(f"images/{index}.png").write_bytes(datasets.png(image.astype(np.uint8)))
    Path("list").write_text("".join(f"{index}.png {index % 3}\n" for index in range(9)))
    source = data("x label", "db", 'mean_file: "mean" scale: 0.01')
    hits = layer("Accuracy", "conv_scores label", "hits", more=TEST)
    Path("net").write_text("\n".join([source, *BODY, classifier("conv"), hits]))
    Path("solver").write_text(f"{SOLVER} base_lr: 0.01 max_iter: 10")


def fastdp(line):
    return cli.main(shlex.split(line))


@pytest.fixture
def prepared():
    assert not fastdp(CONVERT) and not fastdp("compute_image_mean -backend=lmdb db mean")


def test_a_recipe_from_the_images_to_a_classifier(prepared, capsys):
    Path("lower").write_text(f"{SOLVER} base_lr: 0.001 max_iter: 15 display: 1")
    assert not fastdp("train --solver=solver --ranks 2")
    assert not fastdp("train -solver lower -snapshot=out/a_iter_10.solverstate -gpu= -logtostderr")
    assert "Iteration 10, lr = 0.001" in capsys.readouterr().err
    assert not fastdp("test -model net -weights out/a_iter_15.caffemodel -iterations 3")
    assert "hits = 1\n" in capsys.readouterr().out
    scores = classifier("conv").splitlines()[0]
    Path("deploy").write_text("\n".join([inputs(x=(4, 3, 6, 6)), *BODY, scores]))
    options = {"mean": binary.read_blob(Path("mean"))[0], "channel_swap": (2, 1, 0)}
    net = caffe.Classifier(
        "deploy", "out/a_iter_15.caffemodel", None, raw_scale=255, input_scale=0.01, **options
    )
    images = [caffe.io.load_image(f"images/{index}.png") for index in range(3)]
    assert net.predict(images).argmax(1).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("-solver s -gpu 0,1 -weights=a,b", "--solver s --gpus=0,1 --weights=a,b"),
        ("--gpu=all -snapshot '' -log_dir=logs -level -1", "--gpus=all --run-dir=logs --level -1"),
        ("-alsologtostderr -minloglevel 1 --v=2 s -h", "s -h"),
        ("-gray=1 -noshuffle -encoded=False -check_size '' -- -a", "--gray --check_size '' -- -a"),
        ("s --no-shard --set base_lr=-1", "s --no-shard --set base_lr=-1"),
    ],
)
def test_caffes_spelling_of_options(words, expected):
    assert caffe_flags.respelled(shlex.split(words)) == shlex.split(expected)


def test_train_takes_a_state_and_the_signals_effects(prepared, monkeypatch, capsys):
    def update(trainer, original=Trainer.update):
        if number := {2: signal.SIGINT, 5: signal.SIGHUP}.get(trainer.iteration):
            os.kill(os.getpid(), number)
        original(trainer)

    monkeypatch.setattr(Trainer, "update", update)
    effects = "-sigint_effect snapshot -sighup_effect=stop"
    assert not fastdp(f"train -solver solver -stage a,b -level 2 --timing {effects}")
    assert sorted(path.stem for path in Path("out").glob("*.caffemodel")) == [
        "a_iter_4",
        "a_iter_7",
    ]
    assert " staged " in capsys.readouterr().err


def test_time_gives_each_layer(prepared, capsys):
    gpu = "-gpu 0" * torch.cuda.is_available()
    assert not fastdp(f"time -model net -iterations 2 -phase TEST {gpu}")
    out = capsys.readouterr().out
    rows = re.findall(r"(\S+)\tforward: (\S+) ms", out)
    assert [name for name, _ in rows] == [
        "x",
        "conv",
        "conv/ReLU",
        "conv_scores",
        "conv_loss",
        "hits",
    ]
    whole = float(re.search(r"Average Forward pass: (\S+) ms", out)[1])
    assert 0 < sum(float(ms) for _, ms in rows) <= whole


def test_device_query(capsys):
    assert not fastdp("device_query")
    out = capsys.readouterr().out
    assert out.count("Total global memory:") == torch.cuda.device_count() and out
    assert fastdp("device_query -gpu 99") == 1


def test_running_out_of_memory_is_one_message(prepared, monkeypatch, capsys):
    monkeypatch.setattr(SolverOptimizer, "fill_missing_gradients", lambda _: torch.empty(1 << 58))
    assert fastdp("train solver") == 1
    assert f"error: Out of memory, with {1 << 60} bytes more" in capsys.readouterr().err


def test_an_image_that_cannot_be_read_is_named_and_left_out():
    Path("images/4.png").write_text("<html>")
    with pytest.warns(UserWarning, match="list:5: images/4.png is damaged.*leaves it out"):
        assert not fastdp("convert_imageset images list db")
    assert databases.read(Path("db")).count == 8


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convert_imageset wrong/ list db", "No image could be read.*root folder"),
        ("convert_imageset images/ list images", "images exists already"),
        ("convert_imageset -check_size images/ list db", r'list:9: "8.png" is \[3, 2, 2\]'),
        ("convert_imageset -resize_width 3 images/ list db", "Give both"),
        ("convert_imageset -encode_type=doc images/ list db", "like png or jpg"),
        ("convert_imageset images/ net db", "net:1: expected a line like"),
        ("compute_image_mean db mean", "There is no database db"),
        ("compute_image_mean images mean", "images is no LMDB database"),
        ("compute_image_mean mixed mean", r'"00000008_8.png" of mixed is \[3, 2, 2\]'),
    ],
)
def test_a_tool_names_the_cause_and_leaves_nothing(line, message, capsys):
    Path("images/8.png").write_bytes(datasets.png(np.ones((3, 2, 2), np.uint8)))
    assert not fastdp("convert_imageset images/ list mixed")
    before = sorted(os.listdir())
    assert fastdp(line) == 1
    assert re.search(message, capsys.readouterr().err) and sorted(os.listdir()) == before
