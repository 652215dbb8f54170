"""The value behind a sharded `.grad`: an average that no rank holds whole.

    value = pending factor * (the sum of the ranks' shares, in the transport) + addend

Reading never changes the shares, so on a one-sided transport one rank may do it alone.
"""

import sys
from collections.abc import Callable, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from fastdp import torch_compat
from fastdp.errors import TrainingError
from fastdp.parallel.plan.aliases import tensors_over
from fastdp.parallel.plan.layout import Layout
from fastdp.parallel.plan.parameters import ParameterInfo
from fastdp.tensors import conformed, empty_as, flat, norms_of

OVERWRITTEN = (
    "this tensor was the .grad of '{}' in an earlier backward pass, and has been overwritten. "
    "Keep p.grad.clone() instead, or pass shard=False to fuse()."
)
CONSUMED = (
    "the gradient of '{}' was used up during backward, because of overlap=\"update\". Call "
    'zero_grad() after each step. To read, clip or unscale gradients, pass overlap="reduce".'
)

_index_of = attrgetter("info.index")


def read_average(layout: Layout, info: ParameterInfo, into: Tensor | None = None) -> Tensor:
    """The whole average from the latest reduction. Collective if sharded and not one-sided."""
    with torch.inference_mode(False):
        average = into if into is not None and info.fits(into) else empty_as(info.weight)
    layout.engine.read_gradient(info.index, average.data_ptr(), layout.stream())
    if into is None or into is average:
        return average
    into.data.copy_(average)
    return into


