"""The value behind a sharded `.grad`: an average that no rank holds whole.

    value = pending factor * (sum of the ranks' shares, in the transport) + addend

Reading never changes the shares, so on a one-sided transport one rank may do it alone.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastdp.errors import TrainingError
from fastdp.tensors import empty_as, flat

if TYPE_CHECKING:
    from fastdp.parallel.plan.layout import Layout, Slot

OVERWRITTEN = (
    "this tensor was the .grad of '{}' in an earlier backward pass, and has been overwritten. "
    "Keep p.grad.clone() instead, or pass shard=False to fuse()."
)
CONSUMED = (
    "the gradient of '{}' was used up during backward, because of overlap=\"update\". Call "
    'zero_grad() after each step. To read, clip or unscale gradients, pass overlap="reduce".'
)


class Shards:
    """What concerns all the sharded gradients of one round."""

    def __init__(self, layout: "Layout") -> None:
        self.layout = layout
        self._scaled = False
        self._squares: Tensor | None = None
        self._selections: dict[tuple[int, ...], Tensor] = {}

    def round_began(self) -> None:
        self._squares = None

    def round_ended(self) -> None:
        if self._scaled:
            self.layout.pending.fill_(1)
        self._scaled = False

    def _select(self, cells: Sequence["Cell"]) -> Tensor:
        """Cached, because sending indices to a GPU makes the host wait."""
        key = tuple(cell.slot.index for cell in cells)
        if key not in self._selections:
            if len(self._selections) > 2 * len(self.layout.slots) + 16:
                self._selections.clear()
            with torch.inference_mode(False):
                self._selections[key] = torch.tensor(key, device=self.layout.pending.device)
        return self._selections[key]

    def norms(self, cells: Sequence["Cell"]) -> Tensor:
        """Their 2-norms, in float64. Each is finite exactly when all its elements are."""
        layout = self.layout
        if self._squares is None:
            table = layout.pending.new_empty(
                layout.ranks.size, len(layout.slots), dtype=torch.double
            )
            layout.engine.sum_squares(table.data_ptr(), layout.stream())
            self._squares = table.sum(0)
        return (self._squares.sqrt() * layout.pending.abs())[self._select(cells)]

    def scale(self, cells: Sequence["Cell"], factor: Tensor | float) -> None:
        if len(set(cells)) < len(cells):  # one that is listed twice is scaled twice
            for cell in cells:
                self.scale([cell], factor)
            return
        # A copy that was only read must stay just what a rank that reads later would get.
        read = {cell for cell in cells if cell.whole is not None and cell.shares_are_current()}
        self._scaled = True
        self.layout.pending[self._select(cells)] *= factor
        for cell in cells:
            if cell.addend is not None:
                cell.addend.mul_(factor)
            if cell in read:
                cell.refresh()
            elif cell.whole is not None:
                cell.whole.mul_(factor)


class Cell:
    """One parameter's gradient, shared by its `.grad` and that tensor's aliases."""

    __slots__ = ("addend", "edited", "refusal", "shards", "slot", "whole")

    def __init__(self, shards: Shards, slot: "Slot") -> None:
        self.shards = shards
        self.slot = slot
        # What autograd has added on this rank since the last round.
        self.addend: Tensor | None = None
        # The gathered value, once something has needed it. The script may write to it.
        self.whole: Tensor | None = None
        self.edited = False
        # Why the shares cannot be read, if so.
        self.refusal: str | None = None

    def shares_are_current(self) -> bool:
        """Whether the shares and the addend still give the value.

        All ranks must answer alike, even if only one has read the gradient. A reader may have
        written through a view, which only a comparison can show.
        """
        if self.whole is None or self.refusal:
            return self.refusal is None
        if not self.edited and self.shards.layout.one_sided:
            found, expected = (flat(t).view(torch.uint8) for t in (self.whole, self._gather()))
            self.edited = not torch.equal(found, expected)
            return not self.edited
        return False

    def is_in_shards(self) -> bool:
        if self.whole is None:  # as a rule, and this runs for every parameter
            return self.addend is None and self.refusal is None
        return self.addend is None and self.shares_are_current()

    def _gather(self, into: Tensor | None = None) -> Tensor:
        if self.refusal:
            raise TrainingError(self.refusal.format(self.slot.name))
        layout = self.shards.layout
        with torch.inference_mode(False):
            whole = empty_as(self.slot.home) if into is None else into
        layout.engine.read_gradient(self.slot.index, whole.data_ptr(), layout.stream())
        return whole if self.addend is None else whole.add_(self.addend)

    def refresh(self) -> None:
        self._gather(into=self.whole)

    def value(self) -> Tensor:
        if self.whole is None:
            self.whole = self._gather()
        return self.whole

    def assign(self, value: Tensor) -> None:
        self.whole, self.addend, self.edited = value, None, True

    def accumulate(self, gradient: Tensor) -> None:
        if not self.shares_are_current():
            self.value().add_(gradient)
            return
        if self.addend is None:
            self.addend = empty_as(self.slot.home).copy_(gradient)
        else:
            self.addend.add_(gradient)
        if self.whole is not None:
            self.refresh()
