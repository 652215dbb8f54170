"""examples/lenet, for the first stretch of its run. docs/solver.md has its end."""

import os
from pathlib import Path

import pytest

import fastdp
from tests.ranks import run

SOLVER = Path(__file__).parents[2] / "examples" / "lenet" / "solver.prototxt"
FOLDER = Path(os.getenv("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def train(rank, world_size, folder):
    os.chdir(folder)
    config = fastdp.SolverConfig.from_file(SOLVER)
    config.test_interval = 0
    solver = fastdp.Solver(config)
    solver.step(1000)
    return solver.test()[0]["accuracy"]


@pytest.mark.slow
@pytest.mark.skipif(not FOLDER.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_accuracy_after_1000_iterations_is_caffes(tmp_path):
    assert run(train, 2, tmp_path) == [pytest.approx(0.861, abs=0.01)] * 2
