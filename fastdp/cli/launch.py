"""Runs a command's work on every rank: under a launcher, or in processes that it starts."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from fastdp.errors import FastdpError
from fastdp.launch import torchrun
from fastdp.launch.anonymous_file import AnonymousFile
from fastdp.launch.devices import backends_for
from fastdp.launch.functions import spawn
from fastdp.messages import warn_plainly
from fastdp.parallel.options import DEFAULT_TIMEOUT
from fastdp.solver import signals

T = TypeVar("T")
# Called with the rank, the world size and the rank's device. It must be picklable.
Work = Callable[[int, int, torch.device], T]


def run_on_ranks(
    work: Work[T],
    devices: list[torch.device],
    *,
    needs_group: bool = False,
    handles_signals: bool = False,
) -> T | None:
    """Returns rank 0's result, or None on a launcher's other ranks.

    A rank that is alone runs in this process, with no process group, unless it `needs_group`.
    If the work `handles_signals`, those that this process gets are passed on to its ranks.
    """
    if torchrun.is_launched():
        device = devices[torchrun.local_rank() % len(devices)]
        torchrun.start_default_group(backends_for(device), DEFAULT_TIMEOUT)
        rank, world_size = torchrun.rank_and_size()
        result = _run_here(work, rank, world_size, device)
        dist.destroy_process_group()  # not after an error, when it could wait for the others
        return None if rank else result
    if len(devices) == 1 and not needs_group:
        return _run_here(work, 0, 1, devices[0])
    forward = signals.handled_by(_forward_to_ranks) if handles_signals else contextlib.nullcontext()
    with contextlib.closing(AnonymousFile()) as file, forward:
        spawn(_run_spawned, (work, devices, file), devices=devices)
        first: T = pickle.loads(Path(file.path).read_bytes())
    return first


def _run_here(work: Work[T], rank: int, world_size: int, device: torch.device) -> T:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return work(rank, world_size, device)


def _forward_to_ranks(number: int, _: object) -> None:
    children = multiprocessing.active_children()
    if not children and number != signal.SIGHUP:
        raise KeyboardInterrupt
    for child in children:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child.pid or os.getpid(), number)


def _run_spawned(
    rank: int, world_size: int, work: Work[T], devices: list[torch.device], file: AnonymousFile
) -> None:
    warn_plainly(f"rank {rank}: " if rank else "")
    # A loader's workers start as they would in a script, not as this process did.
    multiprocessing.set_start_method(None, force=True)
    try:
        result = work(rank, world_size, devices[rank])
    except KeyboardInterrupt:
        sys.exit("Interrupted before anything could be saved.")
    except FastdpError as error:
        sys.exit(str(error))  # which `spawn` reports with no traceback
    finally:
        # The launcher's copy of a Ctrl-C may still be on its way.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    if rank == 0:
        Path(file.path).write_bytes(pickle.dumps(result))
