"""caffe.Net and solver.net by hand. tests/netfile/test_recorded.py compares them with Caffe's."""

from pathlib import Path

import numpy as np
import pytest

import fastdp.caffe as caffe
from fastdp.errors import InputError
from tests.netfile import trace
from tests.netfile.cases import classifier, dense, inputs, layer

NET = [
    "force_backward: true",
    inputs(x=(2, 3)),
    dense("x", "h", 4),
    layer("ReLU", "h", "h", name="relu"),
    layer("BatchNorm", "h", "normed", more='include { stage: "norm" min_level: 1 }'),
    dense("h", "y", 2),
]


@pytest.fixture
def net(in_empty_folder):
    Path("net.prototxt").write_text("\n".join(NET))
    net = caffe.Net("net.prototxt", caffe.TEST)
    trace.fill_weights(net)
    return net


def weights(net, name):
    return [blob.data for blob in net.params[name]]


def expected(net, x):
    (w1, b1), (w2, b2) = weights(net, "h"), weights(net, "y")
    return pytest.approx(np.maximum(x @ w1.T + b1, 0) @ w2.T + b2, abs=1e-5)


def test_it_shows_the_files_layers_and_blobs(net):
    assert (net.inputs, net.outputs, list(net.params)) == (["x"], ["y"], ["h", "y"])
    assert {name: blob.shape for name, blob in net.blobs.items()} == {
        "x": (2, 3),
        "h": (2, 4),
        "y": (2, 2),
    }
    assert net._blob_names == ["x", "h", "y"]
    assert [layer.type for layer in net.layers] == ["Input", "InnerProduct", "ReLU", "InnerProduct"]
    assert (net.bottom_names["y"], net.top_names["relu"], net.blobs["h"].channels) == (
        ["h"],
        ["h"],
        4,
    )
    assert "normed" in caffe.Net("net.prototxt", caffe.TEST, 1, ["norm"]).blobs


def test_every_way_to_give_weights(net):
    x = np.random.randn(2, 3)
    for file in ("w.caffemodel", "w.safetensors"):
        net.save(file)
        old, new = (
            caffe.Net("net.prototxt", file, caffe.TEST),
            caffe.Net("net.prototxt", phase=caffe.TEST, weights=file),
        )
        assert old.forward(x=x)["y"] == expected(net, x) and new.forward(x=x)["y"] == expected(
            net, x
        )


def test_arrays_stay_the_blobs_own_until_a_reshape(net):
    given, result = net.blobs["x"].data, net.forward()["y"]
    given[...] = 1
    net.forward()
    assert result == expected(net, given)
    net.blobs["x"].reshape(5, 3)
    net.reshape()
    assert net.blobs["y"].data.shape == (5, 2)
    x = np.random.randn(13, 3)
    assert net.forward_all(x=x)["y"] == expected(net, x)
    net.blobs["x"].reshape(5, 4)
    with pytest.raises(InputError, match='layer "h": its weights are for 3 inputs'):
        net.reshape()


def test_passes_start_and_stop_at_any_layer(net):
    (w1, _), (w2, b2), x = weights(net, "h"), weights(net, "y"), np.random.randn(2, 3)
    assert list(net.forward(end="h", x=x)) == ["h"]
    net.blobs["h"].data[...] = hidden = np.array([[1, -1, 2, 0], [-1, 1, 1, 3]])
    assert net.forward(start="relu")["y"] == pytest.approx(hidden.clip(0) @ w2.T + b2, abs=1e-5)
    diff = np.random.randn(2, 2)
    assert net.backward(end="y", y=diff)["h"] == pytest.approx(diff @ w2, abs=1e-5)
    net.blobs["h"].diff[...] = 1
    assert net.backward(start="relu")["x"] == pytest.approx((hidden > 0) @ w1, abs=1e-5)


def test_the_weights_diffs_add_up_until_they_are_cleared(net):
    net.forward()
    diff = net.params["y"][1].diff
    for _ in range(3):
        net.backward(y=np.ones((2, 2)))
    assert diff.tolist() == [6, 6]
    net.clear_param_diffs()
    assert not diff.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net.forward(y=np.ones((2, 3))), "an array for each of x; got y"),
        (lambda net: net.forward(x=np.ones((1, 3))), r"shape \[1, 3\], and the blob \[2, 3\]"),
        (lambda net: net.forward(end="Relu"), 'Did you mean "relu"'),
        (lambda net: net.backward(), r"Call forward\(\) first"),
        (lambda net: net.set_input_arrays([], []), "needs a net with a MemoryData layer"),
        (lambda net: caffe.Net("net.prototxt", "w.caffemodel"), "needs a phase"),
    ],
)
def test_wrong_calls(net, call, message):
    with pytest.raises(InputError, match=message):
        call(net)


def test_a_solvers_nets_show_its_passes_and_share_its_weights(in_empty_folder):
    Path("net.prototxt").write_text(inputs(x=(2, 3), label=(2,)) + classifier())
    Path("s").write_text('net: "net.prototxt" base_lr: 1 lr_policy: "fixed" test_iter: 1')
    solver, called = caffe.SGDSolver("s"), []
    solver.net.after_forward(lambda index: called.append(solver.net._layer_names[index]))
    solver.net.blobs["label"].data[...] = 1
    solver.step(1)
    assert called == ["x", "x_scores", "x_loss"]
    assert solver.net.blobs["x_loss"].data == pytest.approx(np.log(4))
    assert solver.net.blobs["x_scores"].diff[0].tolist() == [0.125, -0.375, 0.125, 0.125]
    assert solver.net.params["x_scores"][1].diff.tolist() == [0.25, -0.75, 0.25, 0.25]
    (test,) = solver.test_nets
    assert test.forward(["x_scores"])["x_scores"][0].tolist() == [-0.25, 0.75, -0.25, -0.25]
    test.save("w.caffemodel")
    assert (
        caffe.Net("net.prototxt", "w.caffemodel", caffe.TEST).params["x_scores"][1].data[1] == 0.75
    )
