"""Every layer's tops, gradients and training, against numbers recorded from Caffe 1.0."""

import json
import shutil
import warnings

import numpy as np
import pytest
import torch

import fastdp.caffe as caffe
from fastdp import cli
from fastdp.formats import binary
from tests.netfile import cases, trace
from tests.netfile.record import RECORDED, converted, save_snapshots, save_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*works in place")
TOLERANCE = 1e-4
SNAPSHOTS = [("exchange", "", "resumed"), ("hdf5_snapshot", ".h5", "resumed_hdf5")]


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
def test_a_net_gives_caffes_numbers(name, in_data_folder, mode):
    if name == "first_form":
        pytest.importorskip("plyvel")
    ours = trace.trace(caffe, cases.write(in_data_folder, name))
    assert not (found := differences(ours, recorded(name))), "\n".join(found)


def test_the_fillers_draw_from_caffes_distributions(in_data_folder):
    (in_data_folder / "fillers.prototxt").write_text(cases.FILLERS)
    torch.manual_seed(0)
    ours = trace.moments(caffe, "fillers.prototxt")
    for name, (mean, deviation, size, share) in recorded("fillers").items():
        # Each blob has 43,200 values, so these are about five standard errors.
        assert ours[name][0] == pytest.approx(mean, abs=0.035 * deviation), name
        assert ours[name][1:] == pytest.approx([deviation, size, share], rel=0.06), name


@pytest.mark.parametrize(("case", "suffix", "notes"), SNAPSHOTS)
def test_training_goes_on_from_caffes_snapshot(case, suffix, notes, in_data_folder):
    state = RECORDED / f"caffe_iter_3.solverstate{suffix}"
    ours = trace.resumed(caffe, cases.write(in_data_folder, case), state)
    assert not differences(ours, recorded(notes))


def test_snapshots_hold_what_caffes_hold_and_caffe_went_on_from_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_snapshots(tmp_path)
    for _, suffix, notes in SNAPSHOTS:
        assert not differences(recorded(f"{notes}_from_fastdp"), recorded(notes))
        ours, theirs = (
            binary.read_state(folder / f"caffe_iter_3.solverstate{suffix}")
            for folder in (tmp_path / "fastdp", RECORDED)
        )
        assert ours[:2] == theirs[:2] and ours.model_path.name == theirs.model_path.name
        digests = [dict(enumerate(map(trace.digest, x.history))) for x in (ours, theirs)]
        assert not differences(*digests)


def test_the_tools_write_what_caffes_write(data_folder, tmp_path, monkeypatch):
    pytest.importorskip("plyvel")
    monkeypatch.chdir(shutil.copytree(data_folder, tmp_path / "project"))
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    assert converted(lambda *words: cli.main(words)) == recorded("converted")


def test_save_writes_the_file_that_caffe_was_seen_to_read(in_data_folder):
    save_weights(in_data_folder)
    saved = in_data_folder / "fastdp.caffemodel"
    assert saved.read_bytes() == (RECORDED / saved.name).read_bytes()
    assert not differences(trace.outputs_with(caffe, saved), recorded("from_fastdp"))
