"""The value behind a sharded `.grad`: a mean that no rank holds whole.

    value = pending factor * the ranks' pieces + what autograd has added on this rank since

Nothing here may own a parameter: its `.grad` owns this, where the garbage collector cannot see.
"""

import weakref
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from fastdp import _C
from fastdp.errors import TrainingError
from fastdp.parallel.parameters import ParameterInfo
from fastdp.parallel.sharding.tensor import ShardedTensor, ShardedValue, Shards
from fastdp.tensors import bytes_of, conformed, empty_as

OVERWRITTEN = (
    "this tensor was {} in an earlier backward pass, and has been overwritten. Keep "
    "p.grad.clone() instead, or pass shard=False."
)
CONSUMED = (
    '{} was used up during backward, because of overlap="update". Call zero_grad() after each '
    'step. To read, clip or unscale gradients, pass overlap="reduce".'
)

_index_of = attrgetter("index")


class GradientShards(Shards):
    """Those of one plan."""

    def __init__(self, engine: _C.Engine, factors: Tensor, ranks: int) -> None:
        super().__init__(factors.device)
        self.engine = engine
        # By parameter: what its pieces are still to be multiplied by. The kernels read it.
        self.factors = factors
        # The parameters whose value is not just in the shards. Only these cost Python time.
        self.touched: set[int] = set()
        # The ids of the values that stand for the current pieces.
        self.current: set[int] = set()
        self._ranks = ranks
        self._is_scaled = False
        self._squares: Tensor | None = None
        self._selections: dict[tuple[int, ...], Tensor] = {}

    def before_change(self) -> None:
        self._squares = None
        super().before_change()

    def reduction_ended(self) -> None:
        if self._is_scaled:
            self.factors.fill_(1)
        self._is_scaled, self._squares = False, None

    def are_untouched(self, values: Sequence[ShardedValue | None]) -> bool:
        return self.current.issuperset(map(id, values)) and self.touched.isdisjoint(
            map(_index_of, values)
        )

    def indices(self, key: tuple[int, ...]) -> Tensor:
        """Cached, because sending indices to a GPU makes the host wait."""
        if key not in self._selections:
            if len(self._selections) > 2 * len(self.factors) + 16:
                self._selections.clear()
            with torch.inference_mode(False):
                self._selections[key] = torch.tensor(key, device=self.factors.device)
        return self._selections[key]

    def norms(self, values: Sequence["GradientValue"]) -> Tensor:
        """Their 2-norms, in float64. Each is finite exactly when all its elements are."""
        if self._squares is None or self.engine.in_backward:  # where the engine refuses
            (self._squares,) = self._sum_squares(of_weights=False)
        norms = self._squares.sqrt() * self.factors.abs()
        return norms[self.indices(tuple(map(_index_of, values)))]

    def weight_norms(self) -> Tensor:
        """By parameter, for the sharded ones. The same exchange brings the gradients' too."""
        self._squares, squares = self._sum_squares(of_weights=True)
        return squares.sqrt().float()

    def _sum_squares(self, of_weights: bool) -> tuple[Tensor, ...]:
        shape = self._ranks, 1 + of_weights, len(self.factors)
        table = self.factors.new_empty(shape, dtype=torch.double)
        self.engine.sum_squares(table.data_ptr(), self.stream(), of_weights)
        return table.sum(0).unbind()

    def scale(self, values: Sequence["GradientValue"], factor: Tensor | float) -> None:
        """Local. The ranks compare their factors in the step."""
        if len(set(values)) < len(values):  # one that is listed twice is scaled twice
            for value in values:
                self.scale([value], factor)
            return
        self.forget_copies()
        self._is_scaled = True
        self.factors[self.indices(tuple(map(_index_of, values)))] *= factor
        for value in values if self.touched else ():
            if value.addend is not None:
                value.addend.mul_(factor)


