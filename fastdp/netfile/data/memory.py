"""The data layers that read no file: Input, DummyData and MemoryData."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdp.errors import InputError
from fastdp.messages import quoted, warn
from fastdp.netfile import fillers
from fastdp.netfile.blob import Array, Blob
from fastdp.netfile.data.source import Source


class Inputs(Source):
    section = "input"
    is_live = True

    def open(self) -> None:
        shapes = _for_each_top(self, [shape.dim for shape in self.param.shape], "shape")
        self.inputs = {top: Blob(_valid(s)) for top, s in zip(self.spec.top, shapes, strict=True)}

    def shapes(self) -> list[tuple[int, ...]]:
        return [blob.shape for blob in self.inputs.values()]

    def read(self, records: range) -> list[Tensor]:
        return [blob.values.tensor() for blob in self.inputs.values()]

    def verify(self) -> None:
        warn(
            f"{self.spec.place}: only a script can fill the Input layer {quoted(self.spec.name)}, "
            "so here it gives zeros."
        )


class Fillers(Source):
    """As in Caffe, a top with a constant filler is filled once, so a script may use it as input."""

    section = "dummy_data"

    def open(self) -> None:
        param = self.param
        if param.shape:
            shapes = _for_each_top(self, [shape.dim for shape in param.shape], "shape")
        else:
            sides = ("num", "channels", "height", "width")
            sizes = (_for_each_top(self, getattr(param, side), side) for side in sides)
            shapes = list(zip(*sizes, strict=True))
        given = _for_each_top(self, param.data_filler or [fillers.constant(0)], "data_filler")
        self._tops = list(zip(self.spec.top, map(_valid, shapes), given, strict=True))
        for top, shape, filler in self._tops:
            values = fillers.filled(shape, filler, torch.Generator())
            if filler.type == "constant":
                self.inputs[top] = Blob()
                self.inputs[top].hold(values)
        self.is_live = bool(self.inputs)

    def shapes(self) -> list[tuple[int, ...]]:
        return [self.inputs[top].shape if top in self.inputs else s for top, s, _ in self._tops]

    def read(self, records: range) -> list[Tensor]:
        generator = torch.Generator().manual_seed(int(self.random(records.start).integers(2**32)))
        return [
            self.inputs[top].values.tensor()
            if top in self.inputs
            else fillers.filled(shape, filler, generator)
            for top, shape, filler in self._tops
        ]


class Arrays(Source):
    """Each process goes through the arrays that it was given. They are not copied."""

    section = "memory_data"
    is_live = True

    def open(self) -> None:
        self._item = _valid([self.param.channels, self.param.height, self.param.width])
        if 0 in self._item:
            raise InputError("memory_data_param needs channels, height and width.")
        self._arrays: tuple[Array, Array] | None = None
        self._next = 0

    def shapes(self) -> list[tuple[int, ...]]:
        return [(self.batch_size, *self._item), (self.batch_size, 1, 1, 1)]

    def set_arrays(self, data: Array, labels: Array) -> None:
        data, labels = np.asarray(data), np.asarray(labels)
        if data.shape[1:] != self._item or labels.size != len(data):
            raise InputError(
                f"set_input_arrays takes N items of the shape {list(self._item)} and N labels; got "
                f"{list(data.shape)} and {list(labels.shape)}."
            )
        if not len(data) or len(data) % self.batch_size:
            raise InputError(
                f"set_input_arrays takes whole batches of {self.batch_size}; got {len(data)} items."
            )
        self._arrays, self._next = (data, labels.reshape(-1, 1, 1, 1)), 0

    def verify(self) -> None:
        if self._arrays is None:
            raise InputError("MemoryData has no data until a script calls net.set_input_arrays.")

    def read(self, records: range) -> list[Tensor]:
        self.verify()
        assert self._arrays is not None
        rows = slice(self._next, self._next + self.batch_size)
        self._next = rows.stop % len(self._arrays[0])
        return [torch.from_numpy(np.array(array[rows], np.float32)) for array in self._arrays]


def _for_each_top(source: Source, values: list[Any], field: str) -> list[Any]:
    tops = len(source.spec.top)
    if len(values) not in (1, tops):
        raise InputError(f"{source.section}_param needs one {field}, or one for each top.")
    return values * (tops // len(values))


def _valid(shape: Sequence[int]) -> tuple[int, ...]:
    if min(shape, default=0) < 0 or math.prod(shape) >= 2**31:
        raise InputError(f"a blob cannot have the shape {list(shape)}.")
    return tuple(shape)
