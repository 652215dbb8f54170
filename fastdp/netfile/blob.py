"""A blob as Python code sees it in Caffe: two NumPy arrays, `data` and `diff`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdp.errors import InputError

Array = np.ndarray[Any, Any]


class Shaped:
    """Caffe's names for the size of a blob."""

    shape: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    num = property(lambda self: (*self.shape, 1)[0])
    channels = property(lambda self: (*self.shape, 1, 1)[1])
    height = property(lambda self: (*self.shape, 1, 1, 1)[2])
    width = property(lambda self: (*self.shape, 1, 1, 1, 1)[3])


class Mirror:
    """A tensor, until someone asks for it as an array. From then on, that same array."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._tensor: Tensor | None = None
        self._array: Array | None = None

    @property
    def is_set(self) -> bool:
        return self._tensor is not None or self._array is not None

    def array(self) -> Array:
        if self._array is None:
            self._array = np.zeros(self._shape, np.float32)
            if self._tensor is not None:
                self.set(self._tensor)
        return self._array

    def set(self, tensor: Tensor) -> None:
        if self._array is None:
            self._tensor = tensor.detach()
        else:
            torch.from_numpy(self._array).copy_(tensor.detach())
            self._tensor = None

    def tensor(self, device: torch.device | str = "cpu") -> Tensor:
        """Later writes to the array leave the result as it is."""
        if self._array is None and self._tensor is not None:
            return self._tensor.to(device)
        return torch.from_numpy(self.array()).to(device, copy=True)


class Blob(Shaped):
    def __init__(self, shape: Sequence[int] = ()) -> None:
        self.shape = tuple(shape)
        self.values, self.gradient = Mirror(self.shape), Mirror(self.shape)

    @property
    def data(self) -> Array:
        return self.values.array()

    @property
    def diff(self) -> Array:
        return self.gradient.array()

    def reshape(self, *shape: int) -> None:
        """As in Caffe, the values stay if their number does."""
        shape = tuple(map(operator.index, shape))
        if min(shape, default=0) < 0:
            raise InputError(f"A blob cannot have the shape {list(shape)}.")
        if shape != self.shape:
            kept = self.values.tensor() if math.prod(shape) == self.count else None
            self.shape, self.values, self.gradient = shape, Mirror(shape), Mirror(shape)
            if kept is not None:
                self.values.set(kept.reshape(shape))

    def hold(self, tensor: Tensor) -> None:
        """Takes the tensor's shape and values."""
        self.reshape(*tensor.shape)
        self.values.set(tensor)
