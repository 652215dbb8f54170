"""The `diff` of a net's weights: what passes by hand add up, and the solver's gradients."""

import numpy as np
import torch
from torch import Tensor

from fastdp.netfile import host_arrays
from fastdp.netfile.blob import Array


class Diffs:
    """A weight has a tensor here only once someone needs it, so a plain step costs nothing more."""

    def __init__(self) -> None:
        self._sums: dict[Tensor, Tensor] = {}
        # While the diffs show the solver's gradients: a copy of each, to tell what a script wrote.
        self._shown: dict[Tensor, Tensor] | None = None
        # While autograd is writing `.grad`, a script can look but not write.
        self.is_locked = False

    def __bool__(self) -> bool:
        return bool(self._sums)

    def array(self, weight: Tensor) -> Array:
        if not self.is_locked:
            return host_arrays.array(self.tensor(weight))
        array = np.zeros(tuple(weight.shape), np.float32)
        if weight.grad is not None:
            torch.from_numpy(array).copy_(weight.grad)
        array.flags.writeable = False
        return array

    def tensor(self, weight: Tensor) -> Tensor:
        if (total := self._sums.get(weight)) is None:
            total = torch.zeros(weight.shape, dtype=torch.float32, device=weight.device)
            self._sums[weight] = total
            self._show(weight)
        elif total.device != weight.device:
            total.data = total.to(weight.device)
        return total

    def clear(self) -> None:
        host_arrays.push()
        self._shown = None
        self._sums = {w: x.zero_() for w, x in self._sums.items() if host_arrays.is_held(x)}
        host_arrays.sync()

    def show_gradients(self) -> None:
        """From now on each diff is the weight's `.grad`."""
        self.clear()
        self._shown = {}
        for weight in self._sums:
            self._show(weight)

    def drop_gradients(self) -> None:
        """Of the solver's gradients, only what a script wrote over them stays."""
        for weight, shown in (self._shown or {}).items():
            self._sums[weight].masked_fill_(self._sums[weight] == shown, 0)
        self._shown = None

    def write_to_gradients(self) -> None:
        """Passes on what a script has changed since `show_gradients`."""
        for weight, shown in (self._shown or {}).items():
            if not self._sums[weight].equal(shown):
                weight.grad = torch.empty_like(weight).copy_(shown.copy_(self._sums[weight]))

    def add_to_gradients(self, factor: float) -> None:
        for weight, total in self._sums.items():
            if weight.grad is not None and total.any():
                weight.grad = torch.empty_like(weight).copy_(weight.grad).add_(total, alpha=factor)

    def _show(self, weight: Tensor) -> None:
        if self._shown is not None and weight.grad is not None:
            self._shown[weight] = self._sums[weight].copy_(weight.grad).clone()
