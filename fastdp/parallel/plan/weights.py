"""Keeps the engine's view of the weights in step with the script's.

A sharded weight normally lives in the transport's memory. While the script has another tensor over
a weight's own memory, moving it would leave that tensor behind. Such a weight is mirrored instead:
it is copied in before each update and out after it, until the other tensor is gone.
"""

from operator import attrgetter

import torch
from torch import Tensor

from fastdp import torch_compat
from fastdp.errors import TrainingError
from fastdp.parallel.plan.aliases import release_arena, tensors_over
from fastdp.parallel.plan.layout import Layout
from fastdp.parallel.plan.parameters import ParameterInfo
from fastdp.parallel.plan.watch import Addresses

_requires_grad = attrgetter("requires_grad")


def _is_aliased(info: ParameterInfo) -> bool:
    """Two tensors are expected: the parameter and `info.weight`."""
    return tensors_over(info.weight) > 2 or (info.weight.is_cpu and info.weight.is_shared())


class Weights:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._addressable = [info for info in layout.parameters if info.is_addressable]
        self._averaged = [info.parameter for info in layout.averaged]
        self._frozen = [info.parameter for info in layout.parameters if not info.trainable]
        # Each sharded weight's part of the transport's memory.
        self._places = {i: self._new_place(i) for i in layout.sharded if i.weight.numel()}
        # As numbers, because share_memory_() changes the address of a tensor.
        self._addresses = {info: place.data_ptr() for info, place in self._places.items()}
        self._bind()

    def _new_place(self, info: ParameterInfo) -> Tensor:
        layout = self._layout
        assert layout.transport is not None
        start = layout.bucket_of(info).weight_offset
        return layout.tensor_in(layout.transport.weights, start, info)

    def _bind(self) -> None:
        self._known = {info: _whereabouts(info) for info in self._addressable}
        self._watch = Addresses([info.parameter for info in self._addressable])
        self._mirrored = [i for i, at in self._addresses.items() if i.weight.data_ptr() != at]
        own = {info: info.weight.data_ptr() for info in self._addressable} | self._addresses
        self._layout.engine.bind_weights([own.get(info, 0) for info in self._layout.parameters])

    def any_unfrozen(self) -> bool:
        """Whether a parameter that was planned as frozen now requires a gradient."""
        return any(map(_requires_grad, self._frozen))

    def any_trainable(self) -> bool:
        return any(map(_requires_grad, self._averaged))

    def moved(self) -> list[ParameterInfo]:
        """Those to which the script has given other memory or strides."""
        if not self._watch.changed():
            return []
        return [info for info, known in self._known.items() if _whereabouts(info) != known]

    def follow(self, moved: list[ParameterInfo]) -> None:
        """Each must still fit its old weight."""
        for info in moved:
            back = info.parameter.data_ptr() == self._addresses.get(info)
            info.weight = self._places[info] if back else info.parameter.data
        self._bind()

    def before_update(self) -> None:
        if not self._mirrored:
            return
        for info in self._mirrored:
            place = self._vacated_place(info).copy_(info.weight)
            if not _is_aliased(info):
                info.parameter.data = info.weight = place
        self._bind()

    @property
    def mirrored(self) -> list[ParameterInfo]:
        return self._mirrored

    def after_update(self) -> None:
        for info in self._mirrored:
            info.weight.copy_(self._places[info])

    def _vacated_place(self, info: ParameterInfo) -> Tensor:
        """The script may have kept the weight that was here, and must find it unchanged."""
        place = self._places[info]
        if place.data_ptr() == self._addresses[info] and tensors_over(place) > 1:
            if not torch_compat.CAN_MOVE_STORAGE:
                raise TrainingError(
                    f"parameter '{info.name}' was given new .data while the old is still in use. "
                    "Keep a clone() of the old, or pass shard=False to fuse()."
                )
            torch_compat.move_storage(place)
        if place.data_ptr() != self._addresses[info]:
            place = self._places[info] = self._new_place(info)
        return place

    def release(self) -> None:
        """Gives the weights ordinary memory again, so that the transport's can be freed."""
        for info, address in self._addresses.items():
            if info.parameter.data_ptr() == address and not _is_aliased(info):
                with torch.inference_mode(False):
                    info.parameter.data = info.parameter.data.clone()
        if self._layout.transport:
            places = (p for i, p in self._places.items() if p.data_ptr() == self._addresses[i])
            release_arena(
                self._layout.transport.weights, (p for p in places if tensors_over(p) > 1)
            )


def _whereabouts(info: ParameterInfo) -> tuple[int, tuple[int, ...]]:
    return info.parameter.data_ptr(), info.parameter.stride()
