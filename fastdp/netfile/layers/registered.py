"""A torch module that the user has registered for a type of layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastdp.errors import InputError
from fastdp.formats.block import Block
from fastdp.netfile.definition import Definition
from fastdp.netfile.layers.base import MANY, Layer, Shape, users_errors

Factory = Callable[[dict[str, Any], list[Shape]], nn.Module]


class Registered(Layer):
    """Its parameters, and then its buffers, are the layer's blobs."""

    bottom_count = top_count = (0, MANY)
    # A data layer's first batch. It is read early, for its shapes, and kept for the first pass.
    _first_batch: Sequence[Tensor] | None = None

    def __init__(self, spec: Block, definition: Definition, factory: Factory) -> None:
        super().__init__(spec, definition)
        self._factory = factory

    def setup(self, *bottoms: Shape) -> None:
        settings = {name: x for name, x in self.spec.as_dict().items() if name != "place"}
        with users_errors():
            module = self._factory(settings | {"phase": self.phase}, list(bottoms))
        if not isinstance(module, nn.Module):
            raise InputError(f"its factory must return a torch module, not {module!r}.")
        # Not a child: its tensors only give the blobs their first values.
        self._module = (module,)
        state = module.state_dict(keep_vars=True)
        self._keys = sorted(state, key=lambda key: not isinstance(state[key], nn.Parameter))
        for key in self._keys:
            name = key.replace(".", "_") + "_" * hasattr(self, key)
            self.add_blob(name, state[key].shape, state[key].detach(), state[key].requires_grad)
        if self.spec.type.upper().endswith("LOSS"):
            self.count_as_loss()
        if not bottoms:
            with torch.no_grad(), users_errors():
                batch = _as_batch(module.train(self.is_training)())
            self._batch_shapes = [tuple(top.shape) for top in batch]
            self._first_batch = None if self.slots else batch

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        if not bottoms:
            return self._batch_shapes
        # On real zeros, since not every module runs on meta tensors.
        with torch.no_grad(), users_errors():
            tops = _as_tops(self._module[0].eval()(*map(torch.zeros, bottoms)))
        return [tuple(top.shape) for top in tops]

    def compute(self, *tensors: Tensor) -> Sequence[Tensor]:
        if (batch := self._first_batch) is not None:
            self._first_batch = None
            return batch
        count, module = len(self.bottoms), self._module[0].train(self.is_training)
        state = dict(zip(self._keys, tensors[count:], strict=True))
        with users_errors():
            result = torch.func.functional_call(module, state, tensors[:count])
            return _as_tops(result) if count else _as_batch(result)


def _as_tops(result: Any) -> list[Tensor]:
    return list(result) if isinstance(result, list | tuple) else [] if result is None else [result]


def _as_batch(result: Any) -> list[Tensor]:
    """A reader may give arrays, and labels as integers. In Caffe, every blob is of floats."""
    return [torch.as_tensor(top, dtype=torch.float32) for top in _as_tops(result)]
