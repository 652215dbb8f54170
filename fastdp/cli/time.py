"""`fastdp time`: how long each layer of a net file takes, forward and backward."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path

import fastdp.caffe as caffe
from fastdp.cli import devices, net_files
from fastdp.cli.arguments import count
from fastdp.messages import printable
from fastdp.solver.checkpoint.weights import paths_in

SUMMARY = "time each layer of a Caffe net file"


def define(parser: argparse.ArgumentParser) -> None:
    net_files.define_model(parser)
    parser.add_argument(
        "--iterations", metavar="N", type=count, default=50, help="timed passes (default: 50)"
    )
    parser.add_argument("--gpus", metavar="0", help="run on this GPU, and not on the CPU")
    parser.add_argument("--phase", choices=("TRAIN", "TEST"), default="TRAIN", help="the net's")
    parser.add_argument(
        "--weights", metavar="F", action="append", default=[], help="a file of weights to load"
    )
    net_files.define_state(parser)
    net_files.define_options(parser)


def run(
    *,
    net: str | None,
    model: str | None,
    iterations: int,
    gpus: str | None,
    phase: str,
    weights: list[str],
    level: int,
    stages: Sequence[str],
    layer_files: Sequence[Path],
) -> None:
    if (device := devices.choose(gpus, None)[0]).type == "cuda":
        caffe.set_mode_gpu()
        caffe.set_device(device.index)
    net_files.run_layer_files(layer_files)
    timed = caffe.Net(net or model or "", getattr(caffe, phase), level, stages)
    for path in paths_in(weights):
        timed.copy_from(path)
    if not timed.model.loss_weights:  # a deploy file
        for name in timed.outputs:
            timed.blobs[name].diff[...] = 1
    timed.forward()
    timed.backward()

    timers = {side: [caffe.Timer() for _ in timed.layers] for side in ("forward", "backward")}
    for side, own in timers.items():
        getattr(timed, f"before_{side}")(functools.partial(lambda own, i: own[i].start(), own))
        getattr(timed, f"after_{side}")(functools.partial(lambda own, i: own[i].stop(), own))
    totals = {side: [0.0] * len(timed.layers) for side in timers}
    passes = {side: caffe.Timer() for side in timers}
    pass_totals = dict.fromkeys(timers, 0.0)
    for _ in range(iterations):
        for side, timer in passes.items():
            timer.start()
            getattr(timed, side)()
            timer.stop()
        for side, own in timers.items():
            pass_totals[side] += passes[side].ms
            totals[side] = [total + x.ms for total, x in zip(totals[side], own, strict=True)]

    # In the words of `caffe time`, which scripts search for.
    print("Average time per layer:")
    for index, name in enumerate(timed._layer_names):
        for side in timers:
            print(f"{printable(name):>10}\t{side}: {totals[side][index] / iterations:g} ms.")
    for side, total in pass_totals.items():
        print(f"Average {side.title()} pass: {total / iterations:g} ms.")
    print(f"Average Forward-Backward: {sum(pass_totals.values()) / iterations:g} ms.")
    print(f"Total Time: {sum(pass_totals.values()):g} ms.")
