"""One round of averaging: lends each `.grad` to the engine, and puts the result in its place."""

import functools
import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fastdp import _C
from fastdp.parallel.gradients.sharded_grad import ShardedGrad, is_consumed, whole
from fastdp.parallel.gradients.shards import CONSUMED, OVERWRITTEN, Cell, Shards
from fastdp.parallel.gradients.views import BucketViews
from fastdp.parallel.plan.layout import Layout, Slot
from fastdp.tensors import empty_as, references, tensors_over

# A parameter whose gradient is ready, and the stream that made it.
Arrival = tuple[Slot, int]

_NO_STEP = _C.Step(0, [], [])
_NOTHING, _GRADIENT, _SPARSE = (
    _C.Offer.NOTHING.value,
    _C.Offer.GRADIENT.value,
    _C.Offer.SPARSE.value,
)


def _references(parameter: Tensor) -> int:
    """To a plain `.grad` and its memory. Only a change in the number means anything."""
    grad = parameter.grad
    return sys.getrefcount(grad) + int(grad._use_count()) + tensors_over(grad)  # type: ignore[arg-type, union-attr]


@functools.cache
def _references_when_unheld() -> int:
    parameter = torch.zeros(1, device="cpu")
    parameter.grad = torch.zeros(1, device="cpu")
    return _references(parameter)


