"""The Solver's use of the Prefetcher and the Monitor."""

import json
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fastdp
from fastdp.cli import main
from fastdp.monitor import records
from fastdp.solver.feed import Feed
from tests.ranks import run
from tests.solver import nets

SOLVER = 'base_lr: 0.05 lr_policy: "step" stepsize: 4 gamma: 0.5 random_seed: 1 max_iter: 8 '


class Rows:
    def __init__(self):
        self.threads = set()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.threads.add(threading.current_thread().name)
        return torch.full((4,), index / 24)


def solver_on(dataset, folder=None, extra="", prefetch=4, **options):
    torch.manual_seed(0)
    net = fastdp.Net(
        nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3)),
        lambda model, x: {"loss": (model(x) - x).square().mean(), "size": len(x)},
        DataLoader(dataset, 4, shuffle=True),
        tests=[[torch.ones(2, 4)], [torch.ones(3, 4)]],
        prefetch=prefetch,
    )
    return fastdp.Solver(fastdp.SolverConfig.from_text(SOLVER + extra), net, folder, **options)


def own_threads():
    return {thread.name for thread in threading.enumerate()} & {"fastdp-prefetch", "fastdp-monitor"}


@pytest.mark.parametrize("before", [1, 2, 3, 6, 9])
def test_prefetching_changes_no_bit_and_resume_stays_exact(tmp_path, before):
    plain = solver_on(in_turn := Rows(), prefetch=0)
    plain.step(15)
    first = solver_on(ahead := Rows(), tmp_path)
    first.step(before)
    time.sleep(0.02)  # for the thread to run ahead
    path = first.snapshot()
    first.step(15 - before)
    resumed = solver_on(Rows())
    resumed.restore(path)
    resumed.step(15 - before)
    for solver in (first, resumed):
        nets.assert_identical(nets.weights(solver), nets.weights(plain))
        solver.close()
    assert in_turn.threads == {"MainThread"} and "fastdp-prefetch" in ahead.threads
    assert not own_threads()


def test_a_loader_that_draws_is_not_prefetched():
    feed = Feed(DataLoader(nets.Jittered(0), 2), torch.device("cpu"))
    for _ in range(10):
        feed.next()
    assert feed.draws and feed.depth is None


def test_resuming_warns_of_a_loader_that_draws_now_and_then():
    class Sly:
        def __iter__(self):
            return (torch.rand(1) if index == 3 else index for index in range(9))

    feed = Feed(Sly(), torch.device("cpu"))
    for _ in range(5):
        feed.next()
    feed.rest()
    with pytest.warns(UserWarning, match="prefetch=0"):
        assert feed.next() == 5


def _solve(rank, world_size, folder):
    extra = "test_interval: 4 snapshot: 4 debug_info: true"
    solver = solver_on(Rows(), folder if rank == 0 else None, extra)
    solver.solve()
    assert not own_threads()
    return solver.loss


def test_what_a_solver_records(tmp_path):
    loss, _ = run(_solve, 2, tmp_path)
    found = records.read(tmp_path)
    start, *rest = (record for record in found if record["rank"] == 0)
    assert (start["config"]["stepsize"], start["model"]["class"]) == (4, "Sequential")
    intervals = [record for record in rest if record["kind"] == "interval"]
    assert intervals[-1]["scalars"] == {"loss": loss, "lr": pytest.approx(0.025), "size": 4}
    assert set(intervals[-1]["norms"]["gradient"]) == {"0.weight", "0.bias"}
    assert intervals[3]["queue_depth"] is not None
    assert [r["step"] for r in intervals if r["split"]["snapshot"]] == [4, 8]
    assert [r["step"] for r in intervals if r["split"]["test"]] == [1, 4, 8]
    tests = [(r["step"], r["scalars"]["size (#1)"]) for r in rest if r["kind"] == "test"]
    assert tests == [(0, 3), (4, 3), (8, 3)]
    assert [record["status"] for record in found if record["kind"] == "end"] == ["finished"] * 2


def test_a_loaders_error_marks_the_run_and_leaves_no_thread(tmp_path):
    class Breaks(Rows):
        def __getitem__(self, index):
            assert threading.current_thread().name == "MainThread", "unreadable"
            return super().__getitem__(index)

    with pytest.raises(AssertionError, match="unreadable"):
        solver_on(Breaks(), tmp_path).solve()
    assert records.read(tmp_path)[-1]["status"] == "failed" and not own_threads()


def test_bad_options():
    with pytest.raises(fastdp.FastdpError, match="any of: interval"):
        solver_on(Rows(), monitor={"norm": True})
    with pytest.raises(fastdp.FastdpError, match="prefetch is a number"):
        solver_on(Rows(), prefetch=-1)


SLOW_NET = """
import time, torch, fastdp

class Slow:
    def __iter__(self):
        while True:
            time.sleep(0.08)
            yield torch.ones(2, 4)

def net(rank, world_size):
    return fastdp.Net(torch.nn.Linear(4, 1), lambda model, x: model(x).square().mean(), Slow())
"""


@pytest.mark.alone
def test_train_ends_with_the_diagnosis(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(SLOW_NET)
    (tmp_path / "solver.prototxt").write_text(SOLVER + 'net: "net.py" snapshot_after_train: false')
    for options in ([], ["--run-dir", "run", "--tensorboard"]):
        assert main(["train", "solver.prototxt", *options]) == 0
        said = capsys.readouterr().err
        assert "Bottleneck: input." in said.splitlines()[-4]
    assert main(["diagnose", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["summary"] in said
    assert list((tmp_path / "run" / "tensorboard").iterdir())
