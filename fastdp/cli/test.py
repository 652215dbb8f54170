"""`fastdp test`: the mean of each output of a net file, with given weights."""

import argparse
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from fastdp.cli import devices, memory, net_files
from fastdp.cli.arguments import count
from fastdp.cli.launch import run_on_ranks
from fastdp.messages import printable
from fastdp.netfile.graph import Graph, load
from fastdp.solver import caffe_net, evaluation
from fastdp.solver.checkpoint import weights as weight_files
from fastdp.solver.log import Output

SUMMARY = "score a Caffe net file with given weights"


@dataclass
class Job:
    model: str
    weights: list[Path]
    iterations: int
    level: int
    stages: Sequence[str]
    layer_files: Sequence[Path]

    def graph(self) -> Graph:
        net_files.run_layer_files(self.layer_files)
        graph = load(self.model, "TEST", self.level, self.stages)
        for path in self.weights:
            weight_files.copy_from(graph, path)
        return graph


def define(parser: argparse.ArgumentParser) -> None:
    net_files.define_model(parser)
    parser.add_argument(
        "--weights",
        metavar="F",
        action="append",
        required=True,
        help="a .caffemodel, snapshot or safetensors file; may be repeated",
    )
    parser.add_argument(
        "--iterations",
        metavar="N",
        type=count,
        default=50,
        help="batches of all ranks together (default: 50)",
    )
    devices.define_options(parser)
    net_files.define_state(parser)
    net_files.define_options(parser)


def run(
    *,
    net: str | None,
    model: str | None,
    weights: list[str],
    iterations: int,
    gpus: str | None,
    ranks: int | None,
    level: int,
    stages: Sequence[str],
    layer_files: Sequence[Path],
) -> None:
    job = Job(
        net or model or "", weight_files.paths_in(weights), iterations, level, stages, layer_files
    )
    chosen = devices.choose(gpus, ranks)
    is_checked = net_files.check_before_ranks(chosen, lambda: [job.graph()])
    for output in run_on_ranks(functools.partial(_score, job, is_checked), chosen) or ():
        print(printable(str(output)))


@memory.explained()
def _score(
    job: Job, is_checked: bool, rank: int, world_size: int, device: torch.device
) -> list[Output]:
    graph = job.graph()
    if not is_checked and rank == 0:
        graph.verify()
    test = caffe_net.TestNet(graph, job.iterations, rank, world_size)
    with torch.no_grad():
        sums = [evaluation.summed(test.scores(device), stop=bool)] * world_size
    if world_size > 1:
        dist.all_gather_object(sums, sums[0])
    return caffe_net.as_logged(graph, evaluation.means(sums))
