"""Gloo's collectives, behind the interface through which the engine also calls NCCL."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastdp import _C
from fastdp.parallel.peers.gloo_thread import GlooThread
from fastdp.parallel.peers.lifetime import keep_forever, spare_in_forks
from fastdp.parallel.peers.waiting import Waiter, Work
from fastdp.tensors import TORCH_DTYPES, bytes_of

# Below this, the time to start a transfer counts for more than the time on the link.
_SMALL_BYTES = 1 << 16


class GlooCommunicator:
    """See Communicator in csrc/core/communicator.h.

    Gloo's own reduce-scatter and all-gather copy the data, and mostly use a link in one direction
    at a time. So here each rank exchanges its parts directly with every other.
    """

    def __init__(self, gloo: Any, waiter: Waiter) -> None:
        self._gloo, self._waiter = gloo, waiter
        spare_in_forks(self)
        self._rank, self._size = gloo.rank(), gloo.size()
        # Each rank starts with another, so that they do not all send to the same one.
        self._others = [(self._rank + k) % self._size for k in range(1, self._size)]
        self._thread = GlooThread(gloo)
        weakref.finalize(self, self._thread.stop)
        self._started: deque[tuple[Work, Callable[[], object] | None]] = deque()

    def _start(self, work: Work, then: Callable[[], object] | None = None) -> None:
        self._waiter.note_transfer()
        self._started.append((work, then))

    def _parts(self, data: Tensor) -> list[Tensor]:
        return list(data.view(self._size, -1))

    def _exchange_with_all(self, sent: list[Tensor], received: list[Tensor]) -> Work:
        return self._exchange([(rank, sent[rank], received[rank]) for rank in self._others])

    def _exchange(self, exchanges: list[tuple[int, Tensor, Tensor]]) -> Work:
        """Each is (rank, sent, received). They move on Gloo's thread, in the order of the calls.

        Data leaves only once its receiver has announced that it is ready. If we sent first, that
        announcement would queue behind our own data, and the two directions would take turns.
        """
        started: list[tuple[int, dist.Work]] = []
        thread, failure = self._thread, None
        try:
            started.extend((r, self._gloo.recv([into], r, 0)) for r, _, into in exchanges[::-1])
            started.extend((r, self._gloo.send([sent], r, 0)) for r, sent, _ in exchanges)
        except RuntimeError as error:
            failure = error  # for the wait to raise, which can say what became of the rank

        def finish() -> None:
            if failure:
                raise failure
            for other, work in started:
                thread.wait_for(other, work)

        return thread.submit(finish)

    def maximum(self, data: _C.Buffer) -> None:
        self._start(self._gloo.allreduce([bytes_of(data).view(torch.int64)], dist.ReduceOp.MAX))

    def total(self, data: _C.Buffer) -> None:
        self._start(self._gloo.allreduce([bytes_of(data).view(torch.float64)]))

    def reduce_scatter(self, data: _C.Buffer, dtype: _C.DType) -> None:
        sent = self._parts(bytes_of(data).view(TORCH_DTYPES[dtype]))
        ours = sent[self._rank]
        terms = [part if part is ours else torch.empty_like(part) for part in sent]

        def add_up() -> None:
            """In the order of the ranks and in fp32, with one rounding at the end."""
            first, *middle, last = terms
            total = first.float() if middle else first
            for term in middle:
                total += term
            torch.add(total, last, out=ours)

        self._start(self._exchange_with_all(sent, terms), add_up)

    def all_reduce(self, data: _C.Buffer, dtype: _C.DType) -> None:
        self._start(self._gloo.allreduce([bytes_of(data).view(TORCH_DTYPES[dtype])]))

    def all_gather(self, data: _C.Buffer) -> None:
        parts = self._parts(bytes_of(data))
        if data.bytes < _SMALL_BYTES:
            self._start(self._gloo.allgather([parts], [parts[self._rank]]))
        else:
            self._start(self._exchange_with_all([parts[self._rank]] * self._size, parts))

    def all_to_all(self, exchanges: list[tuple[int, _C.Buffer, _C.Buffer]]) -> None:
        self._start(self._exchange([(r, bytes_of(s), bytes_of(into)) for r, s, into in exchanges]))

    def broadcast(self, data: _C.Buffer) -> None:
        self._start(self._gloo.broadcast([bytes_of(data)]))

    def wait(self) -> None:
        while self._started:
            self.wait_for_oldest()

    def wait_for_oldest(self) -> None:
        if self._started:
            work, then = self._started.popleft()
            self._waiter.wait(work, self._gloo)
            if then:
                then()

    def abort(self, reason: str) -> None:
        if self._started:  # destroying the group would wait for these, and hold up the exit
            keep_forever(self._gloo)
        self._waiter.announce_failure(reason)
