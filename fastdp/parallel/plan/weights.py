"""Keeps the engine's view of the weights in step with the script's.

A sharded weight normally lives in the transport's memory. While the script has another tensor over
a weight's own memory, moving it would leave that tensor behind. Such a weight is mirrored instead:
copied in before each update and out after it, until the other tensor is gone.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from fastdp import _C
from fastdp.errors import TrainingError
from fastdp.tensors import CAN_EVICT, empty_as, evict, tensors_over

if TYPE_CHECKING:
    from fastdp.parallel.plan.layout import Slot


def _is_aliased(slot: "Slot") -> bool:
    """Two are expected: the parameter and `home`."""
    return tensors_over(slot.home) > 2 or (slot.home.is_cpu and slot.home.is_shared())


def _whereabouts(tensors: Sequence[Tensor]) -> list[tuple[int, tuple[int, ...]]]:
    return list(zip(map(Tensor.data_ptr, tensors), map(Tensor.stride, tensors), strict=True))


class Weights:
    def __init__(
        self, slots: Sequence["Slot"], engine: _C.Engine, make_place: Callable[["Slot"], Tensor]
    ) -> None:
        """`make_place` gives a new tensor over a sharded slot's part of the transport's memory."""
        self._slots = slots
        self._engine = engine
        self._make_place = make_place
        self._reachable = [slot for slot in slots if slot.reachable]
        self._parameters = [slot.parameter for slot in self._reachable]
        self._places = {s: make_place(s) for s in slots if s.sharded and s.home.numel()}
        # As numbers, because share_memory_() changes the address of a tensor.
        self._addresses = {slot: place.data_ptr() for slot, place in self._places.items()}
        self._bind()

    def _bind(self) -> None:
        self._known = _whereabouts(self._parameters)
        self._mirrored = [s for s, at in self._addresses.items() if s.home.data_ptr() != at]
        own = {slot: slot.home.data_ptr() for slot in self._reachable} | self._addresses
        self._engine.bind_weights([own.get(slot, 0) for slot in self._slots])

    def moved(self) -> list["Slot"]:
        """Those to which the script has given other memory or strides."""
        found = _whereabouts(self._parameters)
        if found == self._known:
            return []
        return [s for s, a, b in zip(self._reachable, found, self._known, strict=True) if a != b]

    def follow(self, moved: Sequence["Slot"]) -> None:
        """Each must still fit its slot."""
        for slot in moved:
            back = slot.parameter.data_ptr() == self._addresses.get(slot)
            slot.home = self._places[slot] if back else slot.parameter.data
        self._bind()

    def before_update(self) -> None:
        if not self._mirrored:
            return
        for slot in self._mirrored:
            place = self._vacated_place(slot).copy_(slot.home)
            if not _is_aliased(slot):
                slot.parameter.data = slot.home = place
        self._bind()

    def after_update(self) -> None:
        for slot in self._mirrored:
            slot.home.copy_(self._places[slot])

    def _vacated_place(self, slot: "Slot") -> Tensor:
        """The script may have kept the weight that was here, and must find it unchanged."""
        place = self._places[slot]
        if place.data_ptr() == self._addresses[slot] and tensors_over(place) > 1:
            if not CAN_EVICT:
                raise TrainingError(
                    f"parameter '{slot.name}' was given new .data while the old is still in use. "
                    "Keep a clone() of the old, or pass shard=False to fuse()."
                )
            evict(place)
        if place.data_ptr() != self._addresses[slot]:
            place = self._places[slot] = self._make_place(slot)
        return place

    def release(self) -> None:
        """Gives the weights ordinary memory again, unless that would leave an alias behind."""
        for slot, address in self._addresses.items():
            if slot.parameter.data_ptr() == address and not _is_aliased(slot):
                slot.parameter.data = empty_as(slot.home).copy_(slot.home)
