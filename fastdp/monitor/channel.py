"""Messages between ranks through the process group's key-value store, handled by a thread.

A message stays there until it is read, so it outlives the rank that posted it.
"""

import collections
import functools
import threading
from collections.abc import Iterator

import torch.distributed as dist

from fastdp.parallel.peers.private_group import own_connection


class Channel:
    """A thread that calls `poll` regularly. Subclasses post and read messages from there.

    Only that thread touches the store, because the store's host may be a rank that is frozen. The
    messages of a topic are stored under consecutive numbers, so every reader sees the same order.
    A store that has gone raises RuntimeError.
    """

    def __init__(self, name: str, store: dist.Store | None, period: float) -> None:
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._shared_store = store
        self._period = period
        self._stopping = threading.Event()
        # By topic, the number of the next message to read, and of the next to post.
        self._unread: collections.Counter[str] = collections.Counter()
        self._unposted: collections.Counter[str] = collections.Counter()

    def poll(self) -> bool:
        """Returns whether to go on."""
        raise NotImplementedError

    def finish(self) -> None:
        """Called once on the thread, after `stop`."""
        raise NotImplementedError

    def stop(self) -> None:
        if self.thread.is_alive():  # in a forked child it is not, and the lock may be stuck
            self._stopping.set()

    @functools.cached_property
    def _store(self) -> dist.Store:
        assert self._shared_store is not None
        return own_connection(self._shared_store)

    def post(self, topic: str, text: str) -> None:
        """Only one rank may post under a topic."""
        self._store.set(f"{topic}/{self._unposted[topic]}", text)
        self._unposted[topic] += 1

    def read(self, topic: str, *, delete: bool = False) -> Iterator[bytes]:
        """The new messages. Only a topic with one reader may `delete` them."""
        while self._store.check([key := f"{topic}/{self._unread[topic]}"]):
            self._unread[topic] += 1
            yield self._store.get(key)
            if delete:
                self._store.delete_key(key)

    def _run(self) -> None:
        while self.poll():
            if self._stopping.wait(self._period):
                return self.finish()
