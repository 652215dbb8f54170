"""A net file as a torch module: its names, its errors, and the layers without a recording."""

import copy
import cProfile
import pickle
import pstats
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastdp import netfile
from fastdp.errors import InputError
from fastdp.formats import net_text
from fastdp.netfile import layers
from tests.netfile.cases import classifier, dense, first_form, inputs, layer, python, shape

pytestmark = pytest.mark.usefixtures("in_empty_folder")
X = inputs(x=(2, 4, 6, 6), label=(2,))


def load(*lines, phase="TRAIN"):
    Path("net.prototxt").write_text("\n".join(lines))
    return netfile.load("net.prototxt", phase)


def test_it_trains_as_any_torch_module():
    net = load(X, dense("x", "fc.1", 3), dense("fc.1", "train", 5), classifier("train"))
    assert list(net.state_dict())[:4] == [
        "fc_1.weight",
        "fc_1.bias",
        "train_.weight",
        "train_.bias",
    ]
    for parameter in net.parameters():
        nn.init.normal_(parameter, std=0.1)
    twin, optimizer = copy.deepcopy(net), torch.optim.SGD(net.parameters(), lr=0.1)
    batch = {"x": torch.randn(7, 4, 6, 6), "label": torch.arange(7) % 4}
    first = net(batch).loss
    first.backward()
    optimizer.step()
    assert net(**batch).loss < first == twin(batch).outputs["train_loss"]
    with pytest.raises(InputError, match="each of its inputs: label"):
        net(x=batch["x"])


