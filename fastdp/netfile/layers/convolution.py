"""Convolution, Deconvolution and Im2col."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdp.errors import InputError
from fastdp.formats.block import Block
from fastdp.netfile.layers.base import MANY, Layer, Shape, axis_of, mismatch, require_images


def per_axis(param: Block, field: str, axes: int, default: int | None) -> Shape:
    """A window's size, stride or padding, from `field` or from its forms with _h and _w."""
    stem = field.removesuffix("_size")
    pair = (f"{stem}_h", f"{stem}_w")
    given = getattr(param, field) if field in param else []
    sizes = given if isinstance(given, list) else [given]
    if any(name in param for name in pair):
        if sizes or axes != 2:
            raise InputError(f"{' and '.join(pair)} are for two axes, and in place of {field}.")
        sizes = [getattr(param, name) for name in pair]
    if axes and not sizes and default is None:
        raise InputError(f"it needs {field}, or {' and '.join(pair)}.")
    if len(sizes) not in (0, 1, axes):
        raise InputError(f"give {field} once, or once for each of the {axes} spatial axes.")
    if default != 0 and 0 in sizes:
        raise InputError(f"{field} must be 1 or more along each axis; got {sizes}.")
    return tuple(sizes if len(sizes) == axes else (sizes or [default]) * axes)


def _name_of_dilation(param: Block) -> str:
    given = {name.removesuffix("_h").removesuffix("_w") for name in param.given}
    names = [name for name in ("dilation", "hole", "filter_stride") if name in given]
    if len(names) > 1:
        raise InputError(f"{' and '.join(names)} are names of one setting. Give it once.")
    return names[0] if names else "dilation"


class _Sliding(Layer):
    section = "convolution"

    def setup(self, *bottoms: Shape) -> None:
        self.axis = axis_of(bottoms[0], self.param.axis)
        axes = len(bottoms[0]) - self.axis - 1
        if axes > 3:
            raise InputError(
                f"its bottom {list(bottoms[0])} has {axes} spatial axes after axis {self.axis}, "
                "and fastdp convolves over at most 3."
            )
        self.kernel = per_axis(self.param, "kernel_size", axes, None)
        self.stride = per_axis(self.param, "stride", axes, 1)
        self.pad = per_axis(self.param, "pad", axes, 0)
        self.dilation = per_axis(self.param, _name_of_dilation(self.param), axes, 1)
        # The least size of the bottom, along each spatial axis, that holds a whole window.
        self._least = [
            step * (kernel - 1) + 1 - 2 * pad
            for kernel, pad, step in zip(self.kernel, self.pad, self.dilation, strict=True)
        ]

    def extended(self, x: Tensor) -> Tensor:
        """Caffe gives one output where a kernel overhangs by less than a stride. It reads zeros."""
        sizes = x.shape[self.axis + 1 :]
        lacks = [max(least - size, 0) for least, size in zip(self._least, sizes, strict=True)]
        if not any(lacks):
            return x
        if any(lack >= stride for lack, stride in zip(lacks, self.stride, strict=True)):
            raise InputError(
                f"its kernel {list(self.kernel)} does not fit into its bottom {list(x.shape)}."
            )
        return F.pad(x, [side for lack in reversed(lacks) for side in (0, lack)])


class Convolution(_Sliding):
    bottom_count = top_count = (1, MANY)
    functions: tuple[Callable[..., Tensor], ...] = (F.conv1d, F.conv2d, F.conv3d)

    def setup(self, *bottoms: Shape) -> None:
        super().setup(*bottoms)
        self.positive("num_output", "group")
        param, channels = self.param, bottoms[0][self.axis]
        if len(self.tops) != len(bottoms):
            raise InputError("it needs one top for each bottom.")
        if channels % param.group or param.num_output % param.group:
            raise InputError(
                f"group ({param.group}) must divide both the bottom's {channels} channels and "
                f"num_output ({param.num_output})."
            )
        rows, columns = self.weight_sides(bottoms[0])
        self.add_blob("weight", (rows, columns // param.group, *self.kernel), param.weight_filler)
        if param.bias_term:
            self.add_blob("bias", (param.num_output,), param.bias_filler)

    def weight_sides(self, bottom: Shape) -> tuple[int, int]:
        return self.param.num_output, bottom[self.axis]

    def compute(self, *tensors: Tensor) -> list[Tensor]:
        count = len(self.bottoms)
        if count > 1 and any(x.shape != tensors[0].shape for x in tensors[:count]):
            raise mismatch("its bottoms must have one shape", *tensors[:count])
        return [self._apply_to(bottom, *tensors[count:]) for bottom in tensors[:count]]

    def _apply_to(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x, batch = self.extended(x), x.shape[: self.axis]
        if self.axis != 1:
            x = x.reshape(math.prod(batch), *x.shape[self.axis :])
        if not self.kernel:  # with no spatial axis it is a dense layer, in groups
            y = self.functions[0](x[..., None], weight[..., None], bias, groups=self.param.group)
            return y.reshape(*batch, -1)
        if x.is_cpu and x.dim() == 4:
            # A CPU convolves and pools faster in channels-last layout, which later layers keep.
            # But there oneDNN corrupts memory for some strided kernels (seen with torch 2.14).
            is_plain = self.stride == self.dilation == (1, 1) and min(x.shape[2:]) > 1
            x = x.to(memory_format=torch.channels_last if is_plain else torch.contiguous_format)
        y = self.functions[len(self.kernel) - 1](
            x,
            weight,
            bias,
            self.stride,
            self.pad,
            dilation=self.dilation,
            groups=self.param.group,
        )
        return y if self.axis == 1 else y.reshape(*batch, *y.shape[1:])


class Deconvolution(Convolution):
    functions = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)

    def weight_sides(self, bottom: Shape) -> tuple[int, int]:
        return bottom[self.axis], self.param.num_output

    def extended(self, x: Tensor) -> Tensor:
        return x  # its windows lie in the top


class Im2col(_Sliding):
    def setup(self, *bottoms: Shape) -> None:
        require_images(bottoms[0])
        super().setup(*bottoms)

    def compute(self, x: Tensor) -> Tensor:
        x = self.extended(x)
        columns = F.unfold(x, self.kernel, self.dilation, self.pad, self.stride)
        room = x.shape[2] + 2 * self.pad[0] - self.dilation[0] * (self.kernel[0] - 1) - 1
        return columns.reshape(*columns.shape[:2], room // self.stride[0] + 1, -1)
