"""Gloo's collectives, behind the interface through which the engine also calls NCCL."""

import secrets
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastdp import _C
from fastdp.parallel.memory import TORCH_DTYPES, bytes_of
from fastdp.parallel.ranks import Ranks, collective_error


class GlooCommunicator:
    """See Communicator in csrc/core/collective_transport.h."""

    def __init__(self, ranks: Ranks) -> None:
        # A group of our own keeps the script's collectives from pairing up with ours. It is built
        # directly because new_group() needs even the ranks outside `ranks` to call it.
        name = ranks.all_gather_bytes(secrets.token_hex(8).encode())[0].decode()
        assert ranks.group is not None
        store = dist.PrefixStore(
            f"fastdp/{name}/", dist.distributed_c10d._get_process_group_store(ranks.group)
        )
        self._gloo: Any = dist.ProcessGroupGloo(
            store, ranks.rank, ranks.size, timedelta(seconds=ranks.timeout)
        )
        self._rank, self._size = ranks.rank, ranks.size
        self._started: deque[tuple[dist.Work, Callable[[], object] | None]] = deque()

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

        self._started.append((self._gloo.alltoall_base(received, sent, [], []), add_up))

    def all_reduce(self, data: _C.Buffer, dtype: _C.DType) -> None:
        self._started.append(
            (self._gloo.allreduce([bytes_of(data).view(TORCH_DTYPES[dtype])]), None)
        )

    def all_gather(self, data: _C.Buffer) -> None:
        parts = list(self._parts(bytes_of(data)))
        self._started.append((self._gloo.allgather([parts], [parts[self._rank]]), None))

    def broadcast(self, data: _C.Buffer) -> None:
        self._started.append((self._gloo.broadcast([bytes_of(data)]), None))

    def wait(self) -> None:
        while self._started:
            work, then = self._started.popleft()
            try:
                work.wait()
            except RuntimeError as error:
                raise collective_error(f"on rank {self._rank}, a collective", error) from error
            if then:
                then()