def test_a_net_pickled_by_version_0_1_0_runs_and_can_be_saved_again():
    old = torch.load(Path(__file__).parent / "data" / "graph_0.1.0.pt", weights_only=False)
    saved = pickle.dumps(old)
    assert b"netfile.schema" not in saved
    for net in (old, pickle.loads(saved)):
        top = net(x=torch.tensor([[1.0, 2, 3], [0, 0, -1]])).outputs["y"]
        torch.testing.assert_close(top, F.elu(torch.tensor([[6.0, 6], [-1, -1]])))
        assert (net.fc.param.weight_filler.std, net.fc.spec.param[0].decay_mult) == (1, 1)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (dense("y", "z", 2), 'unknown bottom "y": no earlier layer of the TRAIN net'),
        (layer("Convolutoin", "x", "z", "a: 1"), 'type "Convolutoin". Did you mean "Convolution"'),
        (layer("PriorBox", "x", "z", "min_size: 3"), 'type "PriorBox". To supply.*register_layer'),
        # These are near a built-in type, and have other maths.
        *(
            (layer(kind, "x", "z"), f'"{kind}". To supply')
            for kind in ("ReLU6", "CReLU", "SELU", "Pooling3D", "Convolution3D")
        ),
        (layer("LSTM", "x x", "z", "num_output: 3"), r"second \(times, streams\); they are"),
        (layer("RNN", "x x", "z", "num_output: 3 expose_hidden: true"), "takes 3 or 4 bottoms"),
        (layer("Clip", "x", "z", "min: 1"), "needs a min, and a max"),
        (layer("BN", "x", "z", "frozen: true bn_mode: LEARN"), "TSN's BN, and bn_mode of ENet's"),
        (layer("Convolution", "x", "z", "kernel_size: 1 hole: 2 dilation: 2"), "Give it once"),
        (layer("Permute", "x", "z", "order: [1, 1]"), "each axis of .* once"),
        (layer("ShuffleChannel", "x", "z", "group: 3"), "must divide"),
        (layer("Interp", "x", "z"), "needs a height"),
        (layer("ROIPooling", "x label", "z", "pooled_h: 1 pooled_w: 1"), "five values a row"),
        (layer("Eltwise", "x label", "z"), r"one shape.*\[2, 4, 6, 6\] and \[2\]"),
        (layer("Eltwise", "x", "z"), "has 1 bottom, and takes 2 or more"),
        (layer("Concat", "x label", "z"), "may differ along axis 1 only"),
        (layer("ReLU", "x", "label", name="z"), 'top "label" is already the top'),
        (layer("Convolution", "x", "z", "num_output: 2"), "needs kernel_size"),
        (layer("Convolution", "x", "z", "kernel_size: 1"), "needs a num_output"),
        (layer("Convolution", "x", "z", "num_output: 2 kernel_size: 7"), "does not fit"),
        (layer("Convolution", "x", "z", "num_output: 3 kernel_size: 1 group: 2"), "must divide"),
        (layer("Convolution", "x", "z", "num_output: 2 kernel_size: 8 stride: 2"), "does not fit"),
        (layer("Convolution", "x label", "z a", "num_output: 2 kernel_size: 1"), "one shape"),
        (layer("BatchNorm", "x", "z", "eps: -1"), "eps must be 0 or more; got -1"),
        (layer("Reduction", "x", "sum") + layer("ArgMax", "sum", "z"), r"shape \[\], and so no"),
        ('layer { name: "z" bottom: "x" top: "z" }', "it has no type"),
        (layer("Pooling", "x", "z", "kernel_size: 2 stride: 0"), "stride must be 1 or more"),
        (layer("Pooling", "label", "z", "kernel_size: 2"), "must have four axes"),
        (layer("Reshape", "x", "z", shape(5, -1)), r"cannot take the shape \[5, -1\]"),
        (layer("Slice", "x", "z a b"), "no 3 equal parts"),
        (layer("Softmax", "x", "z", "axis: 4"), "no axis 4"),
        (layer("SoftmaxWithLoss", "x label", "z"), "a label for each of 72 predictions"),
        (layer("EuclideanLoss", "x label", "z"), "same batch size and number of values"),
        (layer("Scale", "x label", "z"), r"shape \[2\] does not match"),
        (dense("x", "z", 2, "param {} param {} param {}"), "has 2 blobs, and the file describes 3"),
        (dense("x", "z", 2, 'param { name: "a" } param { name: "a" }'), 'shared param "a"'),
        (dense("x", "z", 2, "loss_weight: [1, 2]"), "one loss_weight for each top"),
        (dense("x", "z", 2, "include {} exclude {}"), "both include and exclude"),
        (dense("x", "z", 2_000_000_000), "over the limit"),
        (
            layer("InnerProduct", "x", "z", 'num_output: 1 bias_filler { type: "Xavier" }'),
            '"xavier"',
        ),
        (layer("Python", "x", "z", 'module: "absent" layer: "A"'), 'import the module "absent"'),
        (python("x", "z", "Absent"), 'no class "Absent"'),
    ],
)
def test_an_error_names_the_file_the_layer_and_the_cause(line, cause):
    with pytest.raises(InputError, match=f'^net.prototxt:2: layer "z": .*{cause}'):
        load(X, line)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "net.prototxt has no layer"),
        ("base_lr: 0.1", "looks like a solver file"),
        (f'input: "x"\n{X}', "give each input one input_shape"),
        (layer("ReLU", "x", "z", "slope: 1"), ':1: unknown field "slope".*in the layer "z"'),
        (layer("Tile", "x", "z", "tiles: -1"), "tiles: .* out of range"),
        (
            layer("Pooling", "x", "z", "kernel_d: 2"),
            '"kernel_d". If it comes from a fork.*register',
        ),
        (layer("Pooling", "x", "z", "kernal_size: 2"), 'Did you mean "kernel_size"'),
        (layer("Mine", "x", "z", more="los_weight: 1"), 'Did you mean "loss_weight"'),
        (first_form("padding", "x", "p") + first_form("relu", "p", "z"), "only a conv or pool"),
        ("layer {" + "a {" * 40, "deeper than the limit of 32"),
    ],
)
def test_a_file_that_is_no_net(text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_the_limits(monkeypatch):
    with pytest.raises(InputError, match="limit of 16 MiB"):
        load("#" * (net_text.MAX_SIZE + 1))
    monkeypatch.setattr(net_text, "MAX_LAYERS", 2)
    with pytest.raises(InputError, match="limit of 2 layers"):
        load(X, dense("x", "a", 1), dense("x", "b", 1))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: re.sub('"(.*?)"', "\u201c\\1\u201d", text).replace(" ", "\u00a0").encode(),
    ],
)
def test_a_file_as_people_save_it(saved):
    clean = load(X, classifier())
    Path("net.prototxt").write_bytes(saved(Path("net.prototxt").read_text()))
    assert repr(netfile.load("net.prototxt")) == repr(clean)


def test_a_label_of_no_class_names_the_layer():
    net = load(X, classifier())
    with pytest.raises(InputError, match='layer "x_loss": Target 4 is out of bounds'):
        net(x=torch.ones(2, 4, 6, 6), label=torch.tensor([0.0, 4.0]))


def test_overwriting_what_a_gradient_needs_gets_a_warning(recwarn):
    start = X, dense("x", "h", 3), layer("ReLU", "h", "h")
    load(*start, layer("Dropout", "h", "h"))
    load(*start, layer("BatchNorm", "h", "h"), phase="TEST")
    assert not recwarn
    with pytest.warns(UserWarning, match='"h/BatchNorm" works in place.*of "h/ReLU" needs'):
        load(*start, layer("BatchNorm", "h", "h"))
    with pytest.warns(UserWarning, match='"a/TanH" works in place, and so also overwrites "b"'):
        load(X, layer("Split", "x", "a b"), layer("TanH", "a", "a"), layer("Eltwise", "a b", "c"))


