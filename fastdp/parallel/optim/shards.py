"""Copies optimizer state between whole tensors and the ranks' shards."""

import torch
from torch import Tensor

from fastdp import _C
from fastdp.errors import TrainingError
from fastdp.parallel.plan.layout import Layout
from fastdp.parallel.plan.parameters import ParameterInfo
from fastdp.tensors import bytes_of, flat

MASTER = "master"


def array_keys(layout: Layout, info: ParameterInfo, names: tuple[str, ...]) -> tuple[str, ...]:
    """The keys in `optimizer.state[p]` of the kernel's arrays, in the kernel's order."""
    return (MASTER, *names) if layout.has_master(info) else names


def require_intact(layout: Layout) -> None:
    if not layout.engine.intact:
        raise TrainingError(
            "an update was interrupted, so the optimizer state is a mix of two steps. Save "
            "between steps, and after an error resume from the last checkpoint."
        )


class StateShards:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        # The bucket that was read last, and every rank's shard of its state.
        self._fetched: tuple[int, list[Tensor]] | None = None

    def forget_fetched(self) -> None:
        """Call before the state changes."""
        self._fetched = None

    def _shard(self, arena: _C.Buffer, bucket: _C.Bucket) -> Tensor:
        return bytes_of(arena.slice(bucket.state_offset, bucket.planes * bucket.plane_bytes))

    def _fetch(self, number: int) -> list[Tensor]:
        """Collective unless the transport is one-sided."""
        layout = self._layout
        transport, bucket = layout.transport, layout.buckets[number]
        assert transport is not None
        if layout.one_sided:
            require_intact(layout)
            return [self._shard(transport.state_of(r), bucket) for r in range(layout.ranks.size)]
        if self._fetched is None or self._fetched[0] != number:
            self._fetched = None
            layout.engine.barrier(_C.Operation.SAVE_STATE, layout.stream(), number)
            self._fetched = number, layout.ranks.all_gather(self._shard(transport.state, bucket))
        return self._fetched[1]

    def _planes(self, info: ParameterInfo, shard: Tensor) -> dict[str, Tensor]:
        """One owner's arrays for the parameter's bucket."""
        size, dtype = self._layout.bucket_of(info).plane_bytes, self._layout.state_dtype(info)
        keys = array_keys(self._layout, info, info.state_names or ())
        return {key: shard[k * size : (k + 1) * size].view(dtype) for k, key in enumerate(keys)}

    def read(self, info: ParameterInfo, arrays: dict[str, Tensor]) -> None:
        """Fills in `arrays`, which are in the weight's layout."""
        if not arrays:
            return
        placement = self._layout.placements[info.index]
        shards = self._fetch(placement.bucket)
        for piece in placement.pieces:
            for key, plane in self._planes(info, shards[piece.owner]).items():
                part = flat(arrays[key].data).narrow(0, piece.in_parameter, piece.count)
                part.copy_(plane.narrow(0, piece.in_shard, piece.count))

    def write(self, info: ParameterInfo, arrays: dict[str, Tensor | None]) -> None:
        """Local: this rank's part of each array, or zeros. Nobody may be reading the shards."""
        layout = self._layout
        assert layout.transport is not None
        if not arrays:
            return
        planes = self._planes(info, self._shard(layout.transport.state, layout.bucket_of(info)))
        for piece in layout.placements[info.index].pieces:
            if piece.owner != layout.ranks.rank:
                continue
            for key, array in arrays.items():
                part = planes[key].narrow(0, piece.in_shard, piece.count)
                with torch.no_grad():
                    if array is None:
                        part.zero_()
                    else:
                        part.copy_(flat(array).narrow(0, piece.in_parameter, piece.count))
