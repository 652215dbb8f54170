"""Layers that cut, join, reshape, select or reduce."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastdp.errors import InputError
from fastdp.netfile.layers.base import MANY, Layer, Shape, axis_of, mismatch


class Concat(Layer):
    section = "concat"
    bottom_count = (1, MANY)

    def setup(self, *bottoms: Shape) -> None:
        self.is_view = len(bottoms) == 1

    def compute(self, *bottoms: Tensor) -> Tensor:
        param = self.param
        axis = axis_of(bottoms[0].shape, param.concat_dim if "concat_dim" in param else param.axis)
        if len({(x.dim(), x.shape[:axis], x.shape[axis + 1 :]) for x in bottoms}) > 1:
            raise mismatch(f"its bottoms may differ along axis {axis} only", *bottoms)
        return torch.cat(bottoms, axis)


class Slice(Layer):
    section = "slice"
    top_count = (1, MANY)

    def setup(self, *bottoms: Shape) -> None:
        self.is_view = len(self.tops) == 1

    def compute(self, x: Tensor) -> Sequence[Tensor]:
        param, parts = self.param, len(self.tops)
        axis = axis_of(x.shape, param.slice_dim if "slice_dim" in param else param.axis)
        length = x.shape[axis]
        if not param.slice_point:
            if length % parts:
                raise InputError(f"axis {axis} of {list(x.shape)} has no {parts} equal parts.")
            return x.chunk(parts, axis)
        sizes = [b - a for a, b in itertools.pairwise([0, *param.slice_point, length])]
        if len(sizes) != parts or min(sizes) < 1:
            raise InputError(
                f"{parts} tops need {parts - 1} rising slice points inside axis {axis} of "
                f"{list(x.shape)}; got {param.slice_point}."
            )
        pieces: Sequence[Tensor] = x.split(sizes, axis)
        return pieces


class Split(Layer):
    is_view = True
    top_count = (1, MANY)

    def compute(self, x: Tensor) -> list[Tensor]:
        return [x] * len(self.tops)


class Silence(Layer):
    bottom_count, top_count = (1, MANY), (0, 0)

    def compute(self, *bottoms: Tensor) -> list[Tensor]:
        return []


class Flatten(Layer):
    section = "flatten"
    is_view = True

    def compute(self, x: Tensor) -> Tensor:
        return x.flatten(axis_of(x.shape, self.param.axis), axis_of(x.shape, self.param.end_axis))


class Reshape(Layer):
    section = "reshape"
    is_view = True

    def compute(self, x: Tensor) -> Tensor:
        param, wanted = self.param, self.param.shape.dim
        start = param.axis if param.axis >= 0 else x.dim() + param.axis + 1
        end = x.dim() if param.num_axes == -1 else start + param.num_axes
        if 0 <= start <= end <= x.dim():
            # 0 keeps the bottom's size at that place, and -1 is worked out.
            old = (*x.shape[start:], *[0] * len(wanted))
            sizes = [size or old[index] for index, size in enumerate(wanted)]
            known, count = abs(math.prod(sizes)), x.shape[start:end].numel()
            inferred = [size for size in sizes if size < 0]
            if (inferred == [-1] and known and count % known == 0) or (
                not inferred and known == count
            ):
                return x.reshape((*x.shape[:start], *sizes, *x.shape[end:]))
        raise InputError(f"its bottom {list(x.shape)} cannot take the shape {wanted}.")


class Crop(Layer):
    section = "crop"
    bottom_count = (2, 2)

    def compute(self, x: Tensor, reference: Tensor) -> Tensor:
        if x.dim() != reference.dim():
            raise mismatch("its bottoms must have the same number of axes", x, reference)
        axes, offsets = range(axis_of(x.shape, self.param.axis), x.dim()), self.param.offset or [0]
        if len(offsets) not in (1, len(axes)):
            raise InputError(f"give offset once, or once for each of the {len(axes)} cropped axes.")
        cropped = x
        for axis, offset in zip(axes, itertools.cycle(offsets)):
            if offset + reference.shape[axis] > x.shape[axis]:
                rule = f"its second bottom must fit into the first at the offset {offsets}"
                raise mismatch(rule, x, reference)
            cropped = cropped.narrow(axis, offset, reference.shape[axis])
        return cropped


class Tile(Layer):
    section = "tile"

    def setup(self, *bottoms: Shape) -> None:
        self.positive("tiles")

    def compute(self, x: Tensor) -> Tensor:
        axis = axis_of(x.shape, self.param.axis)
        return x.repeat([self.param.tiles if index == axis else 1 for index in range(x.dim())])


class Reduction(Layer):
    section = "reduction"

    def compute(self, x: Tensor) -> Tensor:
        operation, rows = self.param.operation, x.flatten(axis_of(x.shape, self.param.axis))
        if operation in ("ASUM", "SUMSQ"):
            rows = rows.abs() if operation == "ASUM" else rows.square()
        return (rows.mean(-1) if operation == "MEAN" else rows.sum(-1)).mul(self.param.coeff)


class ArgMax(Layer):
    section = "argmax"

    def compute(self, x: Tensor) -> Tensor:
        param, has_axis = self.param, "axis" in self.param
        axis = axis_of(x.shape, param.axis) if has_axis else axis_of(x.shape, 0) + 1
        scores = x.detach() if has_axis else x.detach().reshape(len(x), -1)
        if not 1 <= param.top_k <= scores.shape[axis]:
            raise InputError(f"top_k must be from 1 to {scores.shape[axis]}; got {param.top_k}.")
        # Of equal values Caffe takes the last.
        if param.top_k == 1:
            values, from_end = scores.flip(axis).max(axis, keepdim=True)
        else:
            ranked = scores.flip(axis).sort(dim=axis, descending=True, stable=True)
            values, from_end = (part.narrow(axis, 0, param.top_k) for part in ranked)
        places = (scores.shape[axis] - 1 - from_end).float()
        if has_axis:
            return values if param.out_max_val else places
        top = torch.stack([places, values] if param.out_max_val else [places], 1)
        return top.reshape(*top.shape, *[1] * (x.dim() - 3))


class BatchReindex(Layer):
    bottom_count = (2, 2)

    def compute(self, x: Tensor, rows: Tensor) -> Tensor:
        if rows.dim() != 1:
            raise mismatch("its second bottom must be a list of rows of the first", x, rows)
        return x.index_select(0, rows.long())


class Filter(Layer):
    bottom_count, top_count = (2, MANY), (1, MANY)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        *blobs, selector = bottoms
        if len(self.tops) != len(blobs) or any(x[:1] != (math.prod(selector),) for x in blobs):
            raise InputError(
                "its last bottom needs one value for each row of the others, and each of those a "
                "top."
            )
        return blobs  # at most: which rows pass depends on the values

    def compute(self, *bottoms: Tensor) -> list[Tensor]:
        chosen = bottoms[-1].flatten() != 0
        return [x[chosen] for x in bottoms[:-1]]