def test_dropout_acts_in_training_only():
    lines, ones = (
        (inputs(x=(100, 100)), layer("Dropout", "x", "y", "dropout_ratio: 0.2")),
        torch.ones(100, 100),
    )
    top = load(*lines)(x=ones).outputs["y"]
    assert top.unique().tolist() == [0, 1.25] and top.mean().item() == pytest.approx(1, abs=0.03)
    for net in (load(*lines).eval(), load(*lines, phase="TEST")):
        assert net(x=ones).outputs["y"].equal(ones)


def test_stochastic_pooling_draws_in_proportion_and_tests_with_the_expectation():
    lines = inputs(x=(1, 1, 2, 2)), layer("Pooling", "x", "y", "pool: STOCHASTIC kernel_size: 2")
    x = torch.tensor([[0.0, 1], [3, 0]]).repeat(4000, 1, 1, 1).requires_grad_()
    top = load(*lines)(x=x).outputs["y"]
    top.sum().backward()
    assert x.grad.mean(0).flatten().tolist() == pytest.approx([0, 0.25, 0.75, 0], abs=0.035)
    assert top.equal((x * x.grad).sum((2, 3), keepdim=True))
    assert load(*lines, phase="TEST")(x=x).outputs["y"].unique().tolist() == [2.5]


def test_enets_layers_equal_torchs():
    weights = "ignore_label: 255 weight_by_label_freqs: true class_weighting: [1, 2, 3, 4]"
    fill = "scale_filler { value: 2 } shift_filler { value: 0.5 }"
    net = load(
        inputs(x=(2, 4, 5, 6), label=(2, 1, 5, 6)),
        layer("BN", "x", "bn mean variance", fill),
        layer("BN", "x", "folded", f"{fill} bn_mode: INFERENCE"),
        layer("Pooling", "bn", "pool mask", "kernel_size: 2 stride: 2"),
        layer("Upsample", "pool mask", "up", "pad_out_h: true"),
        layer("Upsample", "pool mask", "sized", "upsample_h: 5 upsample_w: 6"),
        layer("SoftmaxWithLoss", "up label", "loss chances", weights),
        layer("Accuracy", "up label", "accuracy"),
    )
    x, label = torch.randn(2, 4, 5, 6), torch.randint(4, (2, 5, 6))
    label[0, :2] = 255
    outputs, loss = net(x=x, label=label.float())
    normed = 2 * F.batch_norm(x, None, None, training=True, eps=1e-9) + 0.5
    up = F.max_unpool2d(
        *F.max_pool2d(normed, 2, ceil_mode=True, return_indices=True), 2, output_size=(5, 6)
    )
    total = F.cross_entropy(up, label, torch.arange(1.0, 5), ignore_index=255, reduction="sum")
    torch.testing.assert_close(loss, total / (label != 255).sum())
    torch.testing.assert_close(outputs["sized"], up)
    torch.testing.assert_close(outputs["chances"], up.softmax(1))
    torch.testing.assert_close(outputs["folded"], 2 * x + 0.5)
    torch.testing.assert_close(outputs["mean"].flatten(), x.mean((0, 2, 3)))
    torch.testing.assert_close(outputs["variance"].flatten(), x.var((0, 2, 3), correction=0))
    torch.testing.assert_close(
        outputs["accuracy"], (3 - up.flip(1).argmax(1) == label).float().mean()
    )


def test_enets_python_2_dropout_is_replaced_with_a_warning():
    Path("spatial_dropout.py").write_text("print 'Python 2'")
    settings = "module: 'spatial_dropout' layer: 'SpatialDropoutLayer' "
    settings += "param_str: \"{'phase': 'TRAIN', 'p': '0.5'}\""
    with pytest.warns(UserWarning, match="Using fastdp's own"):
        net = load(inputs(x=(20, 10, 2, 2)), layer("Python", "x", "y", settings))
    assert net(x=torch.ones(20, 10, 2, 2)).outputs["y"].mean((2, 3)).unique().tolist() == [0, 2]


def test_an_error_in_a_python_layer_keeps_its_traceback():
    with pytest.raises(ValueError, match="invalid literal") as caught:
        load(python("", "x", "Counter", settings='param_str: "four"'))
    assert caught.traceback[-1].name == "setup"


def test_a_registered_torch_module(monkeypatch):
    monkeypatch.setattr(layers, "_registered", {})
    seen = []

    def make(settings, shapes):
        seen.append((settings["mine_param"], shapes))
        return nn.Sequential(nn.BatchNorm2d(shapes[0][1]), nn.Flatten())

    netfile.register_layer("Mine", make)
    settings = 'eps: 1e-3 mode: FAST on: true sizes: [1,2] inner { a: "7" a: "b" }'
    net = load(X, layer("Mine", "x", "y", settings, "param { lr_mult: 0 }"), classifier("y"))
    given = {"eps": 0.001, "mode": "FAST", "on": True, "sizes": [1, 2], "inner": {"a": ["7", "b"]}}
    assert seen == [(given, [(2, 4, 6, 6)])]
    net(x=torch.ones(2, 4, 6, 6), label=torch.zeros(2)).loss.backward()
    scale, bias, mean, *_ = net.y.blobs
    assert scale.grad is None and bias.grad is not None
    assert mean.tolist() == pytest.approx([0.1] * 4)


