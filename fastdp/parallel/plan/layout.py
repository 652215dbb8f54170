"""One plan in force: its buckets, its transport and its engine."""

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fastdp import _C
from fastdp.errors import UnavailableError
from fastdp.parallel.plan.backend import Backend, StateServer
from fastdp.parallel.plan.broadcast import broadcast_on_device
from fastdp.parallel.plan.parameters import ParameterInfo
from fastdp.tensors import bytes_of, empty_as


class Layout:
    def __init__(
        self,
        parameters: Sequence[ParameterInfo],
        backend: Backend,
        may_shard: bool,
        may_compress: bool = True,
    ) -> None:
        """Collective."""
        self.parameters = parameters
        self.backend = backend
        self.ranks = backend.ranks
        self.stream = backend.stream
        while True:
            for info in parameters:
                info.sharded = may_shard and backend.shard and info.can_be_sharded
            self.plan = _C.Plan(
                [info.spec() for info in parameters],
                self.ranks.size,
                backend.bucket_cap_bytes,
                backend.options.master_weights,
                backend.compression if may_compress else _C.Compression.NONE,
            )
            try:
                self.transport = backend.connect(self.plan)
                break
            except UnavailableError as error:
                backend.fall_back(error)

        self.buckets = self.plan.buckets
        self.placements = self.plan.placements
        self.one_sided = self.transport is not None and self.transport.one_sided
        self.by_id = {id(info.parameter): info for info in parameters}
        self.averaged = [info for info in parameters if info.averaged]
        self.sharded = [info for info in parameters if info.sharded]
        self.pending = torch.ones(len(parameters), dtype=torch.float32, device=backend.device)
        self.engine = _C.Engine(
            self.plan,
            backend.native_device,
            self.transport,
            self.ranks.rank,
            self.pending.data_ptr(),
        )
        self.server: StateServer | None = None

    def start_server(self) -> StateServer | None:
        """Collective the first time. None if the ranks cannot reach each other over Gloo."""
        if self.server is None and (server := self.backend.new_server()):
            self.server = server
            weakref.finalize(self, server.leave).atexit = False  # the server sees to that
        return self.server

    def bucket_of(self, info: ParameterInfo) -> _C.Bucket:
        return self.buckets[self.placements[info.index].bucket]

    def tensor_in(self, arena: _C.Buffer, bucket_start: int, info: ParameterInfo) -> Tensor:
        """Like the weight, with a storage of its own, so that saving it writes only its bytes."""
        weight = info.weight
        if not weight.numel():
            return empty_as(weight)
        start = bucket_start + self.placements[info.index].offset * weight.itemsize
        with torch.inference_mode(False):
            storage = bytes_of(arena.slice(start, weight.nbytes)).untyped_storage()
            return weight.new_empty(0).set_(storage, 0, weight.shape, weight.stride())

    def has_master(self, info: ParameterInfo) -> bool:
        return self.backend.options.master_weights and info.weight.dtype != torch.float32

    def state_dtype(self, info: ParameterInfo) -> torch.dtype:
        return torch.float32 if self.backend.options.master_weights else info.weight.dtype

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Collective: rank 0's values replace the others'."""
        if self.ranks.size > 1:
            broadcast_on_device(tensors, self.engine, self.backend.device, self.stream())
