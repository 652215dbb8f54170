"""Messages between any two ranks, and news for all, over a few connections on each rank.

The ranks form a tree with rank 0 at its root, and pass on what is not for them. Only its neighbours
see a rank's connections close, so they publish that, each to its own side.
"""

import collections
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from fastdp.parallel.peers.mailbox import Mailbox, Message

# The 8 GPUs of one machine are then all next to rank 0, and 4,096 are at most 4 steps from it.
_CHILDREN = 8


def _parent_of(rank: int) -> int:
    return (rank - 1) // _CHILDREN


def neighbours_of(rank: int, size: int) -> list[int]:
    first = rank * _CHILDREN + 1
    return [_parent_of(rank)] * (rank > 0) + list(range(first, min(first + _CHILDREN, size)))


def path(start: int, end: int) -> list[int]:
    """The ranks that a message reaches in turn. `end` is the last, and `start` is not one."""
    up, down = [start], [end]
    while up[-1] != down[-1]:
        deeper = up if up[-1] > down[-1] else down
        deeper.append(_parent_of(deeper[-1]))
    return up[1:] + down[-2::-1]


def nearest(start: int, ranks: Collection[int]) -> set[int]:
    """Of ranks that do not answer, those whose silence is not explained by one on the way."""
    return {rank for rank in ranks if not any(other in ranks for other in path(start, rank)[:-1])}


class Tree:
    """One rank's part, for one thread. No call blocks. Any thread may read `gone`."""

    def __init__(self, gloo: Any) -> None:
        """`gloo` must be connected to the neighbours."""
        self._rank: int = gloo.rank()
        self._size: int = gloo.size()
        self.neighbours = neighbours_of(self._rank, self._size)
        self.gone: set[int] = set()
        self.last_used = time.monotonic()  # when a message last came or left
        self._mailboxes = {other: Mailbox(gloo, other) for other in self.neighbours}
        self._arrived: collections.deque[tuple[Message, list[Tensor]]] = collections.deque()
        # By neighbour. News leaves in batches, or every rank's would each take a message.
        self._news: dict[int, list[Message]] = collections.defaultdict(list)

    def send(self, rank: int, message: Message, tensors: Sequence[Tensor] = ()) -> None:
        """Dropped if a rank on the way has gone."""
        if rank == self._rank:
            tensors = [tensor.clone() for tensor in tensors]
        self._pass_on(message | {"from": self._rank, "to": rank}, list(tensors))

    def publish(self, message: Message) -> None:
        """To every rank, this one included. It leaves at the next `flush`."""
        self._spread(message | {"from": self._rank}, self._rank)

    def flush(self) -> None:
        while self._news:
            neighbour, news = self._news.popitem()
            self._post(neighbour, {"news": news})

    def receive(self) -> Iterator[tuple[Message, list[Tensor]]]:
        """What has arrived for this rank. The news that a rank has gone is {"gone": rank}."""
        for neighbour, mailbox in self._mailboxes.items():
            for message, tensors in mailbox.receive():
                self.last_used = time.monotonic()
                if "news" in message:
                    for item in message["news"]:
                        self._spread(item, neighbour)
                elif "probe" in message:
                    self.probe(message["probe"])
                else:
                    self._pass_on(message, tensors)
                del tensors
            if not mailbox.is_open and neighbour not in self.gone:
                self.publish({"gone": neighbour})
        while self._arrived:
            self.last_used = time.monotonic()
            yield self._arrived.popleft()

    def probe(self, ranks: Iterable[int]) -> None:
        """Has each connection on the way to these ranks looked at."""
        beyond = collections.defaultdict(set)
        for rank in set(ranks) - {self._rank}:
            beyond[path(self._rank, rank)[0]].add(rank)
        for neighbour, wanted in beyond.items():
            self._mailboxes[neighbour].probe()
            if further := wanted - {neighbour}:
                self._post(neighbour, {"probe": list(further)})

    def gone_on_the_way_to(self, rank: int) -> int | None:
        """The rank, perhaps that one itself, whose going has cut it off."""
        return next((other for other in path(self._rank, rank) if other in self.gone), None)

    def cut_off_by(self, rank: int) -> set[int]:
        """That rank, and those that this one reaches through it."""
        nearer = path(rank, self._rank)[0]
        found, edge = {nearer, rank}, [rank]
        while edge:
            further = set(neighbours_of(edge.pop(), self._size)) - found
            found |= further
            edge += further
        return found - {nearer}

    def close(self) -> None:
        for mailbox in self._mailboxes.values():
            mailbox.close()

    def _pass_on(self, message: Message, tensors: list[Tensor]) -> None:
        if message["to"] == self._rank:
            self._arrived.append((message, tensors))
        else:
            self._post(path(self._rank, message["to"])[0], message, tensors)

    def _spread(self, item: Message, source: int) -> None:
        if "gone" in item:
            self.gone.add(item["gone"])
        self._arrived.append((item, []))
        for neighbour in self.neighbours:
            if neighbour != source:
                self._news[neighbour].append(item)

    def _post(self, neighbour: int, message: Message, tensors: Sequence[Tensor] = ()) -> None:
        if self._mailboxes[neighbour].is_open:
            self.last_used = time.monotonic()
            self._mailboxes[neighbour].send(message, tensors)
