"""Delivers every rank's records to rank 0's destinations, on a thread.

They travel through the process group's store, so the ranks need no shared file system, and never
wait for each other during training. Each rank posts under a topic of its own, which rank 0 reads.
"""

import collections
import functools
import json
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch.distributed as dist

from fastdp.messages import warn
from fastdp.monitor import records
from fastdp.monitor.records import Record
from fastdp.parallel.peers.private_group import own_connection

Destination = Callable[[Record], object]

_PERIOD = 0.25
_CLOSING_PERIOD = 0.01
# The topic in which rank 0 says that it takes no more records.
_CLOSED = "closed"
# Well below the 8 MiB that a TCPStore takes in one value.
_MESSAGE_BYTES = 1 << 20


class RecordChannel:
    """`send` and `close` are for the training thread. `tick` is called a few times a second.

    Only `thread` touches the store, because the store's host may be a rank that is frozen. A
    topic's messages have one writer, and consecutive numbers. A store that has gone raises
    RuntimeError.
    """

    def __init__(self, store: dist.Store | None, tick: Callable[[], None]) -> None:
        self.thread = threading.Thread(target=self._run, name="fastdp-monitor", daemon=True)
        self._shared_store = store
        self._stopping = threading.Event()
        # By topic, the number of the next message to read or post.
        self._next: collections.Counter[str] = collections.Counter()
        self._tick = tick
        self._outbox: queue.SimpleQueue[Record] = queue.SimpleQueue()
        self._deadline = 0.0
        self._destinations: list[Destination] = []
        self._reported: set[str] = set()

    def send(self, record: Record) -> None:
        self._outbox.put(record)

    def close(self, timeout: float) -> None:
        """`timeout` is how long rank 0 waits for the other ranks' last records."""
        self._deadline = time.monotonic() + timeout
        if self.thread.is_alive():  # in a forked child it is not, and the lock may be stuck
            self._stopping.set()
        self.thread.join(timeout + 10)
        if self.thread.is_alive():
            warn("The last statistics may be missing: a destination or rank 0 does not answer.")

    @functools.cached_property
    def _store(self) -> dist.Store:
        assert self._shared_store is not None
        return own_connection(self._shared_store)

    def _post(self, topic: str, text: str) -> None:
        self._store.set(f"{topic}/{self._next[topic]}", text)
        self._next[topic] += 1

    def _read(self, topic: str, *, delete: bool = False) -> Iterator[bytes]:
        while self._store.check([key := f"{topic}/{self._next[topic]}"]):
            self._next[topic] += 1
            yield self._store.get(key)
            if delete:
                self._store.delete_key(key)

    def _run(self) -> None:
        while True:
            self._tick()
            self._transfer()
            if self._stopping.wait(_PERIOD):
                break
        self._transfer()
        self._wait_for_other_ranks()
        for destination in self._destinations:
            self._guarded(destination, getattr(destination, "close", int))

    def _transfer(self) -> None:
        raise NotImplementedError

    def _wait_for_other_ranks(self) -> None:
        pass

    def _own_records(self) -> list[Record]:
        return [records.plain(self._outbox.get()) for _ in range(self._outbox.qsize())]

    def _deliver(self, batch: list[Record]) -> None:
        for record in batch:
            for destination in self._destinations:
                self._guarded(destination, destination, record)

    def _guarded(self, destination: object, call: Callable[..., object], *args: object) -> None:
        """Turns an error into one warning, so that training and the other destinations go on."""
        try:
            call(*args)
        except Exception as error:
            name = getattr(destination, "__name__", type(destination).__name__)
            if name not in self._reported:
                self._reported.add(name)
                warn(f"Statistics did not reach {name}: {error!r}. Training goes on.")


class Collector(RecordChannel):
    """Runs on rank 0, and passes all ranks' records to the destinations."""

    def __init__(
        self,
        store: dist.Store | None,
        tick: Callable[[], None],
        world_size: int,
        destinations: Sequence[Destination],
    ) -> None:
        super().__init__(store, tick)
        self._destinations = list(destinations)
        # For each rank that has not ended, the start of a line that its next message completes.
        self._partial_lines = dict.fromkeys(range(1, world_size), b"")

    def _transfer(self) -> None:
        self._deliver(self._own_records())
        try:
            for rank in list(self._partial_lines):
                self._collect(rank)
        except RuntimeError as error:
            self._partial_lines.clear()
            warn(f"The other ranks' statistics no longer arrive: {error}")

    def _collect(self, rank: int) -> None:
        batch: list[Record] = []
        for message in self._read(str(rank), delete=True):
            *lines, self._partial_lines[rank] = (self._partial_lines[rank] + message).split(b"\n")
            self._deliver(batch := [json.loads(line) for line in lines])
        if batch and batch[-1]["kind"] == "end":
            del self._partial_lines[rank]

    def _wait_for_other_ranks(self) -> None:
        while self._partial_lines and time.monotonic() < self._deadline:
            time.sleep(_CLOSING_PERIOD)
            self._transfer()
        if self._partial_lines:
            self._guarded(self._shared_store, self._post, _CLOSED, _CLOSED)
            time.sleep(_PERIOD)  # for a rank that looked just before
            self._transfer()


class Sender(RecordChannel):
    """Runs on the other ranks. If rank 0 has gone, records stay in this machine's run folder."""

    def __init__(
        self, store: dist.Store, tick: Callable[[], None], rank: int, folder: Path | None
    ) -> None:
        super().__init__(store, tick)
        self._rank = rank
        self._folder = folder
        self._is_connected = True

    def _transfer(self) -> None:
        own = self._own_records()
        if own and self._is_connected and not self._send_to_rank_0(own):
            self._is_connected = False
            self._guarded(records.JsonLines, self._keep_locally)
        if not self._is_connected:
            self._deliver(own)

    def _send_to_rank_0(self, own: list[Record]) -> bool:
        text = "".join(f"{records.encode(record)}\n" for record in own)
        try:
            if any(self._read(_CLOSED)):
                return False
            for start in range(0, len(text), _MESSAGE_BYTES):
                self._post(str(self._rank), text[start : start + _MESSAGE_BYTES])
        except RuntimeError:
            return False
        return True

    def _keep_locally(self) -> None:
        if self._folder:
            path = records.undelivered_path(self._folder, self._rank)
            self._destinations = [records.JsonLines(path)]
            warn(f"Rank 0 takes no more statistics, so rank {self._rank} keeps its own in {path}.")
