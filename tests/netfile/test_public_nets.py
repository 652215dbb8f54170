"""Public net files, unchanged. They are other people's, so they are not in this repository."""

import math
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import fastdp
import fastdp.caffe as caffe
from fastdp.netfile import layers
from tests.netfile import datasets
from tests.programs import ROOT, python
from tests.ranks import run

NETS = ROOT.parent / "shared" / "caffe" / "nets"
ENET_SOLVER = ROOT / "tests" / "solver" / "data" / "pasted_from_a_web_page.prototxt"
FASHION_MNIST = Path(os.getenv("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
SOLVER = 'base_lr: 0.001 lr_policy: "fixed" momentum: 0.9 test_iter: 1 test_interval: 9'
# The shape of each net's images, and its number of classes.
SMALL = {
    "lenet_train_test": ((1, 28, 28), 10),
    "mnist_autoencoder": ((1, 28, 28), 10),
    "mnist_siamese": ((2, 28, 28), 2),
    "cifar10_full_sigmoid_bn": ((3, 32, 32), 10),
    "hdf5_nonlinear": ((4,), 2),
}
LARGE = {
    "alexnet_train_val": ((3, 256, 256), 1000),
    "googlenet_train_val": ((3, 256, 256), 1000),
    "enet_train_encoder_decoder": ((3, 64, 128), 19),
}

pytestmark = [
    pytest.mark.skipif(not NETS.is_dir(), reason="needs ../shared/caffe/nets"),
    pytest.mark.usefixtures("in_empty_folder"),
]


def generate_data(name):
    """Puts random data at every path that the net file names."""
    (shape, classes), random = (SMALL | LARGE)[name], np.random.default_rng(0)
    images, labels = (
        random.integers(256, size=(9, *shape), dtype=np.uint8),
        random.integers(classes, size=9),
    )
    text = (NETS / f"{name}.prototxt").read_text()
    for path in map(Path, set(re.findall(r'^\s*(?:source|mean_file): "(.*)"', text, re.M))):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".binaryproto":
            datasets.write_blob(path, images.mean(0, keepdims=True))
        elif path.suffix != ".txt":
            datasets.write_lmdb(path, images, labels)
        elif name.startswith("hdf5"):
            datasets.write_hdf5("data.h5", data=images / 256, label=labels)
            path.write_text("data.h5")
        else:
            mask = random.choice([*range(classes), 255], size=(1, *shape[1:])).astype(np.uint8)
            Path("image.png").write_bytes(datasets.png(images[0]))
            Path("label.png").write_bytes(datasets.png(mask))
            path.write_text("image.png label.png")


def take_steps(rank, world_size, folder, names):
    results = {}
    for name in names:
        os.chdir(folder / name)
        solver = fastdp.Solver(fastdp.SolverConfig.from_file("solver.prototxt"))
        model = solver.net.model
        weights = [x for name, x in model.named_parameters() if name.endswith("weight")]
        before = [x.clone() for x in weights]
        solver.step(2)
        solver.close()
        moved = [not old.equal(new) for old, new in zip(before, weights, strict=True)]
        total = sum(parameter.sum().item() for parameter in model.parameters())
        results[name] = math.isfinite(solver.loss), all(moved), total
    return results


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "names",
    [SMALL, *(pytest.param([name], marks=pytest.mark.slow) for name in LARGE)],
    ids=["small", *LARGE],
)
def test_a_training_net_takes_steps_on_two_ranks(names, tmp_path):
    for name in names:
        (tmp_path / name).mkdir()
        os.chdir(tmp_path / name)
        generate_data(name)
        path = NETS / f"{name}.prototxt"
        solver = f'net: "{path}" {SOLVER}'
        if name.startswith("enet"):
            solver = ENET_SOLVER.read_text().replace("enet_train.prototxt", str(path))
        elif name == "mnist_autoencoder":
            solver += ' test_state { stage: "test-on-test" }'
        Path("solver.prototxt").write_text(solver)
    first, second = run(take_steps, 2, tmp_path, list(names), seconds=1700)
    assert first == second
    assert {name: result[:2] for name, result in first.items()} == dict.fromkeys(
        names, (True, True)
    )


def test_the_deploy_file_gives_probabilities():
    net = caffe.Net(NETS / "lenet_deploy.prototxt", caffe.TEST)
    chances = net.forward(data=np.random.rand(64, 1, 28, 28))["prob"]
    assert chances.shape == (64, 10) and chances.sum(1) == pytest.approx(1, abs=1e-5)


class Given(torch.nn.Module):
    """Stands in for a project's own layer, with tops of these shapes."""

    def __init__(self, *shapes):
        super().__init__()
        self.shapes = shapes

    def forward(self, *bottoms):
        return [torch.zeros(shape) for shape in self.shapes]


def anchors(settings, shapes):
    _, channels, *size = shapes[0]
    count = channels // 2
    return Given((1, 1, count * size[0], size[1]), *[(1, 4 * count, *size)] * 3)


def proposal_targets(settings, shapes):
    classes = int(re.search(r"num_classes.: (\d+)", settings["python_param"]["param_str"])[1])
    sizes = {"rois": 5, "labels": 1, "bbox": 4 * classes}
    return Given(
        *((2, next(n for key, n in sizes.items() if key in top)) for top in settings["top"])
    )


PROJECTS_LAYERS = {
    "RoIDataLayer": lambda *_: Given((1, 3, 64, 64), (1, 3), (1, 5)),
    "AnchorTargetLayer": anchors,
    "ProposalLayer": lambda *_: Given((2, 5)),
    "ContextGenerator": lambda *_: Given((2, 5)),
    "ProposalTargetLayer": proposal_targets,
    "VideoData": lambda *_: Given((1, 250, 224, 224), (1,)),
    "TPP": lambda _, shapes: Given((shapes[0][0], 7 * 1024)),
    "MemoryData": lambda *_: Given((1, 3, 65, 65), (1,), (1, 2)),
    "DenseCRF": lambda _, shapes: Given(shapes[0]),
}
# The stages of each, and a late blob with its shape.
OTHERS = {
    "deeplab_deploy": ((), "crf_inf", (1, 21, 65, 65)),
    "digits_job": ((), "loss", ()),
    "dpn68": ((), "prob", (1, 1000)),
    "dtpp": ((), "loss", ()),
    "face_magnet": ((), "loss_bbox", ()),
    "faster_rcnn_zf": ((), "rpn_loss_bbox", ()),
    "lstm_lm": ((), "cross_entropy_loss", ()),
    "nv_resnet18": ((), "loss", ()),
    "pascal_finetune": ((), "fc8_pascal", (128, 21)),
    "places205_v0": ((), "prob", (10, 205)),
    "pspnet50": ((), "conv6_interp", (1, 150, 473, 473)),
    "s2vt": (("factored", "2-layer"), "cross_entropy_loss", ()),
    "se_resnet50": ((), "prob", (1, 1000)),
    "shufflenet": ((), "fc1000", (1, 1000, 1, 1)),
}


def generate_other_data(name):
    text = (NETS / f"{name}.prototxt").read_text()
    image = np.zeros((3, 256, 256) if name != "digits_job" else (1, 4, 4), np.uint8)
    Path("image.png").write_bytes(datasets.png(image))
    rows = {"s2vt": 80}.get(name, 20)
    tops = (
        "cont_sentence",
        "input_sentence",
        "target_sentence",
        "stage_indicator",
        "encoder_to_decoder",
    )
    arrays = dict.fromkeys(tops, np.zeros((rows, 32)))
    datasets.write_hdf5("data.h5", **arrays, frame_fc7=np.zeros((rows, 32, 4)))
    for path in map(Path, set(re.findall(r'^\s*(?:source|mean_file): "(.*)"', text, re.M))):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".binaryproto":
            datasets.write_blob(path, image[None])
        elif path.suffix == ".txt":
            windows = "# 0 image.png 3 256 256 2  1 1 0 0 9 9  1 0 0 0 9 9"
            path.write_text(windows if "window" in path.name else "data.h5")
        else:
            datasets.write_lmdb(path, [image[:, :1, :2] if "labels" in path.name else image], [0])


@pytest.mark.filterwarnings("ignore:.*ignoring strict_dim")
@pytest.mark.parametrize(
    "name",
    [
        x
        if x in ("deeplab_deploy", "face_magnet", "lstm_lm")
        else pytest.param(x, marks=pytest.mark.slow)
        for x in OTHERS
    ],
)
def test_a_net_loads_given_its_projects_own_layers(name, monkeypatch):
    def python_layer(settings, shapes):
        return PROJECTS_LAYERS[settings["python_param"]["layer"]](settings, shapes)

    monkeypatch.setattr(layers, "_registered", PROJECTS_LAYERS | {"Python": python_layer})
    generate_other_data(name)
    stages, output, shape = OTHERS[name]
    net = fastdp.netfile.load(NETS / f"{name}.prototxt", "TRAIN", stages=stages)
    assert net.shapes()[output] == shape


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_caffes_own_lenet_reaches_caffes_accuracy():
    python(ROOT / "examples" / "lenet" / "make_lmdb.py")
    Path("examples/mnist").mkdir(parents=True)
    for split in ("train", "test"):
        os.rename(f"data/fashion_{split}_lmdb", f"examples/mnist/mnist_{split}_lmdb")
    config = fastdp.SolverConfig.from_file(ROOT / "examples" / "lenet" / "lenet_solver.prototxt")
    config.net, config.test_interval = str(NETS / "lenet_train_test.prototxt"), 0
    solver = fastdp.Solver(config)
    solver.step(10_000)
    accuracy = solver.test()[0]["accuracy"]
    solver.close()
    print(f"accuracy {accuracy:.4f}")
    assert 0.892 <= accuracy <= 0.91  # Caffe's last ten tests lie from 0.892 to 0.905
