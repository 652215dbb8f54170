"""Caffe's Python layers."""

import enum
import importlib
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastdp import aliases
from fastdp.errors import InputError
from fastdp.formats.block import Block
from fastdp.messages import printable, quoted
from fastdp.netfile import host_arrays
from fastdp.netfile.blob import Blob
from fastdp.netfile.layers.base import MANY, Layer, Shape, users_errors

TRAIN, TEST = 0, 1


class _Phase(enum.IntEnum):
    """A number as in Caffe. Faster R-CNN's layers take its name with str(), as in their fork."""

    TRAIN = 0
    TEST = 1

    def __str__(self) -> str:
        return self.name


class BlobList(list[Blob]):
    def add_blob(self, *shape: int) -> None:
        self.append(Blob(shape))


class UserLayer:
    """`caffe.Layer`: the base of a Python layer. `bottom` and `top` are lists of blobs."""

    param_str: str
    param_str_: str  # its name before Caffe 1.0
    phase: int
    blobs: BlobList

    def __init__(self, *_: object) -> None:
        pass

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        pass

    def reshape(self, bottom: list[Blob], top: list[Blob]) -> None:
        pass

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no forward().")

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no backward().")


def find_class(param: Block, folders: Iterable[Path]) -> Any:
    if not param.module or not param.layer:
        raise InputError("python_param needs a module and a layer.")
    aliases.provide()
    sys.path += [name for f in folders if (name := str(f.absolute())) not in sys.path]
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(param.module)
    except (ImportError, SyntaxError) as error:
        raise InputError(
            f"cannot import the module {quoted(param.module)}: {printable(str(error))}. It must be "
            "Python 3, and in the working directory, beside the net file, or on PYTHONPATH."
        ) from error
    if not hasattr(module, param.layer):
        raise InputError(f"the module {quoted(param.module)} has no class {quoted(param.layer)}.")
    return getattr(module, param.layer)


class Python(Layer):
    """Runs on the host. As in Caffe, the blobs that it gets are the same ones in every call."""

    section = "python"
    bottom_count = top_count = (0, MANY)
    # The factor that the caller put on the net's loss, as for iter_size. A loss layer often
    # ignores its top's diff, so the factor is kept from the layer and applied to its results.
    loss_scale: Tensor | float = 1.0
    # Whether its blobs show the weights, and no longer the values that `setup` gave them.
    _is_linked = False

    def setup(self, *bottoms: Shape) -> None:
        self.user = user = find_class(self.param, self.definition.folders)()
        user.param_str = user.param_str_ = self.param.param_str
        user.blobs, user.phase = BlobList(), _Phase[self.phase]
        self.bottom_blobs = [Blob(shape) for shape in bottoms]
        in_place = dict(zip(self.bottoms, self.bottom_blobs, strict=True))
        self.top_blobs = [in_place.get(name) or Blob() for name in self.tops]
        with users_errors():
            user.setup(self.bottom_blobs, self.top_blobs)
        for index, blob in enumerate(user.blobs):
            self.add_blob(f"blob{index}", blob.shape, torch.from_numpy(blob.data))

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        for blob, shape in zip(self.bottom_blobs, bottoms, strict=True):
            blob.reshape(*shape)
        with users_errors():
            self.user.reshape(self.bottom_blobs, self.top_blobs)
        return [blob.shape for blob in self.top_blobs]

    def link_blobs(self) -> None:
        """Gives the user's layer the arrays that a script gets of its weights.

        The first time, those are made of the layer's own memory, which it may have kept.
        """
        if self.slots:
            host_arrays.sync()
        for slot, blob in zip(self.slots, self.user.blobs, strict=True):
            array = host_arrays.array(slot.tensor, None if self._is_linked else blob.data)
            blob.values.use(array.reshape(blob.shape))
        self._is_linked = True

    def clear_weight_diffs(self) -> None:
        for blob in self.user.blobs:
            blob.diff[...] = 0

    def __getstate__(self) -> dict[str, Any]:
        """A copy's arrays are new memory, and are linked to its weights at its first pass."""
        return {**super().__getstate__(), "_is_linked": False}

    def compute(self, *tensors: Tensor) -> Sequence[Tensor]:
        tops: Sequence[Tensor] = _ThroughNumPy.apply(self, *tensors)
        return tops


class _ThroughNumPy(torch.autograd.Function):
    """Nothing clears a bottom's diff, so a layer may write it in `forward`, or only in part."""

    @staticmethod
    def forward(ctx: Any, layer: Python, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.layer, ctx.device = layer, tensors[0].device if tensors else "cpu"
        ctx.has_gone_back = False
        bottoms = tensors[: len(layer.bottoms)]
        for blob, bottom in zip(layer.bottom_blobs, bottoms, strict=True):
            blob.hold(bottom)
        layer.link_blobs()
        layer.clear_weight_diffs()
        with users_errors():
            layer.user.reshape(layer.bottom_blobs, layer.top_blobs)
            layer.user.forward(layer.bottom_blobs, layer.top_blobs)
        host_arrays.push()
        for blob, bottom in zip(layer.bottom_blobs, bottoms, strict=True):
            if blob not in layer.top_blobs:
                _pass_on_writes(blob, bottom)
        return tuple(blob.values.tensor(ctx.device).clone() for blob in layer.top_blobs)

    @staticmethod
    def backward(ctx: Any, *diffs: Tensor) -> tuple[Tensor | None, ...]:
        layer, wanted = ctx.layer, ctx.needs_input_grad[1:]
        if ctx.has_gone_back:
            layer.clear_weight_diffs()
        ctx.has_gone_back = True
        for blob, diff in zip(layer.top_blobs, diffs, strict=True):
            blob.gradient.set(diff / layer.loss_scale)
        layer.user.backward(layer.top_blobs, list(wanted[: len(layer.bottoms)]), layer.bottom_blobs)
        host_arrays.push()
        inputs = [*layer.bottom_blobs, *layer.user.blobs]
        return None, *(
            blob.gradient.tensor(ctx.device) * layer.loss_scale if is_wanted else None
            for blob, is_wanted in zip(inputs, wanted, strict=True)
        )


def _pass_on_writes(blob: Blob, bottom: Tensor) -> None:
    """In Caffe, the other layers that have this bottom see what a layer writes to it."""
    if blob.values.is_fetched and blob.count == bottom.numel():
        values = torch.from_numpy(blob.data).view(bottom.shape).to(bottom.device)
        if not values.equal(bottom.float()):
            bottom.data.copy_(values)