class Rounds:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.shards = Shards(layout)
        self.active = False
        self._engine = layout.engine
        self._stream = layout.stream
        self._in_bucket = [[layout.slots[i] for i in b.parameters] for b in layout.buckets]
        # A GPU reads what it was lent later, on its side stream.
        self._done_when_sent = layout.backend.device.type == "cpu"
        # Each sharded parameter's `.grad`, reused from round to round.
        self._grads: dict[int, ShardedGrad] = {}
        self._unheld = 0
        for slot in layout.sharded:
            self._renew(slot)
        self._views = BucketViews(layout)
        # In one order on every rank: those whose result replaces the tensor that autograd made.
        self._replaced = dict.fromkeys([*layout.sharded, *self._views.of])
        # Plain gradients of theirs that the script holds, or has views of.
        self._held: dict[Slot, Tensor] = {}
        # This round's: the tensors lent so far, by parameter; None for one that had nothing.
        self._lent: dict[int, Tensor | None] = {}
        self._settled = 0
        self._consumed: Collection[int] = ()

    def _renew(self, slot: Slot) -> None:
        """Leaves the old tensor to whoever still holds it."""
        if slot.index in self._grads:
            self._grads[slot.index].cell.refusal = OVERWRITTEN
        self._grads[slot.index] = ShardedGrad.make(Cell(self.shards, slot))
        self._unheld = references(self._grads, slot.index)

    def own_cell(self, slot: Slot, grad: Tensor | None) -> Cell | None:
        """The cell behind `grad`, if that is the latest result for this very parameter."""
        if type(grad) is ShardedGrad and slot.sharded and grad.cell is self._grads[slot.index].cell:
            return grad.cell
        return None

    def note_held_gradients(self) -> None:
        """Before backward. These must get the average written into them, as under DDP."""
        self._held = {}
        for slot in [s for s in self._replaced if type(s.parameter.grad) is Tensor]:
            parameter: Any = slot.parameter  # a name for its gradient would be one more reference
            if parameter.grad is self._views.of.get(slot):
                continue
            ours = slot.sharded and self._grads[slot.index].cell.whole is parameter.grad
            unheld = _references_when_unheld() + ours
            if slot.fits(parameter.grad) and _references(parameter) > unheld:
                self._held[slot] = parameter.grad

    def has_assigned_gradients(self) -> bool:
        """An owner would read only its part of a tensor that the script put in a sharded `.grad`.

        The ranks' tensors may differ, so such gradients are averaged first.
        """
        own = self._grads
        for slot in [s for s in self.layout.sharded if s.parameter.grad is not own[s.index]]:
            grad = slot.parameter.grad
            ours = grad is self._held.get(slot) or self.own_cell(slot, grad) or is_consumed(grad)
            if grad is not None and not ours:
                return True
        return False

    def begin(
        self, overlap: _C.Overlap, step: _C.Step = _NO_STEP, consumed: Collection[int] = ()
    ) -> None:
        """With Overlap.UPDATE, `step` updates the parameters whose indices are `consumed`."""
        carried, continued = [], set()
        for slot in self.layout.averaged:
            grad = slot.parameter.grad
            if grad is None:
                continue
            if type(grad) is ShardedGrad:
                cell = self.own_cell(slot, grad)
                if cell and cell.shares_are_current():
                    carried.append(slot.index)
                    continued.add(slot.index)
                    cell.whole = None
                    continue
                grad = slot.parameter.grad = grad.cell.value()
            # Under DDP this would be the same tensor as before, so whoever holds ours may keep it.
            if slot.sharded and grad is self._grads[slot.index].cell.whole:
                continued.add(slot.index)
        self._held = {
            slot: grad for slot, grad in self._held.items() if slot.parameter.grad is grad
        }
        grads, unheld = self._grads, self._unheld
        for slot in self.layout.sharded:
            index = slot.index
            if index not in continued and references(grads, index) > unheld:
                self._renew(slot)
            cell = grads[index].cell
            if cell.whole is not None or (cell.addend is not None and index not in continued):
                cell.whole = self._held.get(slot)
                cell.addend, cell.edited = None, cell.whole is not None
        grad = None  # not a holder
        self._views.vacate()

        self._engine.begin_backward(overlap, carried, step)
        self.shards.round_began()
        self.active, self._settled, self._consumed = True, 0, consumed
        # No hook will fire for a frozen parameter, so it must not hold up its bucket.
        self._offer_now([slot for slot in self.layout.averaged if not slot.parameter.requires_grad])

    def missing(self) -> list[int]:
        """For each bucket, how many parameters have not been offered."""
        lent = self._lent
        return [sum([slot.index not in lent for slot in slots]) for slots in self._in_bucket]

    def _offer_now(self, slots: list[Slot]) -> None:
        stream = self._stream()
        self.offer([(slot, stream) for slot in slots])

    def offer(self, arrivals: list[Arrival]) -> None:
        offers = []
        for slot, stream in arrivals:
            grad = slot.parameter.grad
            if type(grad) is ShardedGrad:
                grad = grad.cell.addend
            if grad is None:
                offers.append((slot.index, _NOTHING, 0, stream))
            elif slot.fits(grad):
                offers.append((slot.index, _GRADIENT, grad.data_ptr(), stream))
            elif grad.is_sparse:  # the engine refuses it, on every rank
                offers.append((slot.index, _SPARSE, 0, stream))
            else:
                grad = slot.parameter.grad = slot.conform(grad)
                offers.append((slot.index, _GRADIENT, grad.data_ptr(), self._stream()))
            if grad is not None and grad.requires_grad and slot in self._views.of:
                self._held[slot] = grad  # create_graph=True: the script needs this very tensor
            self._lent[slot.index] = grad
        sent = self._engine.offer(offers)
        if sent > self._settled and self._done_when_sent:
            self._settle(sent)

    def _settle(self, buckets: int) -> None:
        """Frees packed gradients at once, so the next layer's can reuse memory that is in cache."""
        replaced, held, consumed = self._replaced, self._held, self._consumed
        for slots in self._in_bucket[self._settled : buckets]:
            for slot in slots:
                packed = (slot in replaced and slot not in held) or slot.index in consumed
                if packed and slot.parameter.grad is not None:
                    self._lent[slot.index] = None
                    self._place_result(slot)
        self._settled = buckets

    def _place_result(self, slot: Slot) -> None:
        if slot.index in self._consumed:
            cell = Cell(self.shards, slot)
            cell.refusal = CONSUMED
            slot.parameter.grad = ShardedGrad.make(cell)
        elif slot.sharded:
            grad = slot.parameter.grad = self._grads[slot.index]
            grad.cell.addend = None
        elif slot in self._views.of:
            slot.parameter.grad = self._views.of[slot]
        else:
            average = slot.parameter.grad = empty_as(slot.home)
            self._engine.read_gradient(slot.index, average.data_ptr(), self._stream())

    def finish(self) -> None:
        if len(self._lent) < len(self.layout.averaged):
            self._offer_now([slot for slot in self.layout.averaged if slot.index not in self._lent])
        used_elsewhere = self._engine.finish_backward(self._stream())
        self.active = False
        self._settle(len(self._in_bucket))
        self._lent.clear()
        for index in used_elsewhere:
            self._place_result(self.layout.slots[index])
        self.shards.round_ended()
        for slot, grad in self._held.items():
            if slot.index not in self._consumed:
                self._engine.read_gradient(slot.index, grad.data_ptr(), self._stream())

    def release_gradients(self) -> None:
        """Makes every `.grad` a plain tensor. Collective unless the transport is one-sided."""
        for slot in self.layout.averaged:
            grad = slot.parameter.grad
            if isinstance(grad, ShardedGrad):
                lost = grad.cell.refusal and grad.cell.whole is None
                slot.parameter.grad = None if lost else whole(grad).to(slot.parameter)
