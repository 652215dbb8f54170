"""Where a command's ranks run: from --gpus and --ranks, a solver file and the launcher."""

import argparse

import torch

from fastdp.cli.arguments import count
from fastdp.errors import InputError
from fastdp.launch import torchrun
from fastdp.launch.devices import checked_gpus
from fastdp.messages import quoted


def define_options(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--gpus", metavar="0,1", help="run on these GPUs, or on all")
    where.add_argument("--ranks", metavar="N", type=count, help="run on CPUs, in N processes")


def choose(
    gpus: str | None,
    ranks: int | None,
    default_gpus: int | list[int] | None = None,
    cause: str = "solver_mode: GPU",
) -> list[torch.device]:
    """One device for each rank on this machine.

    Args:
        gpus, ranks: The options.
        default_gpus: What to use without either option. A single number is the GPU of a rank that
            is alone, and None means CPUs.
        cause: What errors blame for `default_gpus`.
    """
    launched = torchrun.local_size()
    fix = f"Pass other numbers with --gpus. To use CPUs, pass --ranks {launched or 'N'}."
    if gpus is not None:
        devices = checked_gpus(_numbers_in(gpus), "--gpus", fix)
    elif ranks is not None or default_gpus is None:
        devices = [torch.device("cpu")] * (ranks or launched or 1)
    elif isinstance(default_gpus, list):
        devices = checked_gpus(default_gpus, cause, fix)
    elif torchrun.is_launched() and launched != 1:
        devices = checked_gpus(range(launched or torch.cuda.device_count()), cause, fix)
    else:
        devices = checked_gpus([default_gpus], cause, fix)
    if devices[0].type == "cuda" and len(set(devices)) < len(devices):
        raise InputError(f"{cause if gpus is None else '--gpus'} names a GPU twice. {fix}")
    if launched not in (None, len(devices)):
        raise InputError(
            f"The launcher started {launched} processes on this machine, and the options ask for "
            f"{len(devices)}. Make --gpus or --ranks agree with --nproc-per-node."
        )
    return devices


def _numbers_in(option: str) -> list[int]:
    if option == "all":
        return list(range(torch.cuda.device_count()))
    numbers = [part.strip() for part in option.split(",")]
    if not all(map(str.isdecimal, numbers)):
        raise InputError(f"--gpus takes numbers like 0,1, or all; got {quoted(option)}.")
    return [int(number) for number in numbers]
