"""Pooling and SPP."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdp.errors import InputError
from fastdp.netfile.layers.base import Layer, Shape, require_images
from fastdp.netfile.layers.convolution import per_axis

_FLOAT = torch.finfo(torch.float32)


class Windows(NamedTuple):
    """Where a pooling's windows lie. Each size has a value for the height and for the width."""

    kernel: Shape
    stride: Shape
    pad: Shape
    rounds_up: bool = True

    @property
    def sizes(self) -> tuple[Shape, Shape, Shape]:
        return self.kernel, self.stride, self.pad

    def counts(self, size: Shape) -> Shape:
        """Only with padding does Caffe drop a last window that misses the image."""
        counts = []
        for extent, kernel, stride, pad in zip(size, *self.sizes, strict=True):
            room = extent + 2 * pad - kernel
            count = (-(-room // stride) if self.rounds_up else room // stride) + 1
            counts.append(count - (any(self.pad) and (count - 1) * stride >= extent + pad))
        if min(counts) < 1:
            raise InputError(f"its kernel {list(self.kernel)} does not fit into {list(size)}.")
        return tuple(counts)

    def suit_torch(self, size: Shape) -> bool:
        return all(
            2 * pad <= kernel <= extent + 2 * pad and (count - 1) * stride < extent + pad
            for extent, count, kernel, stride, pad in zip(
                size, self.counts(size), *self.sizes, strict=True
            )
        )

    def padded(self, x: Tensor, value: float) -> Tensor:
        """With a border that makes every window whole."""
        borders: list[int] = []
        size = x.shape[2:]
        for extent, count, kernel, stride, pad in zip(
            size, self.counts(size), *self.sizes, strict=True
        ):
            borders[:0] = pad, (count - 1) * stride + kernel - extent - pad
        return F.pad(x, borders, value=value)

    def maximum(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Also where in its image each maximum is. Of equal values the first counts."""
        if self.suit_torch(x.shape[2:]):
            return F.max_pool2d_with_indices(x, *self.sizes, ceil_mode=self.rounds_up)  # type: ignore[no-any-return]
        whole = self.padded(x, _FLOAT.min)
        values, places = F.max_pool2d_with_indices(whole, self.kernel, self.stride)
        rows = places // whole.shape[3]
        columns = places - rows * whole.shape[3]
        return values, (rows - self.pad[0]) * x.shape[3] + columns - self.pad[1]

    def average(self, x: Tensor) -> Tensor:
        """The padding counts in the divisor, and what lies beyond it does not."""
        if self.suit_torch(x.shape[2:]):
            return F.avg_pool2d(x, *self.sizes, ceil_mode=self.rounds_up)
        sides = []
        size = x.shape[2:]
        for extent, count, kernel, stride, pad in zip(
            size, self.counts(size), *self.sizes, strict=True
        ):
            starts = torch.arange(count, device=x.device) * stride
            sides.append((extent + 2 * pad - starts).clamp(1, kernel))
        return self._sums(x) / torch.outer(*sides)

    def stochastic(self, x: Tensor, is_training: bool) -> Tensor:
        """Draws an element with a chance in proportion to its value, or gives the expectation."""
        if not is_training:
            return self._sums(x * x) / (self._sums(x) + _FLOAT.tiny)
        whole = self.padded(x, 0).unfold(2, self.kernel[0], self.stride[0])
        windows = whole.unfold(3, self.kernel[1], self.stride[1]).flatten(4)
        running = windows.detach().cumsum(4)
        threshold = torch.rand_like(running[..., -1:]) * running[..., -1:]
        return windows.gather(4, (running >= threshold).byte().argmax(4, keepdim=True)).squeeze(4)

    def pool(self, x: Tensor, method: str, is_training: bool) -> Tensor:
        if method == "MAX":
            return self.maximum(x)[0]
        return self.average(x) if method == "AVE" else self.stochastic(x, is_training)

    def _sums(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(self.padded(x, 0), self.kernel, self.stride, divisor_override=1)


class Pooling(Layer):
    section = "pooling"
    top_count = (1, 2)

    def setup(self, *bottoms: Shape) -> None:
        require_images(bottoms[0])
        param = self.param
        stride, pad = per_axis(param, "stride", 2, 1), per_axis(param, "pad", 2, 0)
        if len(self.tops) == 2 and param.pool != "MAX":
            raise InputError("only MAX pooling has a second top, the mask.")
        if param.global_pooling:
            has_kernel = any(name in param for name in ("kernel_size", "kernel_h", "kernel_w"))
            if has_kernel or any(pad) or max(stride) > 1:
                raise InputError("global_pooling takes no kernel size, padding or stride.")
            return
        rounds_up = param.ceil_mode and param.round_mode == "CEIL"
        self._windows = Windows(per_axis(param, "kernel_size", 2, None), stride, pad, rounds_up)
        if any(border >= size for border, size in zip(pad, self._windows.kernel, strict=True)):
            raise InputError("pad must be smaller than the kernel.")

    def compute(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        is_global = self.param.global_pooling
        if is_global and self.param.pool == "AVE":
            return x.mean((2, 3), keepdim=True)
        windows = Windows(x.shape[2:], (1, 1), (0, 0)) if is_global else self._windows
        if len(self.tops) == 1:
            return windows.pool(x, self.param.pool, self.is_training)
        values, places = windows.maximum(x)
        return values, places.float()


class SPP(Layer):
    section = "spp"

    def setup(self, *bottoms: Shape) -> None:
        require_images(bottoms[0])
        self.positive("pyramid_height")

    def compute(self, x: Tensor) -> Tensor:
        levels = []
        for level in range(self.param.pyramid_height):
            bins, size = 2**level, x.shape[2:]
            kernel = tuple(math.ceil(extent / bins) for extent in size)
            pad = tuple(
                (k * bins - extent + 1) // 2 for k, extent in zip(kernel, size, strict=True)
            )
            if any(border >= side for border, side in zip(pad, kernel, strict=True)):
                raise InputError(f"its bottom {list(x.shape)} cannot be cut into {bins} x {bins}.")
            levels.append(Windows(kernel, kernel, pad).pool(x, self.param.pool, self.is_training))
        return levels[0] if len(levels) == 1 else torch.cat([y.flatten(1) for y in levels], 1)
