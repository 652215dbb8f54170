"""pycaffe's modules under the name `caffe`, and what they say of misuse."""

import pickle

import numpy as np
import pytest
from google.protobuf import text_format

import fastdp.caffe as caffe
from fastdp import aliases
from fastdp.caffe import layers as L
from fastdp.errors import InputError


@pytest.fixture(autouse=True)
def as_caffe():
    aliases.provide()


def test_each_module_is_the_same_under_both_names():
    names = {}
    exec("import caffe.io as io, caffe.proto.caffe_pb2 as pb; from caffe.net_spec import *", names)
    assert names["io"] is caffe.io and names["pb"] is caffe.proto.caffe_pb2
    assert names["NetSpec"] is caffe.NetSpec


@pytest.mark.parametrize(
    "line",
    ["import caffe.draw", "from caffe import draw", "from caffe import Detector", "caffe.Detector"],
)
def test_any_other_name_is_an_error_that_says_so(line):
    with pytest.raises((ImportError, AttributeError), match="fastdp's pycaffe has no caffe"):
        exec(line, {"caffe": caffe})
    assert not hasattr(caffe, "Detector")


def test_caffe_pb2_is_like_a_generated_module():
    pb = caffe.proto.caffe_pb2
    solver = text_format.Merge("base_lr: 0.5 train_state { phase: TEST }", pb.SolverParameter())
    assert (solver.train_state.phase, solver.solver_mode) == (pb.TEST, pb.SolverParameter.GPU)
    assert pb.Phase.Value("TRAIN") == caffe.TRAIN and pickle.loads(pickle.dumps(solver)) == solver


def test_a_net_spec_may_be_deeper_than_pythons_stack():
    top = L.Input(shape={"dim": np.array([1, 2])})
    for _ in range(1500):
        top = L.ReLU(top)
    assert top.to_proto().layer[-1].bottom == ["ReLU1499"]


def transformer():
    return caffe.io.Transformer({"data": (1, 3, 4, 4)})


def test_preprocess_leaves_its_image_and_resizes_a_mean():
    image, own = np.ones((4, 4, 3), np.float32), transformer()
    own.set_transpose("data", (2, 0, 1))
    own.set_mean("data", np.full((3, 9, 9), 0.25))
    assert own.preprocess("data", image) == pytest.approx(0.75) and (image == 1).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: L.ReLU("data"), TypeError, "Bottom 0 of ReLU is a str"),
        (lambda: L.Pooling(kernal_size=2).to_proto(), AttributeError, 'mean "kernel_size"'),
        (lambda: transformer().set_mean("x", np.ones(3)), InputError, "none of the inputs: data"),
        (lambda: transformer().set_mean("data", np.ones(2)), InputError, "each of the 3 channels"),
        (lambda: transformer().set_transpose("data", (1, 0)), InputError, "order of the 3 axes"),
        (lambda: caffe.io.array_to_datum(np.ones(3)), InputError, "channels, height, width"),
        (lambda: caffe.coord_map.crop(L.Input(), L.Input()), InputError, "not made from one blob"),
        (
            lambda: caffe.coord_map.crop(x := L.Input(), L.Pooling(x, kernel_size=2, stride=2)),
            InputError,
            "differ in scale",
        ),
    ],
)
def test_misuse_names_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
