"""Copies optimizer state between whole tensors and the ranks' shards."""

import torch
from torch import Tensor

from fastdp import _C
from fastdp.errors import TrainingError
from fastdp.parallel.plan.layout import Layout
from fastdp.parallel.plan.parameters import ParameterInfo
from fastdp.tensors import bytes_of, flat

MASTER = "master"
_SHARDS = "shards"


def array_keys(layout: Layout, info: ParameterInfo, names: tuple[str, ...]) -> tuple[str, ...]:
    """The keys in `optimizer.state[p]` of the kernel's arrays, in the kernel's order."""
    return (MASTER, *names) if layout.has_master(info) else names


def require_intact(layout: Layout) -> None:
    # An owner is known to have finished its update only once its weights have arrived.
    if gathering := layout.engine.gathering:
        layout.engine.wait_for_weights(len(gathering), layout.stream())
    if not layout.engine.intact:
        raise TrainingError(
            "an update was interrupted, so the optimizer state is a mix of two steps. Save "
            "between steps, and after an error resume from the last checkpoint."
        )


def _shard(arena: _C.Buffer, bucket: _C.Bucket) -> Tensor:
    return bytes_of(arena.slice(bucket.state_offset, bucket.planes * bucket.plane_bytes))


def offer_shards(layout: Layout) -> None:
    """Collective: lets any rank read the others' shards alone."""
    if layout.sharded and not layout.one_sided and (server := layout.start_server()):
        assert layout.transport is not None
        arena, buckets = layout.transport.state, layout.buckets
        server.offer(_SHARDS, lambda number: _shard(arena, buckets[number]))


class StateShards:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.forget_fetched()

    def forget_fetched(self) -> None:
        """Call before the state changes."""
        # The bucket that was read last, and by owner the shards of its state that have arrived.
        self._fetched_bucket = -1
        self._fetched: dict[int, Tensor] = {}

    def _fetch(self, number: int, owner: int) -> Tensor:
        """The owner's shard of that bucket's state. Collective only if no server could start.

        Once the new weights have arrived, every owner's update has finished. And no owner's next
        update can start without us.
        """
        layout = self._layout
        transport, bucket = layout.transport, layout.buckets[number]
        assert transport is not None
        if layout.one_sided:
            require_intact(layout)
            return _shard(transport.state_of(owner), bucket)
        if self._fetched_bucket != number:
            require_intact(layout)
            self._fetched_bucket, self._fetched = number, {}
        if owner not in self._fetched:
            if layout.server:
                self._fetched[owner] = layout.server.fetch(owner, _SHARDS, number)
            else:
                layout.engine.barrier(_C.Operation.SAVE_STATE, layout.stream(), number)
                shards = layout.ranks.all_gather(_shard(transport.state, bucket))
                self._fetched = dict(enumerate(shards))
        return self._fetched[owner]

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
        for piece in placement.pieces:
            shard = self._fetch(placement.bucket, piece.owner)
            for key, plane in self._planes(info, shard).items():
                part = flat(arrays[key].data).narrow(0, piece.in_parameter, piece.count)
                part.copy_(plane.narrow(0, piece.in_shard, piece.count))

    def write(self, info: ParameterInfo, arrays: dict[str, Tensor | None]) -> None:
        """Local: this rank's part of each array, or zeros. Nobody may be reading the shards."""
        layout = self._layout
        assert layout.transport is not None
        if not arrays:
            return
        planes = self._planes(info, _shard(layout.transport.state, layout.bucket_of(info)))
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
