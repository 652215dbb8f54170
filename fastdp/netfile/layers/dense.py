"""InnerProduct, Embed, Scale, Bias and Parameter."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdp.errors import InputError
from fastdp.netfile import fillers
from fastdp.netfile.layers.base import Layer, Shape, axis_of


class InnerProduct(Layer):
    section = "inner_product"

    def setup(self, *bottoms: Shape) -> None:
        self.positive("num_output")
        param = self.param
        self._inputs = math.prod(bottoms[0][axis_of(bottoms[0], param.axis) :])
        shape = (param.num_output, self._inputs)
        self.add_blob("weight", shape[::-1] if param.transpose else shape, param.weight_filler)
        if param.bias_term:
            self.add_blob("bias", (param.num_output,), param.bias_filler)

    def compute(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.flatten(self.param.axis)
        if rows.shape[-1] != self._inputs:
            raise InputError(
                f"its weights are for {self._inputs} inputs, and its bottom is {list(x.shape)}."
            )
        return F.linear(rows, weight.t() if self.param.transpose else weight, bias)


class Embed(Layer):
    section = "embed"

    def setup(self, *bottoms: Shape) -> None:
        self.positive("num_output", "input_dim")
        param = self.param
        self.add_blob("weight", (param.input_dim, param.num_output), param.weight_filler)
        if param.bias_term:
            self.add_blob("bias", (param.num_output,), param.bias_filler)

    def compute(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = F.embedding(x.long(), weight)
        return rows if bias is None else rows + bias


class _Broadcasting(Layer):
    """Its operand is a second bottom or a blob, and lines up with the first bottom at `axis`."""

    bottom_count = (1, 2)

    def operand_shape(self, *bottoms: Shape) -> Shape:
        if len(bottoms) == 2:
            return bottoms[1]
        start, count = axis_of(bottoms[0], self.param.axis), self.param.num_axes
        if not -1 <= count <= len(bottoms[0]) - start:
            raise InputError(
                f"its bottom {list(bottoms[0])} does not have {count} axes from axis {start} on."
            )
        return bottoms[0][start:] if count == -1 else bottoms[0][start : start + count]

    def aligned(self, operand: Tensor, shape: Sequence[int]) -> Tensor:
        if not operand.dim():
            return operand
        start = axis_of(shape, self.param.axis)
        end = start + operand.dim()
        if operand.shape != shape[start:end]:
            raise InputError(
                f"the shape {list(operand.shape)} does not match that of its bottom, "
                f"{list(shape)}, from axis {start} on."
            )
        return operand.reshape(*operand.shape, *[1] * (len(shape) - end))


class Scale(_Broadcasting):
    section = "scale"

    def setup(self, *bottoms: Shape) -> None:
        shape, param = self.operand_shape(*bottoms), self.param
        if len(bottoms) == 1:
            filler = param.filler if "filler" in param else fillers.constant(1)
            self.add_blob("weight", shape, filler)
        if param.bias_term:
            self.add_blob("bias", shape, param.bias_filler)
        self.is_per_channel = (
            len(bottoms) == len(shape) == 1 and axis_of(bottoms[0], param.axis) == 1
        )

    def compute(self, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
        scale = self.aligned(scale, x.shape)
        return x * scale if bias is None else torch.addcmul(self.aligned(bias, x.shape), x, scale)


class Bias(_Broadcasting):
    section = "bias"

    def setup(self, *bottoms: Shape) -> None:
        if len(bottoms) == 1:
            self.add_blob("bias", self.operand_shape(*bottoms), self.param.filler)

    def compute(self, x: Tensor, bias: Tensor) -> Tensor:
        return x + self.aligned(bias, x.shape)


class Parameter(Layer):
    section = "parameter"
    bottom_count = (0, 0)

    def setup(self, *bottoms: Shape) -> None:
        self.add_blob("weight", self.param.shape.dim, fillers.constant(0))

    def compute(self, weight: Tensor) -> Tensor:
        return weight.clone()
