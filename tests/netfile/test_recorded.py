"""Every layer's tops, gradients and training, against numbers recorded from Caffe 1.0."""

import json

import numpy as np
import pytest
import torch

import fastdp.caffe as caffe
from fastdp.caffe.process import settings
from tests.netfile import cases, trace
from tests.netfile.record import RECORDED, save_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*works in place")
TOLERANCE = 1e-4


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


def differences(ours, theirs):
    assert ours.keys() == theirs.keys()
    return [
        f"{key}: {ours[key]}, and in Caffe {shape, values}"
        for key, (shape, values) in theirs.items()
        if ours[key][0] != shape
        or not np.abs(np.subtract(ours[key][1], values)).max()
        <= TOLERANCE * np.abs(values).max() + 2e-6
    ]


@pytest.mark.parametrize("name", cases.CASES)
def test_a_net_gives_caffes_numbers(name, in_data_folder):
    ours = trace.trace(caffe, cases.write(in_data_folder, name))
    assert not (found := differences(ours, recorded(name))), "\n".join(found)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", cases.CASES)
def test_a_net_gives_caffes_numbers_on_a_gpu(name, in_data_folder, monkeypatch):
    monkeypatch.setattr(settings, "on_gpu", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    test_a_net_gives_caffes_numbers(name, in_data_folder)


def test_the_fillers_draw_from_caffes_distributions(in_data_folder):
    (in_data_folder / "fillers.prototxt").write_text(cases.FILLERS)
    torch.manual_seed(0)
    ours = trace.moments(caffe, "fillers.prototxt")
    for name, (mean, deviation, size, share) in recorded("fillers").items():
        # Each blob has 43,200 values, so these are about five standard errors.
        assert ours[name][0] == pytest.approx(mean, abs=0.035 * deviation), name
        assert ours[name][1:] == pytest.approx([deviation, size, share], rel=0.06), name


def test_training_goes_on_from_caffes_snapshot(in_data_folder):
    solver = caffe.get_solver(cases.write(in_data_folder, "exchange"))
    solver.restore(RECORDED / "caffe_iter_3.solverstate")
    trace.fill_inputs(solver.net, 0)
    solver.step(4)
    assert not differences(trace.weights_of(solver.net), recorded("resumed"))


def test_save_writes_the_file_that_caffe_was_seen_to_read(in_data_folder):
    save_weights(in_data_folder)
    saved = in_data_folder / "fastdp.caffemodel"
    assert saved.read_bytes() == (RECORDED / saved.name).read_bytes()
    assert not differences(trace.outputs_with(caffe, saved), recorded("from_fastdp"))
