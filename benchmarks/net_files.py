"""Times net files beside real Caffe, and beside the same nets written in torch.

    python -m benchmarks.net_files [--caffe DIR/bin/caffe]

All train with one solver file, on the same LMDB of random images, and may use every core. The
torch net has the net file's loader, solver and memory layout, so the ratio to it is the cost of
the net file. On two ranks, each has one thread and half of the batch.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import fastdp
from tests.netfile import datasets

ROUNDS = 5
SOLVER = """
net: "{name}.prototxt" base_lr: 0.001 momentum: 0.9 weight_decay: 0.0005 lr_policy: "fixed"
solver_mode: CPU snapshot_after_train: false
"""


def lenet() -> tuple[str, nn.Module]:
    text = (Path(__file__).parents[1] / "examples/lenet/lenet.prototxt").read_text()
    features = nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2)
    head = nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)
    return text.replace("data/fashion_train_lmdb", "LeNet"), nn.Sequential(*features, *head)


def cifar() -> tuple[str, nn.Module]:
    """The layers of Caffe's CIFAR-10 example with sigmoids and batch norm."""

    def convolution(inputs: int, outputs: int) -> tuple[str, str, nn.Module]:
        settings = f"num_output: {outputs} kernel_size: 5 pad: 2 bias_term: false {filler}"
        module = nn.Conv2d(inputs, outputs, 5, padding=2, bias=False)
        return "Convolution", f"convolution_param {{ {settings} }}", module

    def pooling(method: str) -> tuple[str, str, nn.Module]:
        module = (nn.MaxPool2d if method == "MAX" else nn.AvgPool2d)(3, 2, ceil_mode=True)
        return "Pooling", f"pooling_param {{ pool: {method} kernel_size: 3 stride: 2 }}", module

    def squashed(channels: int) -> list[tuple[str, str, nn.Module]]:
        norm = nn.BatchNorm2d(channels, affine=False)
        return [("BatchNorm", "", norm), ("Sigmoid", "", nn.Sigmoid())]

    filler = 'weight_filler { type: "gaussian" std: 0.01 }'
    head = nn.Sequential(nn.Flatten(), nn.Linear(1024, 10))
    layers = [
        *(convolution(3, 32), pooling("MAX"), *squashed(32)),
        *(convolution(32, 32), *squashed(32), pooling("AVE")),
        *(convolution(32, 64), *squashed(64), pooling("AVE")),
        ("InnerProduct", f"inner_product_param {{ num_output: 10 {filler} }}", head),
    ]
    lines = [
        'name: "data" type: "Data" top: "0" top: "label" transform_param { mean_value: 128 } '
        'data_param { source: "CIFAR-10" backend: LMDB batch_size: 100 }',
        *(
            f'name: "{i}" type: "{kind}" bottom: "{i - 1}" top: "{i}" {settings}'
            for i, (kind, settings, _) in enumerate(layers, 1)
        ),
        f'name: "loss" type: "SoftmaxWithLoss" bottom: "{len(layers)}" bottom: "label" top: "loss"',
    ]
    text = "\n".join(f"layer {{ {line} }}" for line in lines)
    return text, nn.Sequential(*(module for *_, module in layers))


# The net, its images, its batch size, and the steps of a round.
NETS = {"LeNet": (lenet, (1, 28, 28), 64, 100), "CIFAR-10": (cifar, (3, 32, 32), 100, 10)}


def in_torch(model: nn.Module, config: fastdp.SolverConfig) -> fastdp.Solver:
    def loss(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        images, labels = batch.values()
        return F.cross_entropy(model(images), labels.long())

    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    unused = fastdp.Solver(config)
    unused.close()
    return fastdp.Solver(config, fastdp.Net(model, loss, unused.net.train))


def seconds_per_step(solver: fastdp.Solver, steps: int) -> float:
    start = time.perf_counter()
    solver.step(steps)
    return (time.perf_counter() - start) / steps


def time_ranks(rank: int, world_size: int, steps: int) -> None:
    torch.set_num_threads(1)
    solver = fastdp.Solver(fastdp.SolverConfig.from_text(SOLVER.format(name="ranks")))
    seconds = [seconds_per_step(solver, steps) for _ in range(ROUNDS + 1)]
    solver.close()
    if rank == 0:
        Path("ranks.json").write_text(json.dumps(seconds[1:]))


def caffe_seconds_per_step(caffe: str, name: str, steps: int, threads: int) -> list[float]:
    """From its log, which leaves out its start. The first round is the warm-up."""
    more = f"display: {steps} max_iter: {steps * (ROUNDS + 1) + 1}"
    Path("caffe.prototxt").write_text(SOLVER.format(name=name) + more)
    environment = os.environ | {"OPENBLAS_NUM_THREADS": str(threads)}
    command = [caffe, "train", "-solver", "caffe.prototxt"]
    log = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return [float(x) / steps for x in re.findall(r"iter/s, ([\d.]+)s/", log.stderr)[2:]]


def compare(caffe: str | None) -> None:
    cores = len(os.sched_getaffinity(0))
    print(f"Images a second on {cores} cores: median of {ROUNDS} rounds (least to most)")
    for name, (build, shape, batch, steps) in NETS.items():
        text, model = build()
        random = np.random.default_rng(0)
        images = random.integers(256, size=(2000, *shape), dtype=np.uint8)
        datasets.write_lmdb(Path(name), images, random.integers(10, size=len(images)))
        Path(f"{name}.prototxt").write_text(text)
        config = fastdp.SolverConfig.from_text(SOLVER.format(name=name))
        solvers = {"net file": fastdp.Solver(config), "torch": in_torch(model, config)}
        rounds = [[seconds_per_step(s, steps) for s in solvers.values()] for _ in range(ROUNDS + 1)]
        times = dict(zip(solvers, map(list, zip(*rounds[1:], strict=True)), strict=True))
        for solver in solvers.values():
            solver.close()
        Path("ranks.prototxt").write_text(text.replace(f"size: {batch}", f"size: {batch // 2}"))
        fastdp.spawn(time_ranks, (steps,), devices=["cpu", "cpu"])
        times["2 ranks"] = json.loads(Path("ranks.json").read_text())
        # Its BLAS is not always faster on more threads, so Caffe gets the better of the two.
        if caffe:
            tries = (caffe_seconds_per_step(caffe, name, steps // 3, n) for n in {1, cores})
            times["Caffe"] = min(tries, key=statistics.median)
        for contender, seconds in times.items():
            median = statistics.median(seconds)
            print(
                f"{name:9}{contender:9}{batch / median:7.0f} "
                f"({batch / max(seconds):.0f} to {batch / min(seconds):.0f})   "
                f"the net file is {median / statistics.median(times['net file']):.2f}x as fast"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--caffe", type=os.path.abspath, help="Caffe's command")
    caffe = parser.parse_args().caffe
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        compare(caffe)


if __name__ == "__main__":
    main()