class GradientShards:
    """What concerns all the sharded gradients of one plan."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        # The parameters whose value has more to it than its shares. Only these cost Python time.
        self.touched: set[int] = set()
        # The ids of the values that stand for the current shares.
        self.current: set[int] = set()
        # An update that is still queued on a GPU has yet to read the pending factors.
        self.before_scaling: Callable[[], object] = int
        self._scaled = False
        self._squares: Tensor | None = None
        self._selections: dict[tuple[int, ...], Tensor] = {}

    def reduction_ended(self) -> None:
        if self._scaled:
            self.layout.pending.fill_(1)
        self._scaled, self._squares = False, None

    def are_untouched(self, values: Sequence["ShardedValue | None"]) -> bool:
        return self.current.issuperset(map(id, values)) and self.touched.isdisjoint(
            map(_index_of, values)
        )

    def _select(self, values: Sequence["ShardedValue"]) -> Tensor:
        return self._indices(tuple(map(_index_of, values)))

    def _indices(self, key: tuple[int, ...]) -> Tensor:
        """Cached, because sending indices to a GPU makes the host wait."""
        if key not in self._selections:
            if len(self._selections) > 2 * len(self.layout.parameters) + 16:
                self._selections.clear()
            with torch.inference_mode(False):
                self._selections[key] = torch.tensor(key, device=self.layout.pending.device)
        return self._selections[key]

    def norms(self, values: Sequence["ShardedValue"]) -> Tensor:
        """Their 2-norms, in float64. Each is finite exactly when all its elements are."""
        layout = self.layout
        if self._squares is None or layout.engine.in_backward:  # where the engine refuses
            (self._squares,) = self._sum_squares(of_weights=False)
        return (self._squares.sqrt() * layout.pending.abs())[self._select(values)]

    def weight_norms(self, infos: Sequence[ParameterInfo]) -> Tensor:
        """Their 2-norms, in fp32. The same exchange brings those of the gradients, for later."""
        if not self.layout.sharded:
            return norms_of([info.weight for info in infos])
        self._squares, squares = self._sum_squares(of_weights=True)
        norms = squares.sqrt().float()
        if whole := [info for info in infos if not info.sharded]:
            norms[self._indices(tuple(i.index for i in whole))] = norms_of(
                [i.weight for i in whole]
            )
        return norms[self._indices(tuple(info.index for info in infos))]

    def _sum_squares(self, of_weights: bool) -> tuple[Tensor, ...]:
        layout = self.layout
        shape = layout.ranks.size, 1 + of_weights, len(layout.parameters)
        table = layout.pending.new_empty(shape, dtype=torch.double)
        layout.engine.sum_squares(table.data_ptr(), layout.stream(), of_weights)
        return table.sum(0).unbind()

    def scale(self, values: Sequence["ShardedValue"], factor: Tensor | float) -> None:
        if len(set(values)) < len(values):  # one that is listed twice is scaled twice
            for value in values:
                self.scale([value], factor)
            return
        touched = [v for v in values if v.info.index in self.touched] if self.touched else []
        # A copy that was only read must stay just what a rank that reads later would get.
        read = {value for value in touched if value.whole is not None and value.is_current()}
        self._scaled = True
        self.before_scaling()
        self.layout.pending[self._select(values)] *= factor
        for value in touched:
            if value.addend is not None:
                value.addend.mul_(factor)
            if value in read:
                value.gather(into=value.whole)
            elif value.whole is not None:
                value.whole.mul_(factor)


class ShardedValue:
    """One parameter's gradient, shared by its `.grad` and that tensor's aliases."""

    __slots__ = ("addend", "edited", "error", "info", "shards", "whole")

    def __init__(self, shards: GradientShards, info: ParameterInfo, error: str | None = None):
        self.shards = shards
        self.info = info
        # What autograd has added on this rank since the last reduction.
        self.addend: Tensor | None = None
        # The gathered value, once something has needed it. The script may write to it.
        self.whole: Tensor | None = None
        self.edited = False
        # Why the shares cannot be read, if so.
        self.error = error
        if error is None:
            shards.current.add(id(self))

    def expire(self) -> None:
        """The shares are about to be overwritten. A copy that was gathered stays readable."""
        self.error = OVERWRITTEN
        self.shards.current.discard(id(self))

    def reset(self, whole: Tensor | None = None, edited: bool = False) -> None:
        self.whole, self.addend, self.edited = whole, None, edited
        if whole is not None:
            self._touch()

    def assign(self, tensor: Tensor) -> None:
        self.reset(tensor, edited=True)

    def _touch(self) -> None:
        if self.error is None:
            self.shards.touched.add(self.info.index)

    def is_current(self) -> bool:
        """Whether the shares and the addend still give the value.

        All ranks must answer alike, even if only one has read the gradient. A reader may have
        written through a view, which only a comparison can show.
        """
        if self.whole is None or self.error:
            return self.error is None
        if self.edited or not self.shards.layout.one_sided:
            return False
        found = conformed(self.whole.detach(), self.info.weight)
        self.edited = not torch.equal(*(flat(t).view(torch.uint8) for t in (found, self.gather())))
        return not self.edited

    def is_in_shards(self) -> bool:
        return self.addend is None and self.is_current()

    def whole_is_aliased(self) -> bool:
        """Whether the script can reach the gathered copy in some other way than through `.grad`."""
        return self.whole is not None and (
            sys.getrefcount(self.whole) > 2  # the attribute, and the argument
            or torch_compat.tensor_use_count(self.whole) > 1
            or tensors_over(self.whole) > 1
        )

    def gather(self, into: Tensor | None = None) -> Tensor:
        if self.error:
            raise TrainingError(self.error.format(self.info.name))
        whole = read_average(self.shards.layout, self.info, into)
        return whole if self.addend is None else whole.add_(self.addend)

    def gathered(self) -> Tensor:
        if self.whole is None:
            self.whole = self.gather()
            self._touch()
        return self.whole

    def accumulate(self, gradient: Tensor) -> None:
        if not self.is_current():
            self.gathered().add_(gradient)
            return
        self._touch()
        if self.addend is None:
            self.addend = empty_as(self.info.weight).copy_(gradient)
        else:
            self.addend.add_(gradient)
        if self.whole is not None:
            self.gather(into=self.whole)
