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
    """A tensor, until someone asks for it as an array. From then on, that same array counts."""

    # What it holds until it is set.
    _fill = 0.0
    # Whether writes to the array may go into the tensor, which then belongs to no other blob.
    _owns_tensor = False

    def __init__(self, shape: tuple[int, ...], fill: float = 0.0) -> None:
        self._shape, self._fill = shape, fill
        self._tensor: Tensor | None = None
        self._array: Array | None = None

    @property
    def is_set(self) -> bool:
        return self._tensor is not None or self._array is not None

    @property
    def is_fetched(self) -> bool:
        return self._array is not None

    def array(self) -> Array:
        if self._array is None:
            self._array = np.full(self._shape, self._fill, np.float32)
            if self._tensor is not None:
                torch.from_numpy(self._array).copy_(self._tensor)
        return self._array

    def set(self, tensor: Tensor, is_own: bool = False) -> None:
        self._tensor, self._owns_tensor = tensor.detach(), is_own
        if self._array is not None:
            torch.from_numpy(self._array).copy_(self._tensor)

    def use(self, array: Array) -> None:
        self._array, self._tensor = array, None

    def tensor(self, device: torch.device | str = "cpu") -> Tensor:
        """Later writes to the array leave the result as it is."""
        if self._array is not None:
            return torch.from_numpy(self._array).to(device, copy=True)
        if self._tensor is None:
            return torch.full(self._shape, self._fill, dtype=torch.float32, device=device)
        return self._tensor.to(device, copy=self._owns_tensor)

    def memory(self, device: torch.device) -> Tensor:
        """The same tensor until the next `set`, and up to date with the array after each call.

        So a layer that has kept it for its backward pass sees what a script has written since.
        """
        if self._tensor is None or not self._owns_tensor or self._tensor.device != device:
            self._tensor, self._owns_tensor = self.tensor(device).clone(), True
        elif self._array is not None:
            self._tensor.data.copy_(torch.from_numpy(self._array))
        return self._tensor

    def reshape(self, shape: tuple[int, ...]) -> None:
        """As in Caffe, the values and their memory stay if their number does."""
        is_kept = math.prod(shape) == math.prod(self._shape)
        self._shape = shape
        self._tensor = self._tensor.reshape(shape) if is_kept and self._tensor is not None else None
        self._array = self._array.reshape(shape) if is_kept and self._array is not None else None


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
        shape = tuple(map(operator.index, shape))
        if min(shape, default=0) < 0:
            raise InputError(f"A blob cannot have the shape {list(shape)}.")
        if shape != self.shape:
            self.shape = shape
            self.values.reshape(shape)
            self.gradient.reshape(shape)

    def hold(self, tensor: Tensor, is_own: bool = False) -> None:
        """Takes the tensor's shape and values."""
        self.reshape(*tensor.shape)
        self.values.set(tensor, is_own)
