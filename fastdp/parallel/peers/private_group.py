"""Builds a Gloo group for fastdp alone, so that the script's collectives never pair with ours."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fastdp import torch_compat
from fastdp.errors import DeadlineError, TrainingError

_CHECK_SECONDS = 0.5
# Gloo's timeout comes later than our own deadline, whose error names the rank.
_GLOO_MARGIN_SECONDS = 60
_CONNECTING, _CONNECTED, _TIMED_OUT = "connecting", "connected", "timed out"


class ConnectError(TrainingError):
    """Every rank gets this together, and the script's group still works."""


class _ConnectDeadlineError(ConnectError, DeadlineError):
    pass


def own_connection(store: dist.Store) -> dist.Store:
    """For another thread: while one thread waits on a TCP connection, it blocks all others."""
    inner = store
    while isinstance(inner, dist.PrefixStore):
        inner = inner.underlying_store
    return store.clone() if isinstance(inner, dist.TCPStore) else store  # type: ignore[attr-defined]


def private_gloo_group(
    store: dist.Store,
    rank: int,
    size: int,
    seconds: float,
    all_gather: Callable[[str], list[str]],
    neighbours: Sequence[int] | None = None,
) -> "dist.ProcessGroupGloo":
    """Collective. With `neighbours` it connects only to those, and must be used for no other rank.

    `new_group` would not do, because even the ranks outside the group would have to call it. Gloo's
    constructor cannot be interrupted, and does not notice that another rank has failed. So it runs
    on a thread, while the ranks compare their progress through `all_gather`.
    """
    timeout = timedelta(seconds=seconds + _GLOO_MARGIN_SECONDS)
    group: Future[dist.ProcessGroupGloo] = Future()

    def connect() -> None:
        try:
            options = timeout if neighbours is None else torch_compat.lazy_gloo_options(timeout)
            gloo = dist.ProcessGroupGloo(own_connection(store), rank, size, options)
            for neighbour in neighbours or ():
                _greet(gloo, neighbour)
            group.set_result(gloo)
        except Exception as error:
            group.set_exception(error)

    deadline = time.monotonic() + seconds
    # Not an executor's thread, which Python would wait for at exit.
    threading.Thread(target=connect, name="fastdp-connect", daemon=True).start()
    while True:
        if not wait([group], _CHECK_SECONDS).done:
            ours = _CONNECTING if time.monotonic() < deadline else _TIMED_OUT
        else:
            ours = repr(group.exception()) if group.exception() else _CONNECTED
        states = all_gather(ours)
        if set(states) == {_CONNECTED}:
            return group.result()
        _raise_for_failure(states, seconds)


def _greet(gloo: Any, other: int) -> None:
    """The first use of a connection makes it, and blocks until the other rank uses it too."""
    ours, theirs = torch.zeros(2, 1, device="cpu")
    for work in (gloo.recv([theirs], other, 0), gloo.send([ours], other, 0)):
        work.wait()


def _raise_for_failure(states: list[str], seconds: float) -> None:
    advice = "Check that the ranks can reach each other on the interface in GLOO_SOCKET_IFNAME."
    failures = [
        f"rank {rank} could not connect to the others over Gloo: {state}."
        for rank, state in enumerate(states)
        if state not in (_CONNECTING, _CONNECTED, _TIMED_OUT)
    ]
    if failures:
        raise ConnectError(f"{' '.join(failures[:3])} {advice}")
    if _TIMED_OUT in states:
        late = [f"rank {rank}" for rank, state in enumerate(states) if state != _CONNECTED]
        raise _ConnectDeadlineError(
            f"{' and '.join(late)} did not connect over Gloo within {seconds:g} s. {advice}"
        )
