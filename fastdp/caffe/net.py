"""`solver.net`: a fastdp.Net with pycaffe's view of layers and their blobs."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fastdp.caffe.nccl import NCCL
from fastdp.errors import InputError
from fastdp.solver.checkpoint import weights
from fastdp.solver.layers import Event, Layers
from fastdp.solver.net import Net

Array = np.ndarray[Any, Any]
# For parameters that NumPy cannot map, as on a GPU: the array handed out, and what it held then.
HostCopies = dict[torch.Tensor, tuple[Array, Array]]


class Blob:
    """One parameter."""

    def __init__(self, parameter: torch.Tensor, host_copies: HostCopies) -> None:
        self._parameter = parameter
        self._host_copies = host_copies
        self.shape = tuple(parameter.shape)
        self.count = parameter.numel()

    @property
    def data(self) -> Array:
        """Writing to it changes the weights. Fetch it again after each call to the solver."""
        tensor = self._parameter.detach()
        if tensor.is_cpu and tensor.dtype != torch.bfloat16:
            return tensor.numpy()
        if self._parameter not in self._host_copies:
            array = tensor.float().cpu().numpy()
            self._host_copies[self._parameter] = array, array.copy()
        return self._host_copies[self._parameter][0]

    @property
    def diff(self) -> Array:
        """A read-only copy of the latest gradient."""
        gradient = self._parameter.grad
        array = np.zeros(self.shape, np.float32)
        if gradient is not None:
            torch.from_numpy(array).copy_(gradient)
        array.flags.writeable = False
        return array


class Layer(NamedTuple):
    type: str
    blobs: list[Blob]


class CaffeNet(Net):
    def __post_init__(self) -> None:
        self._host_copies: HostCopies = {}

    def _describe(self, layers: Layers) -> None:
        self._hooks = layers
        self._layer_names = layers.names
        self.layers = [
            Layer(
                type(module).__name__,
                [Blob(p, self._host_copies) for p in module.parameters(False)],
            )
            for module in layers.modules
        ]
        named = zip(layers.names, self.layers, strict=True)
        self.params = {name: layer.blobs for name, layer in named if layer.blobs}

    def copy_from(self, path: str | os.PathLike[str]) -> None:
        self._write_back_blobs()
        super().copy_from(path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .caffemodel, or safetensors if the name ends so."""
        self._write_back_blobs()
        weights.save(self.model, Path(path))

    def before_forward(self, callback: Callable[[int], object]) -> None:
        self._on("before_forward", callback)

    def after_forward(self, callback: Callable[[int], object]) -> None:
        self._on("after_forward", callback)

    def before_backward(self, callback: Callable[[int], object]) -> None:
        self._on("before_backward", callback)

    def after_backward(self, callback: Callable[[int], object] | NCCL) -> None:
        if not isinstance(callback, NCCL):
            self._on("after_backward", callback)

    def _on(self, event: Event, callback: Callable[[int], object]) -> None:
        if not callable(callback):
            raise InputError(f"{event} takes a function of the layer's index; got {callback!r}.")
        self._hooks.on(event, callback)
        self._hooks.on(event, lambda _: self._write_back_blobs())

    def _write_back_blobs(self) -> None:
        for parameter, (array, original) in self._host_copies.items():
            if not np.array_equal(array, original):
                parameter.data.copy_(torch.from_numpy(array))
        self._host_copies.clear()
