"""Unsharded gradients that stay in the bucket in which a collective library averaged them.

That saves copying them back, and the memory of a second set. Unlike DDP's bucket views, one that
the script still holds is given memory of its own before the next round overwrites the bucket.
"""

import torch
from torch import Tensor

from fastdp.parallel.plan.layout import Layout, Slot
from fastdp.tensors import CAN_EVICT, evict, references, tensors_over


class BucketViews:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._arena = layout.transport.averages if layout.transport and CAN_EVICT else None
        self.of: dict[Slot, Tensor] = {}
        self._addresses: dict[Slot, int] = {}
        self._unheld = 0
        if self._arena is not None:
            layout.engine.leave_averages_in_place()
            for slot in layout.averaged:
                if not slot.sharded:
                    self._renew(slot)

    def _renew(self, slot: Slot) -> None:
        assert self._arena is not None
        placement = self._layout.placements[slot.index]
        start = self._layout.buckets[placement.bucket].gradient_offset
        with torch.inference_mode(False):
            self.of[slot] = slot.tensor_in(self._arena, start, placement)
        self._addresses[slot] = self.of[slot].data_ptr()
        self._unheld = references(self.of, slot)

    def vacate(self) -> None:
        """Before a round. A view that is still `.grad` goes on accumulating, as under DDP."""
        views = self.of
        for slot, address in self._addresses.items():
            if views[slot].data_ptr() != address or not slot.fits(views[slot]):
                self._renew(slot)  # the script has given it other `.data`
            elif slot.parameter.grad is not views[slot] and (
                references(views, slot) > self._unheld or tensors_over(views[slot]) > 1
            ):
                evict(views[slot])
                self._renew(slot)
