"""Layers that the user writes: Caffe's Python layers, and torch modules."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastdp import aliases
from fastdp.errors import InputError
from fastdp.formats.block import Block
from fastdp.messages import printable, quoted
from fastdp.netfile.blob import Blob
from fastdp.netfile.definition import Definition
from fastdp.netfile.layers.base import MANY, Layer, Shape

TRAIN, TEST = 0, 1
Factory = Callable[[dict[str, Any], list[Shape]], nn.Module]


class BlobList(list[Blob]):
    def add_blob(self, *shape: int) -> None:
        self.append(Blob(shape))


class UserLayer:
    """`caffe.Layer`: the base of a Python layer. `bottom` and `top` are lists of blobs."""

    param_str: str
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

    def setup(self, *bottoms: Shape) -> None:
        self.user = user = find_class(self.param, self.definition.folders)()
        user.param_str, user.blobs = self.param.param_str, BlobList()
        user.phase = TRAIN if self.phase == "TRAIN" else TEST
        self.bottom_blobs = [Blob(shape) for shape in bottoms]
        in_place = dict(zip(self.bottoms, self.bottom_blobs, strict=True))
        self.top_blobs = [in_place.get(name) or Blob() for name in self.tops]
        with _users_errors():
            user.setup(self.bottom_blobs, self.top_blobs)
        for index, blob in enumerate(user.blobs):
            self.add_blob(f"blob{index}", blob.shape, blob.values.tensor())

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        for blob, shape in zip(self.bottom_blobs, bottoms, strict=True):
            blob.reshape(*shape)
        with _users_errors():
            self.user.reshape(self.bottom_blobs, self.top_blobs)
        return [blob.shape for blob in self.top_blobs]

    def compute(self, *tensors: Tensor) -> Sequence[Tensor]:
        tops: Sequence[Tensor] = _ThroughNumPy.apply(self, *tensors)
        return tops


class UsersError(Exception):
    """Carries an error of the user's code past the graph, which would drop its traceback."""


@contextlib.contextmanager
def _users_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UsersError from error


class _ThroughNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Python, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.layer, ctx.device = layer, tensors[0].device if tensors else "cpu"
        for blob, tensor in zip([*layer.bottom_blobs, *layer.user.blobs], tensors, strict=True):
            blob.hold(tensor)
        with _users_errors():
            layer.user.reshape(layer.bottom_blobs, layer.top_blobs)
            layer.user.forward(layer.bottom_blobs, layer.top_blobs)
        for blob, tensor in zip(layer.user.blobs, tensors[len(layer.bottoms) :], strict=True):
            tensor.data.copy_(blob.values.tensor())  # it may keep statistics there
        return tuple(blob.values.tensor(ctx.device).clone() for blob in layer.top_blobs)

    @staticmethod
    def backward(ctx: Any, *diffs: Tensor) -> tuple[Tensor | None, ...]:
        layer, wanted = ctx.layer, ctx.needs_input_grad[1:]
        inputs = [*layer.bottom_blobs, *layer.user.blobs]
        for blob in inputs:
            blob.diff[...] = 0
        for blob, diff in zip(layer.top_blobs, diffs, strict=True):
            blob.gradient.set(diff / layer.loss_scale)
        layer.user.backward(layer.top_blobs, list(wanted[: len(layer.bottoms)]), layer.bottom_blobs)
        return None, *(
            blob.gradient.tensor(ctx.device) * layer.loss_scale if is_wanted else None
            for blob, is_wanted in zip(inputs, wanted, strict=True)
        )


class Registered(Layer):
    """A torch module. Its parameters, and then its buffers, are the layer's blobs."""

    bottom_count, top_count = (1, MANY), (0, MANY)

    def __init__(self, spec: Block, definition: Definition, factory: Factory) -> None:
        super().__init__(spec, definition)
        self._factory = factory

    def setup(self, *bottoms: Shape) -> None:
        settings = {name: x for name, x in self.spec.as_dict().items() if name != "place"}
        with _users_errors():
            module = self._factory(settings, list(bottoms))
        if not isinstance(module, nn.Module):
            raise InputError(f"its factory must return a torch module, not {module!r}.")
        # Not a child: its tensors only give the blobs their first values.
        self._module = (module,)
        state = module.state_dict(keep_vars=True)
        self._keys = sorted(state, key=lambda key: not isinstance(state[key], nn.Parameter))
        for key in self._keys:
            name = key.replace(".", "_") + "_" * hasattr(self, key)
            self.add_blob(name, state[key].shape, state[key].detach(), state[key].requires_grad)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        # On real zeros, since not every module runs on meta tensors.
        with torch.no_grad(), _users_errors():
            tops = self._module[0].eval()(*map(torch.zeros, bottoms))
        return [tuple(top.shape) for top in ([tops] if isinstance(tops, Tensor) else tops)]

    def compute(self, *tensors: Tensor) -> Any:
        count, module = len(self.bottoms), self._module[0].train(self.is_training)
        state = dict(zip(self._keys, tensors[count:], strict=True))
        with _users_errors():
            return torch.func.functional_call(module, state, tensors[:count])
