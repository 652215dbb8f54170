"""Activations, elementwise functions, Softmax, Dropout and Eltwise."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdp.errors import InputError
from fastdp.netfile import fillers
from fastdp.netfile.layers.base import MANY, Layer, ReadsTop, Shape, axis_of, mismatch


class Dropout(Layer):
    section = "dropout"

    def setup(self, *bottoms: Shape) -> None:
        if not 0 <= self.param.dropout_ratio < 1:
            raise InputError("dropout_ratio must be at least 0 and below 1.")

    def compute(self, x: Tensor) -> Tensor:
        ratio = self.param.dropout_ratio
        top = F.dropout(x, ratio, self.is_training)
        # Without scale_train, what is kept stays as it is, and a test scales down instead.
        return top if self.param.scale_train else top * (1 - ratio)


class Activation(ReadsTop):
    def is_misled_by(self, later: list[Layer]) -> bool:
        # Where a plain ReLU changes the blob, it also stops the gradient.
        return not all(isinstance(x, ReLU) and not x.param.negative_slope for x in later)


class ReLU(Activation):
    section = "relu"

    def compute(self, x: Tensor) -> Tensor:
        slope = self.param.negative_slope
        return F.leaky_relu(x, slope) if slope else x.relu()

    def gradient(self, diff: Tensor, bottom: Tensor, top: Tensor) -> Tensor:
        return torch.where(top > 0, diff, diff * self.param.negative_slope)

    def is_misled_by(self, later: list[Layer]) -> bool:
        # It reads only the sign of its bottom, which Dropout keeps.
        others = [layer for layer in later if not isinstance(layer, Dropout)]
        return self.is_in_place and (self.param.negative_slope < 0 or super().is_misled_by(others))


class ELU(Activation):
    section = "elu"

    def compute(self, x: Tensor) -> Tensor:
        return F.elu(x, self.param.alpha)

    def gradient(self, diff: Tensor, bottom: Tensor, top: Tensor) -> Tensor:
        is_linear = (top if self.is_in_place else bottom) > 0
        return torch.where(is_linear, diff, diff * (top + self.param.alpha))


class Sigmoid(Activation):
    def compute(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def gradient(self, diff: Tensor, bottom: Tensor, top: Tensor) -> Tensor:
        return diff * top * (1 - top)


class TanH(Activation):
    def compute(self, x: Tensor) -> Tensor:
        return x.tanh()

    def gradient(self, diff: Tensor, bottom: Tensor, top: Tensor) -> Tensor:
        return diff * (1 - top * top)


class BNLL(Activation):
    def compute(self, x: Tensor) -> Tensor:
        return F.softplus(x)

    def gradient(self, diff: Tensor, bottom: Tensor, top: Tensor) -> Tensor:
        return diff * top.sigmoid()

    def is_misled_by(self, later: list[Layer]) -> bool:
        return self.is_in_place  # it overwrites the bottom that it needs


class Swish(Activation):
    section = "swish"

    def compute(self, x: Tensor) -> Tensor:
        return F.silu(x) if self.param.beta == 1 else x * (x * self.param.beta).sigmoid()

    def gradient(self, diff: Tensor, bottom: Tensor, top: Tensor) -> Tensor:
        beta = float(self.param.beta)
        gate, scaled = (bottom * beta).sigmoid(), top * beta
        return diff * (scaled + gate - gate * scaled)


class Clip(Activation):
    section = "clip"

    def setup(self, *bottoms: Shape) -> None:
        param = self.param
        if "min" not in param or "max" not in param or not param.min <= param.max:
            raise InputError("clip_param needs a min, and a max that is no smaller.")

    def compute(self, x: Tensor) -> Tensor:
        return x.clamp(self.param.min, self.param.max)

    def gradient(self, diff: Tensor, bottom: Tensor, top: Tensor) -> Tensor:
        return torch.where(self.compute(top) == top, diff, 0)

    def is_misled_by(self, later: list[Layer]) -> bool:
        return self.is_in_place  # it overwrites the bottom that it needs


class Exp(Activation):
    section = "exp"

    def setup(self, *bottoms: Shape) -> None:
        self._log_base = _log_of_base(self.param.base)

    def compute(self, x: Tensor) -> Tensor:
        return _affine(x, self.param.scale, self.param.shift, self._log_base).exp()

    def gradient(self, diff: Tensor, bottom: Tensor, top: Tensor) -> Tensor:
        return diff * top * float(self.param.scale * self._log_base)


class Log(Layer):
    section = "log"

    def setup(self, *bottoms: Shape) -> None:
        self._log_base = _log_of_base(self.param.base)

    def compute(self, x: Tensor) -> Tensor:
        return _affine(_affine(x, self.param.scale, self.param.shift).log(), 1 / self._log_base, 0)


class Power(Activation):
    section = "power"

    def compute(self, x: Tensor) -> Tensor:
        base = _affine(x, self.param.scale, self.param.shift)
        return base if self.param.power == 1 else base.pow(self.param.power)

    def gradient(self, diff: Tensor, bottom: Tensor, top: Tensor) -> Tensor:
        base = _affine(bottom, self.param.scale, self.param.shift)
        return diff * top / base * float(self.param.power * self.param.scale)

    def is_misled_by(self, later: list[Layer]) -> bool:
        return self.param.power not in (0, 1, 2) and super().is_misled_by(later)


class AbsVal(Layer):
    def compute(self, x: Tensor) -> Tensor:
        return x.abs()


class Threshold(Layer):
    section = "threshold"

    def compute(self, x: Tensor) -> Tensor:
        return x.gt(self.param.threshold).to(x.dtype)


class PReLU(Layer):
    section = "prelu"

    def setup(self, *bottoms: Shape) -> None:
        channels = bottoms[0][axis_of(bottoms[0], 1)]
        filler = self.param.filler if "filler" in self.param else fillers.constant(0.25)
        self.add_blob("weight", () if self.param.channel_shared else (channels,), filler)

    def compute(self, x: Tensor, slopes: Tensor) -> Tensor:
        return F.prelu(x, slopes.view(-1))


class Softmax(ReadsTop):
    section = "softmax"

    def compute(self, x: Tensor) -> Tensor:
        return x.softmax(axis_of(x.shape, self.param.axis))

    def gradient(self, diff: Tensor, bottom: Tensor, top: Tensor) -> Tensor:
        return (diff - (diff * top).sum(self.param.axis, keepdim=True)) * top


class Eltwise(Layer):
    section = "eltwise"
    bottom_count = (2, MANY)

    def setup(self, *bottoms: Shape) -> None:
        if self.param.coeff and len(self.param.coeff) != len(bottoms):
            raise InputError("give one coeff for each bottom, or none.")
        if self.param.coeff and self.param.operation == "PROD":
            raise InputError("coeff goes with the operation SUM only.")

    def compute(self, *bottoms: Tensor) -> Tensor:
        first, second, *others = bottoms
        if any(bottom.shape != first.shape for bottom in bottoms):
            raise mismatch("its bottoms must have one shape", *bottoms)
        if self.param.operation == "PROD":
            return functools.reduce(torch.mul, bottoms)
        if self.param.operation == "MAX":
            # The gradient of a tie goes to the second of the first two, and else to the earlier.
            return functools.reduce(_greater, (second, first, *others))
        coefficients = self.param.coeff or [1] * len(bottoms)
        total = _affine(first, coefficients[0], 0)
        for bottom, coefficient in zip(bottoms[1:], coefficients[1:], strict=True):
            total = total.add(bottom, alpha=coefficient)
        return total


def _greater(best: Tensor, other: Tensor) -> Tensor:
    return torch.where(other > best, other, best)


def _affine(x: Tensor, scale: float, shift: float, factor: float = 1) -> Tensor:
    """factor * (scale * x + shift), without the passes over x that would change nothing."""
    x = x if scale * factor == 1 else x * (scale * factor)
    return x + shift * factor if shift else x


def _log_of_base(base: float) -> float:
    if base != -1 and (base <= 0 or base == 1):
        raise InputError(f"base must be above 0 and not 1, or -1 for e; got {base:g}.")
    return 1.0 if base == -1 else math.log(base)
