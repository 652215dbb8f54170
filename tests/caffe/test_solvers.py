"""pycaffe's solvers, beyond Caffe 1.0's recordings: master's calls, clocks, and two ranks."""

import json
import re
import time
from pathlib import Path

import numpy as np
import pytest

import fastdp.caffe as caffe
from fastdp.errors import InputError
from tests.caffe import scripts
from tests.caffe.test_pycaffe import on_two_forks
from tests.netfile import trace
from tests.netfile.cases import data, dense, inputs, layer, scored
from tests.netfile.test_recorded import differences

pytestmark = pytest.mark.usefixtures("in_empty_folder")


@pytest.mark.cuda_core
def test_apply_update_after_passes_by_hand_equals_step(mode):
    more = "iter_size: 2 clip_gradients: 0.5"
    expected = scripts.trained(scripts.solver_of(caffe.get_solver, more=more), 4)
    solver = scripts.solver_of(caffe.get_solver, more=more)
    solver.step(1)
    for index in range(3):
        if index == 1:
            solver.net.clear_param_diffs()
        for _ in range(2):
            solver.net.forward()
            solver.net.backward()
        solver.apply_update()
    assert solver.iter == 4 and not differences(trace.weights_of(solver.net), expected)


def test_a_net_without_a_loss_is_trained_through_its_diffs(mode):
    solver = scripts.solver_of(caffe.get_solver, [inputs(x=(4, 3)), scripts.NET[1]])
    with pytest.raises(InputError, match="has no loss"):
        solver.step(1)
    bias = solver.net.params["h"][1]
    before = bias.data.copy()
    solver.net.forward()
    bias.diff[...] = 1
    solver.apply_update()
    assert bias.data == pytest.approx(before - 0.1 * (1 + 0.01 * before))
    solver.net.backward(h=np.ones((4, 6)))  # after the weights have changed, as in a GAN
    assert bias.diff.tolist() == [4] * 6


def test_solve_with_the_diffs_of_a_script_in_place_of_a_loss(capsys):
    net = ["force_backward: true", *scripts.NET[:2]]
    solver = scripts.solver_of(caffe.get_solver, net, "max_iter: 1 display: 1")
    before = solver.net.params["h"][1].data.copy()
    solver.net.blobs["h"].diff[...] = 1
    solver.solve()
    assert solver.net.params["h"][1].data == pytest.approx(before - 0.1 * (4 + 0.01 * before))
    assert "Iteration 1, loss = 0" in capsys.readouterr().err


def test_a_solver_starts_from_its_files_weights_and_lends_them():
    scripts.solver_of(caffe.get_solver).net.save_hdf5("w")
    Path("s").write_text(f'net: "script.prototxt" weights: "w" {scripts.RULE}')
    solver, net = caffe.get_solver("s"), caffe.Net("script.prototxt", caffe.TEST)
    assert solver.net.params["h"][0].data.all()
    solver.share_weights(net)
    solver.step(1)
    assert trace.weights_of(net) == trace.weights_of(solver.net)


@pytest.mark.cuda_core
def test_an_array_follows_its_net_to_the_modes_device(mode, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(caffe.process.settings, "on_gpu", False)
        net = caffe.Net(scripts.write("net", "\n".join(scripts.NET[:2])), caffe.TEST)
    bias = net.params["h"][1].data
    for value in (1, 2):
        bias[...] = value
        assert (net.forward()["h"] == value).all() and net.model.device.type == mode.type


def test_a_loop_of_single_steps_logs_its_true_rate(capsys):
    solver = scripts.solver_of(caffe.get_solver, more="display: 2")
    solver.step(1)
    start = time.perf_counter()
    for _ in range(2):
        time.sleep(0.05)
        solver.step(1)
    rate = float(re.search(r"Iteration 2 \((\S+) iter/s", capsys.readouterr().err)[1])
    assert 0.2 / (time.perf_counter() - start) < rate < 20


def timed_as_in_train_py(solver, uid, rank):
    """Rank 0 goes layer by layer and rank 1 does not, and rank 1 is late with its gradient."""
    link = caffe.NCCL(solver, uid)
    trace.fill_weights(solver.net)
    total, allreduce, own, times = caffe.Timer(), caffe.Timer(), caffe.Timer(), []

    def ready():
        total.stop(), allreduce.start(), own.start()
        time.sleep(0.01)
        own.stop()

    if rank == 0:
        solver.net.after_backward(lambda _: None)
        solver.add_callback(total.start, ready)
        solver.add_callback(link)
        solver.add_callback(list, lambda: times.append((allreduce.ms, total.ms, own.ms)))
    else:
        solver.net.model.h.weight.register_hook(lambda _: time.sleep(0.5 * (solver.iter == 4)))
    solver.add_callback(list, scripts.scaling(solver.net.params["h"][1], "diff", 3))
    solver.step(5)
    solver.net.forward()
    solver.net.backward()
    solver.apply_update()
    assert not differences(trace.weights_of(solver.net), json.loads(Path("alone.json").read_text()))
    if rank == 0:
        assert times[-1][0] > 300 > times[-1][1] and times[-1][2] >= 10, times


def test_two_ranks_time_the_allreduce_and_take_writes_to_diffs(data_folder):
    def write_net(batch):
        source = data("x label", data_folder / "raw", "scale: 0.01", batch)
        lines = source, dense("x", "h", 3), layer("TanH", "h", "h"), dense("h", "y", 4)
        Path("net").write_text("\n".join([*lines, layer("SoftmaxWithLoss", "y label", "loss")]))

    Path("s.prototxt").write_text(f'net: "net" {scripts.RULE}')
    write_net(4)
    solver = caffe.get_solver("s.prototxt")
    trace.fill_weights(solver.net)
    solver.add_callback(list, scripts.scaling(solver.net.params["h"][1], "diff", 3))
    solver.step(5)
    solver.net.forward()
    solver.net.backward()
    solver.apply_update()
    solver.close()
    Path("alone.json").write_text(json.dumps(trace.weights_of(solver.net)))
    write_net(2)
    on_two_forks(timed_as_in_train_py)


@pytest.mark.parametrize("suffix", ["", ".h5"])
def test_resuming_from_a_solverstate_is_exact(suffix, data_folder, mode):
    lines = [
        data("x", data_folder / "raw", "scale: 0.01 mirror: true", 2),
        layer("DummyData", "", "go", "shape { dim: 2 dim: 3 } data_filler { value: 1 }"),
        layer("LSTM", "x go", "a/h", 'num_output: 2 weight_filler { type: "xavier" }'),
        layer("BatchNorm", "a/h", "normed"),
        layer("Dropout", "normed", "y"),
        scored("y"),
    ]
    more = 'type: "Adam" snapshot: 3 display: 1 snapshot_prefix: "a" '
    more += "snapshot_format: HDF5" if suffix else ""
    whole = scripts.solver_of(caffe.get_solver, lines, more)
    whole.step(5)
    Path("a_iter_3.safetensors").unlink()
    resumed = caffe.get_solver("script_solver.txt")
    resumed.restore(f"a_iter_3.solverstate{suffix}")
    resumed.step(2)
    ours, theirs = (solver.net.model.state_dict() for solver in (resumed, whole))
    assert all(ours[key].equal(theirs[key]) for key in theirs)
