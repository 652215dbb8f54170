"""Starts one process per rank on this machine, and ends them all when one fails.

torch.multiprocessing starts them, but its `spawn` does not supervise as we promise. It reports the
first rank to exit, which is often not the first to fail. It misses a killed rank for as long as
that rank's loader workers live, and it leaves tracebacks behind in temporary files.
"""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from fastdp.errors import TrainingError
from fastdp.parallel.cluster.anonymous_file import AnonymousFile
from fastdp.parallel.cluster.devices import backends_for, choose_devices

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
GRACE_SECONDS = 2

_POLL_SECONDS = 0.05
_ORPHAN_SECONDS = 5


def rank_variables(rank: int, size: int) -> dict[str, str]:
    """The environment variables in which torchrun tells a process its place on one machine."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return {name: str(value) for name, value in place.items()}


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


def _first_failure(ranks: Sequence[tuple[BaseProcess, Connection]]) -> str | None:
    """Waits until all have succeeded or one has failed. Later failures only follow from it."""
    while True:
        # Exit codes first: a rank reports before it exits. They are polled, because a killed rank's
        # workers keep its pipes open.
        codes = [process.exitcode for process, _ in ranks]
        failures = []
        for rank, (code, (_, reports)) in enumerate(zip(codes, ranks, strict=True)):
            try:
                if reports.poll():
                    failures.append(reports.recv())
                    continue
            except EOFError:
                ranks[rank][0].join(_POLL_SECONDS)
                code = ranks[rank][0].exitcode
            if code:
                how = (
                    f"was killed by {signal.Signals(-code).name}"
                    if code < 0
                    else f"exited with code {code}"
                )
                failures.append((0.0, f"rank {rank} {how}"))
        if failures:
            return str(min(failures)[1])
        if all(code == 0 for code in codes):
            return None
        time.sleep(_POLL_SECONDS)


def end(
    processes: "Sequence[BaseProcess | subprocess.Popen[bytes]]", grace: float = GRACE_SECONDS
) -> None:
    """They get `grace` seconds to end by themselves, and as long again after SIGTERM."""

    def is_running(process: "BaseProcess | subprocess.Popen[bytes]") -> bool:
        return process.is_alive() if isinstance(process, BaseProcess) else process.poll() is None

    def wait(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while sum(map(is_running, processes)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    wait(grace)
    for process in processes:
        process.terminate()
    wait(grace)
    for process in processes:
        process.kill()
    wait(grace)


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
    file = AnonymousFile()
    ranks: list[tuple[BaseProcess, Connection]] = []
    try:
        for rank in range(len(chosen)):
            reports, theirs = context.Pipe(duplex=False)
            process = context.Process(
                target=_run_rank, args=(rank, fn, tuple(args), chosen, file, theirs)
            )
            process.start()
            theirs.close()
            ranks.append((process, reports))
        failure = _first_failure(ranks)
    finally:
        file.close()
        end([process for process, _ in ranks])
    if failure:
        raise TrainingError(failure)
