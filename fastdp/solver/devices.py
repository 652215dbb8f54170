"""Where a command's ranks run: from --gpus and --ranks, the solver file and the launcher."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from fastdp.errors import InputError
from fastdp.messages import quoted
from fastdp.parallel.cluster.launch import backends_for
from fastdp.parallel.cluster.torchrun import start_default_group
from fastdp.parallel.options import DEFAULT_TIMEOUT
from fastdp.solver.config import SolverConfig


def is_launched() -> bool:
    """Whether torchrun, or something that sets the same variables, started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _launched_here() -> int | None:
    """How many ranks a launcher started on this machine. Not every launcher says."""
    if not is_launched():
        return None
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"])
    return 1 if int(os.environ["WORLD_SIZE"]) == 1 else None


def choose(
    config: SolverConfig, gpus: str | None, ranks: int | None, cause: str = "solver_mode: GPU"
) -> list[torch.device]:
    """One for each rank on this machine. Errors blame `cause` for GPUs that no option named."""
    launched = _launched_here()
    if gpus is None and (ranks is not None or config.solver_mode != "GPU"):
        devices = [torch.device("cpu")] * (ranks or launched or 1)
    else:
        numbers = _gpus(config, gpus, launched, cause if gpus is None else "--gpus")
        devices = [torch.device("cuda", gpu) for gpu in numbers]
    if launched not in (None, len(devices)):
        raise InputError(
            f"The launcher started {launched} processes on this machine, and the options ask for "
            f"{len(devices)}. Make --gpus or --ranks agree with --nproc-per-node."
        )
    return devices


def _gpus(config: SolverConfig, option: str | None, launched: int | None, cause: str) -> list[int]:
    available = torch.cuda.device_count()
    if not available:
        raise InputError(
            f"{cause} needs a GPU, and torch finds none. To use CPUs, pass --ranks "
            f"{launched or 'N'}, the number of processes."
        )
    if option is None and isinstance(config.device_id, list):
        chosen = config.device_id
    elif option is None and isinstance(config.device_id, int):
        several = is_launched() and launched != 1
        chosen = list(range(launched or available)) if several else [config.device_id]
    elif option == "all":
        chosen = list(range(available))
    else:
        numbers = [part.strip() for part in str(option).split(",")]
        if not all(map(str.isdecimal, numbers)):
            raise InputError(f"--gpus takes numbers like 0,1, or all; got {quoted(str(option))}.")
        chosen = [int(number) for number in numbers]
    if not chosen or max(chosen) >= available or len(set(chosen)) < len(chosen):
        raise InputError(
            f"{cause} asks for GPUs {chosen}, and this machine has {available}. Pass --gpus with "
            f"different numbers below {available}, or --ranks to use CPUs."
        )
    return chosen


@contextlib.contextmanager
def launched_rank(devices: list[torch.device]) -> Iterator[tuple[int, int, torch.device]]:
    """Joins the launcher's group. Gives the rank, the world size and this rank's device."""
    device = devices[int(os.getenv("LOCAL_RANK", os.environ["RANK"])) % len(devices)]
    start_default_group(backends_for(device), DEFAULT_TIMEOUT)
    yield dist.get_rank(), dist.get_world_size(), device
    dist.destroy_process_group()  # not after an error, when it could wait for the others
