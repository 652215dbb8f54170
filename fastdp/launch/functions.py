"""Calls a function in one new process for each rank on this machine.

torch.multiprocessing starts them, but its `spawn` does not supervise as we promise. It reports the
first rank to exit, which is often not the first to fail. It misses a killed rank for as long as
that rank's loader workers live, and it leaves tracebacks behind in temporary files.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from fastdp.errors import TrainingError
from fastdp.launch.anonymous_file import AnonymousFile
from fastdp.launch.devices import backends_for, choose_devices
from fastdp.launch.supervisor import Supervisor
from fastdp.launch.torchrun import LOOPBACK, rank_variables

_ORPHAN_SECONDS = 5


def join_local_group(store: dist.Store, rank: int, size: int, device: torch.device) -> None:
    """Takes this rank's share of the machine, and starts the default group on loopback."""
    for name, value in LOOPBACK.items():
        os.environ.setdefault(name, value)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // size))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(backends_for(device), store=store, rank=rank, world_size=size)
    # A rank with little to do could otherwise exit, and fail one that is still connecting to it.
    dist.all_reduce(torch.zeros(1, device="cpu"))


def _end_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os.kill(os.getpid(), signal.SIGTERM)  # which a solver answers with a snapshot
    time.sleep(_ORPHAN_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


def _run_rank(
    rank: int,
    fn: Callable[..., object],
    args: Sequence[Any],
    devices: list[torch.device],
    file: AnonymousFile,
    reports: Connection,
) -> None:
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    size, device = len(devices), devices[rank]
    os.environ.update(rank_variables(rank, size))
    try:
        store = dist.FileStore(file.path, size)
        join_local_group(store, rank, size, device)
        fn(rank, size, *args)
    except BaseException as error:
        report = f"rank {rank} failed:\n{traceback.format_exc().rstrip()}"
        if isinstance(error, SystemExit):
            if not isinstance(error.code, str):
                raise
            report = error.code
        with contextlib.suppress(OSError):  # the launcher may be gone
            reports.send((time.monotonic(), report))
        sys.exit(1)
    if dist.is_initialized():
        dist.destroy_process_group()


def _first_failure(supervisor: Supervisor, pipes: Sequence[Connection]) -> str | None:
    """Waits until all have succeeded or one has failed. Later failures only follow from it."""
    reports: dict[int, tuple[float, str]] = {}

    def read_reports() -> bool:
        for rank, pipe in enumerate(pipes):
            with contextlib.suppress(EOFError):
                if pipe.poll():
                    reports[rank] = pipe.recv()
        return bool(reports)

    for rank, code in enumerate(supervisor.wait(read_reports)):
        if code and rank not in reports:  # a rank that fails because of another has time to report
            if code < 0:
                return f"rank {rank} was killed by {signal.Signals(-code).name}"
            return f"rank {rank} exited with code {code}"
    return min(reports.values())[1] if reports else None


def spawn(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    *,
    world_size: int | None = None,
    devices: Sequence[int | str | torch.device] | None = None,
) -> None:
    """Calls `fn(rank, world_size, *args)` in one new process per rank, and waits for all of them.

    Each starts with the default process group ready, its share of the cores, and its GPU current.
    If one fails, the others are ended and its traceback is raised here. As with any use of
    multiprocessing, `fn` must be importable and the call guarded by `if __name__ == "__main__"`.

    Args:
        world_size: By default one rank per device, or per GPU, or else one.
        devices: A GPU number for each rank, or "cpu" for each. By default the first GPUs, if there
            are enough.
    """
    chosen = choose_devices(world_size, devices)
    context = torch.multiprocessing.get_context("spawn")
    pipes = []
    with contextlib.closing(AnonymousFile()) as file, Supervisor() as supervisor:
        for rank in range(len(chosen)):
            reports, theirs = context.Pipe(duplex=False)
            process = context.Process(
                target=_run_rank, args=(rank, fn, tuple(args), chosen, file, theirs)
            )
            process.start()
            theirs.close()
            assert process.pid is not None
            supervisor.add(process.pid, functools.partial(getattr, process, "exitcode"))
            pipes.append(reports)
        failure = _first_failure(supervisor, pipes)
    if failure:
        raise TrainingError(failure)
