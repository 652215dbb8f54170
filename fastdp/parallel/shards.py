"""The value behind a sharded `.grad`: an average that no rank holds whole.

    value = pending factor * (sum of the ranks' shares, in the transport) + addend

Reading never changes the shares, so on a one-sided transport one rank may do it alone.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastdp.errors import TrainingError
from fastdp.parallel.memory import empty_as

if TYPE_CHECKING:
    from fastdp.parallel.layout import Layout, Slot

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
        self.edits = 0  # in-place operations by the script, which must be alike on every rank
        self._squares: Tensor | None = None
        self._selections: dict[tuple[int, ...], Tensor] = {}

    def round_began(self) -> None:
        self._squares = None

    def round_ended(self) -> None:
        if self.edits:
            self.layout.pending.fill_(1)
        self.edits = 0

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
        self.edits += len(cells)
        self.layout.pending[self._select(cells)] *= factor
        for cell in cells:
            for part in (cell.whole, cell.addend):
                if part is not None:
                    part.mul_(factor)


class Cell:
    """One parameter's gradient, shared by its `.grad` and that tensor's aliases."""

    __slots__ = ("addend", "edited", "refusal", "shards", "slot", "whole")

    def __init__(self, shards: Shards, slot: "Slot") -> None:
        self.shards = shards
        self.slot = slot
        # What autograd has added on this rank since the last round.
        self.addend: Tensor | None = None
        # The gathered value, once something has needed it. From then on it is the truth.
        self.whole: Tensor | None = None
        self.edited = False
        # Why the shares cannot be read, if so.
        self.refusal: str | None = None

    @property
    def is_in_shards(self) -> bool:
        return self.whole is None and self.addend is None and self.refusal is None

    def _gather(self) -> Tensor:
        if self.refusal:
            raise TrainingError(self.refusal.format(self.slot.name))
        layout = self.shards.layout
        with torch.inference_mode(False):
            whole = empty_as(self.slot.home)
        layout.engine.read_gradient(self.slot.index, whole.data_ptr(), layout.stream())
        return whole

    def value(self) -> Tensor:
        if self.whole is None:
            self.whole = self._gather()
        if self.addend is not None:
            self.whole.add_(self.addend)
            self.addend, self.edited = None, True
        return self.whole

    def assign(self, value: Tensor) -> None:
        self.whole, self.addend, self.edited = value, None, True

    def accumulate(self, gradient: Tensor) -> None:
        if self.refusal and self.whole is None:
            raise TrainingError(self.refusal.format(self.slot.name))
        if self.addend is None:
            self.addend = empty_as(self.slot.home).copy_(gradient)
        else:
            self.addend.add_(gradient)

    def can_carry(self) -> bool:
        """Whether the next round may add to the shares, which is so unless they are out of date.

        All ranks must answer alike, even if only one has read the gradient. A reader may have
        written through a view, which only a comparison can show.
        """
        if self.whole is None:
            return self.refusal is None
        if self.edited or self.refusal or not self.shards.layout.one_sided:
            return False
        # Scaling rounds the shares' factor and the gathered copy a little differently.
        limits = torch.finfo(self.whole.dtype)
        rounding = 4 * limits.eps if self.shards.edits else 0
        return torch.allclose(self.whole, self._gather(), rounding, rounding * limits.tiny, True)