class GradientValue(ShardedValue):
    shards: GradientShards

    def __init__(
        self, shards: GradientShards, info: ParameterInfo, start: int, error: str | None = None
    ) -> None:
        """`start` is that of this rank's piece."""
        super().__init__(shards, f"the gradient of '{info.name}'", info.like, info.device)
        self.index, self._start, self.info = info.index, start, weakref.ref(info)
        # False once it has been zeroed or replaced, so that the addend is all of it.
        self.has_pieces = True
        self.addend: Tensor | None = None
        self._sent: weakref.ref[Tensor] | None = None
        # Why the pieces cannot be read, if so.
        self.error = error
        if error is None:
            shards.current.add(id(self))

    @property
    def is_in_shards(self) -> bool:
        return self.has_pieces and self.addend is None and self.error is None

    def _touch(self) -> None:
        if self.error is None:
            self.shards.touched.add(self.index)

    def reset(self) -> None:
        """It is the mean of the latest reduction."""
        self.has_pieces, self.addend, self._sent = True, None, None

    def expire(self) -> None:
        """The pieces are about to be overwritten."""
        self.error = OVERWRITTEN
        self.shards.current.discard(id(self))

    def read(self, device: torch.device | None = None) -> Tensor:
        """Collective, unless the transport is one-sided."""
        if not self.has_pieces:
            addend = self.addend
            return (self._empty().zero_() if addend is None else addend).to(device or self.device)
        if self.error:
            raise TrainingError(self.error.format(self.name))
        whole = self._empty()
        self.shards.engine.read_gradient(self.index, whole.data_ptr(), self.shards.stream())
        return (whole if self.addend is None else whole.add_(self.addend)).to(device or self.device)

    def _empty(self) -> Tensor:
        return empty_as(self.like, device=self.device)

    def _stored_piece(self) -> Tensor:
        memory = self.shards.engine.gradient_piece(self.index)
        if not memory.bytes:
            return torch.empty(0, dtype=self.like.dtype, device=self.device)
        with torch.inference_mode(False):
            return bytes_of(memory).view(self.like.dtype)

    def copy_of_own_piece(self) -> Tensor:
        return self._stored_piece() * self.shards.factors[self.index]

    def own_piece(self) -> tuple[int, Tensor]:
        piece, factor = self._stored_piece(), self.shards.factors[self.index]
        piece.mul_(factor)
        factor.fill_(1)
        return self._start, piece

    def write(self, tensor: Tensor) -> None:
        if self.is_in_shards:
            super().write(tensor)
        else:
            self.keep_whole(tensor)

    def keep_whole(self, whole: Tensor | None) -> None:
        """From now on it is this tensor. None stands for zeros."""
        self.has_pieces, self.addend = False, whole
        self._touch()

    def assign(self, tensor: Tensor) -> None:
        """Module.to() comes here with another dtype or device, which no view can take on."""
        info = self.info()
        if info and getattr(info.parameter.grad, "sharded_value", None) is self:
            info.parameter.grad = tensor
        fits = (tensor.dtype, tensor.shape) == (self.like.dtype, self.like.shape)
        if fits and self.error is not CONSUMED:
            self.keep_whole(conformed(tensor, self.like, device=self.device))

    def lend(self) -> Tensor:
        if self.is_in_shards:
            return super().lend()
        self.keep_whole(whole := self.read())
        return whole

    def accumulate(self, gradient: Tensor) -> None:
        if self.has_pieces and self.error:
            raise TrainingError(self.error.format(self.name))
        if self.addend is None and self._sent:  # a second gradient, before the first has left
            self.addend = self._sent()
        if self.addend is None:
            self.addend = self._empty().copy_(gradient)
        else:
            self.addend.add_(gradient)
        self._touch()

    def take_addend(self) -> Tensor | None:
        """For the reduction, which frees it as soon as it has been packed."""
        addend, self.addend = self.addend, None
        if addend is not None:
            self._sent = weakref.ref(addend)
        return self._sent() if self._sent else None


def is_consumed(grad: Tensor | None) -> bool:
    value = grad.sharded_value if type(grad) is ShardedTensor else None
    return isinstance(value, GradientValue) and value.error is CONSUMED
