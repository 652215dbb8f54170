"""What the commands that run a Caffe net file share: options, and the check before ranks start."""

import argparse
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from fastdp import files
from fastdp.errors import InputError
from fastdp.launch import torchrun
from fastdp.netfile.graph import Graph
from fastdp.solver import python_net


def define_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--layers",
        metavar="F",
        dest="layer_files",
        type=Path,
        action="append",
        default=[],
        help="a Python file that registers layers for the net file; may be repeated",
    )


def define_state(parser: argparse.ArgumentParser, default_level: int | None = 0) -> None:
    parser.add_argument(
        "--level", metavar="N", type=int, default=default_level, help="the net's level"
    )
    parser.add_argument(
        "--stage", metavar="A,B", dest="stages", type=_names, default=[], help="the net's stages"
    )


def define_model(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("net", nargs="?", help="the net file")
    which.add_argument("--model", metavar="F", help="the net file, as Caffe's command takes it")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def run_layer_files(paths: Sequence[Path]) -> None:
    for path in paths:
        if path.suffix != ".py" or not path.is_file():
            raise InputError(f"--layers takes a .py file, and {files.shown(path)} is none.")
        python_net.run_file(path)


def check_before_ranks(devices: list[torch.device], build: Callable[[], Sequence[Graph]]) -> bool:
    """Builds the nets and checks their data, if the command is to start ranks; says if it did."""
    if len(devices) == 1 or torchrun.is_launched():
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the ranks will give them
        graphs = build()
    for graph in graphs:
        graph.verify()
    return True
