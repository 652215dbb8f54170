"""Starts one process per rank on this machine."""

import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from fastdp.errors import InputError, TrainingError

_GRACE_SECONDS = 2


def _devices(
    world_size: int | None, devices: Sequence[int | str | torch.device] | None
) -> list[torch.device]:
    if world_size is not None and (type(world_size) is not int or world_size < 1):
        raise InputError(f"world_size is {world_size!r}. Pass a whole number, 1 or more.")
    gpus = torch.cuda.device_count()
    if devices is None:
        size = world_size or max(gpus, 1)
        devices = range(size) if gpus >= size else ["cpu"] * size
    try:
        chosen = [
            torch.device("cuda", d) if isinstance(d, int) else torch.device(d) for d in devices
        ]
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"devices is {devices!r}. Pass a list such as [0, 1] or ['cpu', 'cpu']."
        ) from error
    if not chosen or len(chosen) != (world_size or len(chosen)):
        raise InputError(
            f"world_size is {world_size}, but devices is {devices!r}. Name one per rank."
        )
    if all(device.type == "cpu" for device in chosen):
        return chosen
    for device in chosen:
        if device.type != "cuda" or device.index is None or device.index >= gpus:
            raise InputError(
                f"devices has {device}, and this machine has {gpus} GPUs. Pass only GPU numbers "
                "below that, or only 'cpu'."
            )
    return chosen


def join_local_group(store: dist.Store, rank: int, size: int, device: torch.device) -> None:
    """Takes this rank's share of the machine, and starts the default group on loopback."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // size))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


def _run_rank(
    rank: int,
    fn: Callable[..., object],
    args: Sequence[Any],
    devices: list[torch.device],
    folder: str,
) -> None:
    size, device = len(devices), devices[rank]
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size)
    )
    join_local_group(dist.FileStore(os.path.join(folder, "store"), size), rank, size, device)
    fn(rank, size, *args)
    if dist.is_initialized():
        dist.destroy_process_group()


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
    chosen = _devices(world_size, devices)
    with tempfile.TemporaryDirectory(prefix="fastdp-") as folder:
        ranks = torch.multiprocessing.start_processes(
            _run_rank, (fn, tuple(args), chosen, folder), nprocs=len(chosen), join=False
        )
        try:
            while not ranks.join(grace_period=_GRACE_SECONDS):
                pass
        except (
            torch.multiprocessing.ProcessRaisedException,
            torch.multiprocessing.ProcessExitedException,
        ) as error:
            raise TrainingError(f"rank {error.error_index} failed: {error}") from None
        finally:
            for process in ranks.processes:
                process.join(_GRACE_SECONDS)  # after Ctrl-C, which they got too
                process.kill()
                process.join()