def test_a_registered_layer_replaces_a_built_in_one_and_may_have_other_fields(monkeypatch):
    monkeypatch.setattr(layers, "_registered", {})
    netfile.register_layer("ReLU", lambda x, _: nn.Hardtanh(0, x["relu_param"]["top"] * x["gain"]))
    netfile.register_layer("MultiBoxLoss", lambda *_: nn.MSELoss())
    net = load(
        inputs(x=(3,)),
        'layers { name: "y" type: RELU bottom: "x" top: "y" gain: 2 relu_param { top: 3 } }',
        layer("MultiBoxLoss", "x y", ""),
    )
    assert net(x=torch.tensor([-3.0, 1, 9])).loss == 6


def test_a_registered_data_layer_loses_no_batch(monkeypatch):
    class Reader(nn.Module):
        def __init__(self, settings, shapes):
            super().__init__()
            self.batches = iter(range({"TRAIN": 0, "TEST": 10}[settings["phase"]], 99))

        def forward(self):
            return np.full((2, 3), next(self.batches)), torch.arange(2)

    monkeypatch.setattr(layers, "_registered", {})
    netfile.register_layer("PairData", Reader)
    line = layer("PairData", "", "x label", more="transform_param { fix_crop: true }")
    net = load(line)
    assert net.shapes() == {"x": (2, 3), "label": (2,)}
    assert [net().outputs["x"][0, 0] for _ in range(3)] == [0, 1, 2]
    outputs = load(line, phase="TEST")().outputs
    assert outputs["x"][0, 0] == 10 and outputs["label"].dtype == torch.float32


def test_the_old_form_may_give_a_type_by_its_number():
    net = load(inputs(x=(2,)), 'layers { name: "y" type: 18 bottom: "x" top: "y" }')
    assert net.y.spec.type == "ReLU"


def test_a_forks_hints_about_speed_get_one_warning():
    hints = "num_output: 1 kernel_size: 1 engine: MKL2017 cudnn_convolution_algo_seeker: FINDEX"
    lines = "default_forward_type: FLOAT16 mem_param { optimize_train: true }", X
    names = "cudnn_convolution_algo_seeker, default_forward_type, engine, mem_param"
    with pytest.warns(UserWarning, match=f"ignoring {names}: these hints") as caught:
        net = load(
            *lines, layer("Convolution", "x", "y", hints), layer("ReLU", "y", "z", "engine: CUDNN")
        )
    assert len(caught) == 1 and net.shapes()["z"] == (2, 1, 6, 6)


def test_a_python_layer_has_the_forks_names_for_its_settings():
    user = load(python("", "x", "Counter", settings='param_str: "4"'), phase="TEST").x.user
    assert (user.param_str_, user.phase, str(user.phase)) == ("4", 1, "TEST")


def test_hdf5_output_adds_each_batch():
    net = load(X, layer("HDF5Output", "x label", "", 'file_name: "out.h5"'))
    Path("out.h5").write_text("from an earlier run")
    x = torch.randn(4, 4, 6, 6)
    for rows in (0, 2):
        net(x=x[rows : rows + 2], label=torch.arange(rows, rows + 2.0))
    with h5py.File("out.h5") as file:
        assert np.array_equal(file["data"], x)
        assert np.array_equal(file["label"], np.arange(4).reshape(4, 1, 1, 1))


@pytest.mark.parametrize(
    "line",
    [
        'layer {{ name: "a" type: "Split" bottom: "b{0}" top: "b{1}" }}',
        'layer {{ name: "a{0}" type: "ReLU" bottom: "b0" top: "b0" }}',
        'layer {{ name: "a{0}" type: "Split" bottom: "b{0}" top: "b{1}" }} '
        'layer {{ name: "b{0}" type: "Split" bottom: "b{1}" top: "b{1}_" }} '
        'layer {{ name: "c{0}" type: "Power" bottom: "b{1}" top: "b{1}" }}',
    ],
    ids=["one name", "in place", "views"],
)
def test_the_work_of_loading_grows_linearly(line):
    def calls(count):
        with cProfile.Profile() as profile:
            load(inputs(b0=(1,)), *(line.format(index, index + 1) for index in range(count)))
        return pstats.Stats(profile).total_calls

    calls(1)
    first, second, third = map(calls, (50, 100, 150))
    assert third - second < 1.01 * (second - first)
