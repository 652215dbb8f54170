"""Carries every rank's records to rank 0's destinations, on a thread.

They travel through the process group's key-value store. So no file system is shared, and no rank
ever waits for another during training. A rank numbers its messages, and rank 0 takes each number
once, in order, and then deletes it.
"""

import json
import queue
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch.distributed as dist

from fastdp.messages import warn
from fastdp.monitor import records
from fastdp.monitor.records import Record

Destination = Callable[[Record], object]

_PERIOD = 0.25
_CLOSING_PERIOD = 0.01
# Set by rank 0 when it takes no more messages.
_CLOSED = "closed"
# Well below the 8 MiB that a TCPStore takes in one value.
_MESSAGE_BYTES = 1 << 20


class Courier(threading.Thread):
    """`send` and `close` are for the training thread. `tick` is called a few times a second."""

    def __init__(self, store: dist.Store | None, tick: Callable[[], None]) -> None:
        super().__init__(name="fastdp-monitor", daemon=True)
        self._store = store
        self._tick = tick
        self._outbox: queue.SimpleQueue[Record] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._deadline = 0.0
        self._destinations: list[Destination] = []
        self._reported: set[str] = set()

    def send(self, record: Record) -> None:
        self._outbox.put(record)

    def close(self, patience: float) -> None:
        """`patience` is how long rank 0 waits for the other ranks' last records."""
        self._deadline = time.monotonic() + patience
        self._closing.set()
        self.join(patience + 10)
        if self.is_alive():
            warn("The last statistics may be missing: a destination or rank 0 does not answer.")

    def run(self) -> None:
        closing = False
        while not closing:
            self._tick()
            self._move(self._take())
            closing = self._closing.wait(_PERIOD)
        self._finish(self._take())
        for destination in self._destinations:
            self._shielded(destination, getattr(destination, "close", int))

    def _take(self) -> list[Record]:
        return [records.plain(self._outbox.get()) for _ in range(self._outbox.qsize())]

    def _move(self, own: list[Record]) -> None:
        raise NotImplementedError

    def _finish(self, own: list[Record]) -> None:
        self._move(own)

    def _deliver(self, batch: list[Record]) -> None:
        for record in batch:
            for destination in self._destinations:
                self._shielded(destination, destination, record)

    def _shielded(self, destination: object, call: Callable[..., object], *args: object) -> None:
        """Statistics must not end a training, and one destination must not starve another."""
        try:
            call(*args)
        except Exception as error:
            name = getattr(destination, "__name__", type(destination).__name__)
            if name not in self._reported:
                self._reported.add(name)
                warn(f"Statistics did not reach {name}: {error!r}. Training goes on.")


class Collector(Courier):
    """Rank 0's."""

    def __init__(
        self,
        store: dist.Store | None,
        tick: Callable[[], None],
        world_size: int,
        destinations: Sequence[Destination],
    ) -> None:
        super().__init__(store, tick)
        self._destinations = list(destinations)
        # For each rank that has not ended: its next message's number, and an unfinished line.
        self._expected = dict.fromkeys(range(1, world_size), (0, b""))

    def _move(self, own: list[Record]) -> None:
        self._deliver(own)
        try:
            for rank in list(self._expected):
                self._collect(rank)
        except RuntimeError as error:
            self._expected.clear()
            warn(f"The other ranks' statistics no longer arrive: {error}")

    def _collect(self, rank: int) -> None:
        assert self._store
        while rank in self._expected:
            number, start = self._expected[rank]
            if not self._store.check([key := f"{rank}/{number}"]):
                return
            *lines, rest = (start + self._store.get(key)).split(b"\n")
            self._expected[rank] = number + 1, rest
            self._deliver(batch := [json.loads(line) for line in lines])
            self._store.delete_key(key)
            if batch and batch[-1]["kind"] == "end":
                del self._expected[rank]

    def _finish(self, own: list[Record]) -> None:
        self._move(own)
        while self._expected and time.monotonic() < self._deadline:
            time.sleep(_CLOSING_PERIOD)
            self._move([])
        if self._store and self._expected:
            self._shielded(self._store, self._store.set, _CLOSED, "")
            time.sleep(_PERIOD)  # for a rank that looked just before
            self._move([])


class Sender(Courier):
    """The other ranks'. If rank 0 has gone, records stay in this machine's run folder."""

    def __init__(
        self, store: dist.Store, tick: Callable[[], None], rank: int, folder: Path | None
    ) -> None:
        super().__init__(store, tick)
        self._rank = rank
        self._folder = folder
        self._sent = 0

    def _move(self, own: list[Record]) -> None:
        if own and self._store and not self._post(self._store, own):
            self._store = None
            self._shielded(records.JsonLines, self._keep_locally)
        if not self._store:
            self._deliver(own)

    def _post(self, store: dist.Store, own: list[Record]) -> bool:
        text = "".join(f"{records.encode(record)}\n" for record in own)
        try:
            if store.check([_CLOSED]):
                return False
            for start in range(0, len(text), _MESSAGE_BYTES):
                store.set(f"{self._rank}/{self._sent}", text[start : start + _MESSAGE_BYTES])
                self._sent += 1
        except RuntimeError:
            return False
        return True

    def _keep_locally(self) -> None:
        if self._folder:
            path = records.undelivered_path(self._folder, self._rank)
            self._destinations = [records.JsonLines(path)]
            warn(f"Rank 0 takes no more statistics, so rank {self._rank} keeps its own in {path}.")
