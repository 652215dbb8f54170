"""fastdp.caffe, used as pycaffe's scripts use it: forked daemons that meet at a uid."""

import dataclasses
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import fastdp.caffe as caffe
from fastdp import FastdpError
from fastdp.caffe import process
from fastdp.solver.checkpoint import archive
from tests.ranks import run
from tests.solver import nets

CASE = "adam_legacy_big_delta"
CAFFE_FILES = nets.DATA / "caffe_snapshots" / f"{CASE}_iter_13"
GOLDEN_NET = "from tests.solver.nets import golden as net"
NOISY_NET = """
import torch
from tests.solver import nets

def net(rank, world_size):
    net = nets.noisy(rank, torch.bfloat16)
    net.train = torch.utils.data.DataLoader(net.train.dataset, 4, shuffle=True, num_workers=1)
    return net
"""


@pytest.fixture(autouse=True)
def fresh_settings(in_empty_folder, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, value in dataclasses.asdict(process.Settings()).items():
        monkeypatch.setattr(process.settings, name, value)
    write_files(GOLDEN_NET)


def write_files(net):
    Path("pycaffe_net.py").write_text(net)
    Path("s.prototxt").write_text(f'net: "pycaffe_net.py"\n{nets.CASES[CASE]["solver"]}')


def forked_rank(worker, uid, rank):
    caffe.set_mode_cpu()
    caffe.set_device(rank)
    caffe.set_solver_count(2)
    caffe.set_solver_rank(rank)
    caffe.set_multiprocess(True)
    worker(caffe.SGDSolver("s.prototxt"), uid, rank)


def parent(_, __, folder, worker):
    os.chdir(folder)
    dist.destroy_process_group()
    uid, fork = caffe.NCCL.new_uid(), multiprocessing.get_context("fork")
    caffe.init_log()
    ranks = [fork.Process(target=forked_rank, args=(worker, uid, r), daemon=True) for r in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(60)
    return [rank.exitcode for rank in ranks]


def on_two_forks(worker):
    assert run(parent, 1, Path.cwd(), worker) == [[0, 0]]


def meet_as_strangers(rank, _, folder, uid):
    os.chdir(folder)
    dist.destroy_process_group()
    forked_rank(timed_training, uid, rank)


def test_uid_serves_processes_that_are_not_forks_and_is_private():
    uid = caffe.NCCL.new_uid()
    run(meet_as_strangers, 2, Path.cwd(), uid)
    file = os.fstat(descriptor := int(uid.split(":")[-1]))
    assert (file.st_nlink, file.st_mode & 0o777, file.st_uid) == (0, 0o600, os.getuid())

    # Another file that has since taken its number is left alone.
    with open("precious", "wb") as other:
        os.dup2(other.fileno(), descriptor)
    with pytest.raises(FastdpError, match="new_uid"):
        caffe.NCCL(caffe.SGDSolver("s.prototxt"), uid)
    os.close(descriptor)
    assert Path("precious").read_bytes() == b""


def timed_training(solver, uid, rank):
    link = caffe.NCCL(solver, uid)
    link.bcast()
    forward, backward = ([caffe.Timer() for _ in solver.net.layers] for _ in range(2))
    seen = []
    if rank == 0:
        solver.net.before_forward(lambda layer: forward[layer].start())
        solver.net.after_forward(lambda layer: forward[layer].stop())
        solver.net.before_backward(lambda layer: backward[layer].start())
        solver.net.after_backward(lambda layer: backward[layer].stop())
        solver.add_callback(lambda: seen.append(solver.iter), lambda: seen.append("ready"))
    solver.add_callback(link)
    assert solver.param.layer_wise_reduce
    solver.net.after_backward(link)
    solver.step(solver.param.max_iter)
    nets.assert_as_in_caffe(nets.weights(solver), CASE)
    if rank == 0:
        assert seen[-4:] == [18, "ready", 19, "ready"]
        assert solver.net._layer_names == ["ip1", "tanh", "ip2"]
        assert all(timer.ms > 0 for timer in forward + backward)
        assert solver.net.params["ip2"][1].diff.any()


def test_script_with_timers_matches_caffe():
    on_two_forks(timed_training)


def weights_from_rank_0(solver, uid, rank):
    reference = nets.golden()
    reference.copy_from(f"{CAFFE_FILES}.caffemodel")
    if rank == 0:
        solver.net.copy_from(f"{CAFFE_FILES}.caffemodel")
    link = caffe.NCCL(solver, uid)
    if rank == 0:
        solver.net.params["ip2"][1].data[...] = 7
    link.bcast()
    expected = dict(reference.model.state_dict()) | {"ip2.bias": torch.full([3], 7.0)}
    nets.assert_identical(nets.weights(solver), expected)


def test_weights_loaded_on_rank_0_reach_all_at_bcast():
    on_two_forks(weights_from_rank_0)


def first_run(solver, uid, rank):
    caffe.NCCL(solver, uid).bcast()
    for _ in range(2):
        solver.step(6)
        if rank == 0:
            solver.snapshot()
    if rank == 0:
        os.rename("s_iter_12.safetensors", "undisturbed")


def resumed_run(solver, uid, rank):
    solver.restore("s_iter_6.safetensors")
    caffe.NCCL(solver, uid).bcast()
    solver.step(6)
    if rank == 0:
        solver.snapshot()


def test_snapshot_by_rank_0_alone_resumes_bit_identically():
    write_files(NOISY_NET)
    on_two_forks(first_run)
    on_two_forks(resumed_run)
    resumed, undisturbed = (archive.read(Path(p)) for p in ("s_iter_12.safetensors", "undisturbed"))
    for part in ("model", "history"):
        nets.assert_identical(resumed[part], undisturbed[part])
    first, second = (state["random"]["torch"] for state in resumed["ranks"])
    assert not torch.equal(first, second)


def restored_on_rank_0_only(solver, uid, rank):
    if rank == 0:
        solver.restore(f"{CAFFE_FILES}.solverstate")
    with pytest.raises(FastdpError, match="restore the same snapshot"):
        caffe.NCCL(solver, uid)


def test_history_is_not_broadcast_so_every_rank_must_restore():
    on_two_forks(restored_on_rank_0_only)


def example(_, __, folder):
    os.chdir(folder)
    dist.destroy_process_group()
    sys.argv = ["pycaffe_style.py", "s.prototxt", "--snapshot", f"{CAFFE_FILES}.solverstate"]
    with pytest.raises(SystemExit, match="False"):
        runpy.run_path(str(Path(__file__).parents[2] / "examples/lenet/pycaffe_style.py"))["main"]()


def test_a_script_that_asks_may_use_several_devices():
    assert caffe.has_nccl() is True


def test_example_script():
    run(example, 1, Path.cwd())
    nets.assert_as_in_caffe(archive.read(Path("s_iter_20.safetensors"))["model"], CASE)


@pytest.mark.parametrize("kind", ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam", ""])
def test_every_class_follows_the_file(kind, capsys):
    solver = getattr(caffe, f"{kind}Solver", caffe.get_solver)("s.prototxt")
    assert ("follows the file" in capsys.readouterr().err) == (kind not in ("Adam", ""))
    solver.solve(f"{CAFFE_FILES}.solverstate")
    nets.assert_as_in_caffe(nets.weights(solver), CASE)


def test_blobs_that_numpy_cannot_map_are_written_back():
    write_files(NOISY_NET)
    solver = caffe.get_solver("s.prototxt")
    solver.net.params["3"][1].data[...] = 3
    solver.net.save("w.caffemodel")
    other = caffe.get_solver("s.prototxt")
    other.net.copy_from("w.caffemodel")
    assert np.array_equal(other.net.params["3"][1].data, [3] * 4)
    other.step(1)
    assert not np.array_equal(other.net.params["3"][1].data, [3] * 4)


def test_a_net_in_python_takes_writes_to_its_diffs_between_passes():
    Path("s.prototxt").write_text(
        'net: "pycaffe_net.py" base_lr: 0.5 lr_policy: "fixed" iter_size: 2'
    )
    solver = caffe.get_solver("s.prototxt")
    (weight, bias), refusals = solver.net.params["ip2"], []
    kept, before = weight.diff, (weight.data.copy(), bias.data.copy())

    def start():
        kept[0] = 2000

    def ready():
        kept[1:], bias.diff[...] = 0, 1

    solver.add_callback(start, ready)
    solver.net.after_backward(lambda _: refusals.append(not bias.diff.flags.writeable))
    solver.step(1)
    assert before[1] - bias.data == pytest.approx(0.5) and refusals and all(refusals)
    assert before[0][0] - weight.data[0] == pytest.approx(500, abs=2)
    assert np.array_equal(before[0][1:], weight.data[1:])


def test_misuse_names_the_fix(monkeypatch):
    caffe.set_solver_rank(1)
    with pytest.raises(FastdpError, match="Call set_solver_count"):
        caffe.get_solver("s.prototxt")
    caffe.set_solver_count(2)
    solver = caffe.get_solver("s.prototxt")
    with pytest.raises(FastdpError, match=r"Call caffe\.NCCL"):
        solver.step(1)
    with pytest.raises(FastdpError, match="new_uid"):
        caffe.NCCL(solver, "nonsense")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    caffe.set_mode_gpu()
    with pytest.raises(FastdpError, match="set_mode_cpu"):
        caffe.get_solver("s.prototxt")
