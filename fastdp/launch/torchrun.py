"""Starts the default group from torchrun's variables, in a way that survives its restarts.

torchrun keeps one store for all attempts. A rank that came back before the others would find their
old addresses in it, and fail or hang. So the ranks first agree on a part that nobody has used.
"""

import os
import secrets
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from fastdp.errors import DeadlineError

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

_POLL_SECONDS = 0.01


def rank_variables(rank: int, size: int) -> dict[str, str]:
    """The environment variables in which torchrun tells a process its place on one machine."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return {name: str(value) for name, value in place.items()}


def is_launched() -> bool:
    """Whether torchrun, or something that sets the same variables, started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def rank_and_size(group: dist.ProcessGroup | None = None) -> tuple[int, int]:
    """The rank and world size, or what they will be once the default group has started."""
    if dist.is_initialized():
        return dist.get_rank(group), dist.get_world_size(group)
    return int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))


def local_rank() -> int:
    """The rank among those on this machine, or the global one if the launcher does not say."""
    return int(os.getenv("LOCAL_RANK", os.getenv("RANK", 0)))


def local_size() -> int | None:
    """How many ranks a launcher started on this machine. Not every launcher says."""
    if not is_launched():
        return None
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"])
    return 1 if int(os.environ["WORLD_SIZE"]) == 1 else None


def start_default_group(backend: str, timeout: float, gpu: torch.device | None = None) -> None:
    """Does nothing if it has been started."""
    if dist.is_initialized():
        return
    limit = timedelta(seconds=timeout)
    store, rank, size = next(dist.rendezvous("env://", timeout=limit))
    store.set_timeout(limit)
    store = unused_part(store, rank, size, timeout)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=limit, device_id=gpu
    )


def unused_part(store: dist.Store, rank: int, size: int, timeout: float) -> dist.Store:
    """Collective. Each rank asks under a new random key, so no old answer can be taken for new.

    TORCHELASTIC_RESTART_COUNT would not do: each machine counts only its own failures.
    """
    store, name = dist.PrefixStore("fastdp", store), secrets.token_hex(8)
    if rank == 0:
        _answer_all(store, name, size, timeout)
        return dist.PrefixStore(name, store)
    store.set(f"question/{rank}", name)
    try:
        name = store.get(f"answer/{name}").decode()
    except dist.DistStoreError:
        raise _not_started([0], timeout) from None
    store.set(f"heard/{name}/{rank}", "")
    return dist.PrefixStore(name, store)


def _answer_all(store: dist.Store, name: str, size: int, timeout: float) -> None:
    awaited, deadline = list(range(1, size)), time.monotonic() + timeout
    while awaited := [rank for rank in awaited if not store.check([f"heard/{name}/{rank}"])]:
        if time.monotonic() > deadline:
            raise _not_started(awaited, timeout)
        for key in (f"question/{rank}" for rank in awaited):
            if store.check([key]):
                store.set(f"answer/{store.get(key).decode()}", name)
        time.sleep(_POLL_SECONDS)


def _not_started(ranks: list[int], timeout: float) -> DeadlineError:
    return DeadlineError(
        f"{', '.join(f'rank {rank}' for rank in ranks)} did not start within {timeout:g} s. Look "
        "for an error in its output, and check WORLD_SIZE, MASTER_ADDR and MASTER_PORT."
    )
