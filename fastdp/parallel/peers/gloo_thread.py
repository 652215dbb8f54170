"""Makes Gloo's sends and receives as easy to wait for as its collectives.

They cannot be polled, a wait for one ignores Ctrl-C, and a wait that times out closes every
connection of the group. So a thread does the waiting, and the caller waits for the thread.
"""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch

_FOR_EVER = timedelta(days=3650)  # the caller has the deadline
_UNUSED_TAG = 1 << 16
_PROBE_SECONDS = 1.0
_SETTLE_SECONDS = 0.5


def _probe(gloo: Any, other: int) -> Any:
    """Raises if the connection has closed. Nothing is ever sent with this tag."""
    return gloo.recv([torch.empty(1, device="cpu")], other, _UNUSED_TAG)


def is_connected(gloo: Any, other: int) -> bool:
    try:
        _probe(gloo, other)
    except RuntimeError:
        return False
    return True


def _disconnect(gloo: Any) -> None:
    """Closes every connection, which fails the waits on them here and on the other ranks."""
    for other in set(range(gloo.size())) - {gloo.rank()}:
        with contextlib.suppress(RuntimeError):
            _probe(gloo, other).wait(timedelta(milliseconds=1))


class Transfer:
    """A job on the thread, with the methods of a collective's `Work`."""

    def __init__(self, peer_disconnected: Callable[[], bool]) -> None:
        self._future: futures.Future[None] = futures.Future()
        self._peer_disconnected = peer_disconnected

    def is_completed(self) -> bool:
        return self._future.done()

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        """False if it is still under way. Raises what the job raised."""
        if futures.wait([self._future], timeout.total_seconds()).done:
            self._future.result()
            return True
        if self._peer_disconnected():
            with contextlib.suppress(futures.InvalidStateError):
                self._future.set_exception(RuntimeError("a connection closed during a transfer"))
        return False

    def run(self, job: Callable[[], None]) -> None:
        with contextlib.suppress(futures.InvalidStateError):
            try:
                job()
                self._future.set_result(None)
            except Exception as error:
                self._future.set_exception(error)


class GlooThread:
    """Runs jobs that wait on one Gloo group, in order."""

    def __init__(self, gloo: Any) -> None:
        self._gloo = gloo
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._awaited: tuple[int, float] | None = None  # which rank, and since when
        self._probed = 0.0
        # Not an executor's thread, which Python would wait for at exit.
        self._thread = threading.Thread(target=self._run, name="fastdp-transfers", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], None]) -> Transfer:
        transfer = Transfer(self._peer_disconnected)
        self._jobs.put(functools.partial(transfer.run, job))
        return transfer

    def wait_for(self, other: int, work: Any) -> None:
        """How a job waits for a send to that rank, or a receive from it."""
        self._awaited = other, time.monotonic()
        try:
            work.wait(_FOR_EVER)
        finally:
            self._awaited = None

    def _peer_disconnected(self) -> bool:
        """Gloo does not fail a receive whose sender dies half way through the message."""
        if not self._thread.is_alive():
            return True
        awaited = self._awaited
        if awaited is None or time.monotonic() < max(awaited[1], self._probed) + _PROBE_SECONDS:
            return False
        self._probed = time.monotonic()
        if is_connected(self._gloo, awaited[0]):
            return False
        time.sleep(_SETTLE_SECONDS)  # it may have sent everything just before it left
        return self._awaited is awaited

    def stop(self) -> None:
        """Must come before exit: a thread that returned from torch then would abort the process."""
        if not self._thread.is_alive():  # in a forked child
            return
        self._jobs.put(None)
        if self._thread is not threading.current_thread():  # the garbage collector runs anywhere
            self._thread.join(_SETTLE_SECONDS)
            if self._thread.is_alive():
                _disconnect(self._gloo)
                self._thread.join(_SETTLE_SECONDS)

    def _run(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # and with it the memory that was sent
