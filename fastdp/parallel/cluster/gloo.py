"""Gloo's collectives, behind the interface through which the engine also calls NCCL."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastdp import _C
from fastdp.errors import UnavailableError
from fastdp.parallel.cluster.lifetime import keep_forever, spare_in_forks
from fastdp.parallel.cluster.private_group import private_gloo_group
from fastdp.parallel.cluster.ranks import Ranks
from fastdp.tensors import TORCH_DTYPES, bytes_of


class GlooCommunicator:
    """See Communicator in csrc/core/collective_transport.h."""

    def __init__(self, ranks: Ranks) -> None:
        if ranks.waiter is None:
            raise UnavailableError("the process group has no CPU back end; start it with 'gloo'")
        self._waiter = ranks.waiter
        self._gloo: Any = private_gloo_group(ranks)
        spare_in_forks(self)
        self._rank, self._size = ranks.rank, ranks.size
        self._started: deque[tuple[dist.Work, Callable[[], object] | None]] = deque()

    def _start(self, work: dist.Work, then: Callable[[], object] | None = None) -> None:
        self._waiter.note_started()
        self._started.append((work, then))

    def _parts(self, data: Tensor) -> Tensor:
        return data.view(self._size, -1)

    def reduce_scatter(self, data: _C.Buffer, dtype: _C.DType) -> None:
        # Gloo's own reduce-scatter takes three times as long as its all-to-all.
        sent = bytes_of(data)
        received = torch.empty_like(sent)

        def add_up() -> None:
            first, *others = self._parts(received.view(TORCH_DTYPES[dtype]))
            total = first.float()
            for other in others:
                total += other
            self._parts(sent.view(TORCH_DTYPES[dtype]))[self._rank].copy_(total)

        self._start(self._gloo.alltoall_base(received, sent, [], []), add_up)

    def all_reduce(self, data: _C.Buffer, dtype: _C.DType) -> None:
        self._start(self._gloo.allreduce([bytes_of(data).view(TORCH_DTYPES[dtype])]))

    def all_gather(self, data: _C.Buffer) -> None:
        parts = list(self._parts(bytes_of(data)))
        self._start(self._gloo.allgather([parts], [parts[self._rank]]))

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
