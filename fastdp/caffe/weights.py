"""What every net has in pycaffe: its layers, their blobs, and the files that hold those."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastdp.netfile.blob import Array, Mirror, Shaped
from fastdp.solver.checkpoint import weights


class Layer(NamedTuple):
    type: str
    blobs: list["Weight"]


class Weight(Shaped):
    """One of a layer's blobs. `tensor` finds it anew each time, since a buffer may be replaced."""

    def __init__(self, net: "Weighted", tensor: Callable[[], Tensor], shape: Sequence[int]) -> None:
        self._net = net
        self._tensor = tensor
        self.shape = tuple(shape)

    @property
    def data(self) -> Array:
        """Writing to it changes the weights. Fetch it again after each call to the solver."""
        tensor, copies = self._tensor(), self._net._host_copies
        if tensor.is_cpu and tensor.dtype != torch.bfloat16:
            return tensor.detach().numpy().reshape(self.shape)
        if tensor not in copies:
            array = tensor.detach().float().cpu().numpy()
            copies[tensor] = array, array.copy()
        return copies[tensor][0].reshape(self.shape)

    @property
    def diff(self) -> Array:
        """The sum from `net.backward()`, or a read-only copy of the solver's latest gradient."""
        tensor, diffs = self._tensor(), self._net._diffs
        if tensor in diffs:
            return diffs[tensor].array().reshape(self.shape)
        array = np.zeros(tuple(tensor.shape), np.float32)
        if tensor.grad is not None:
            torch.from_numpy(array).copy_(tensor.grad)
        array.flags.writeable = False
        return array.reshape(self.shape)


class Weighted:
    model: nn.Module

    def __init__(self) -> None:
        # For tensors that NumPy cannot map, as on a GPU: the array handed out, and what it held.
        self._host_copies: dict[Tensor, tuple[Array, Array]] = {}
        self._diffs: dict[Tensor, Mirror] = {}

    def _list_layers(self, names: list[str], layers: list[Any], blobs: list[list[Weight]]) -> None:
        self._layer_names, self.layers = names, layers
        self.layer_dict: Mapping[str, Any] = dict(zip(names, layers, strict=True))
        self.params = {name: own for name, own in zip(names, blobs, strict=True) if own}

    def copy_from(self, path: str | os.PathLike[str]) -> None:
        self._write_back_blobs()
        weights.copy_from(self.model, Path(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .caffemodel, or safetensors if the name ends so."""
        self._write_back_blobs()
        weights.save(self.model, Path(path))

    def _write_back_blobs(self) -> None:
        for tensor, (array, original) in self._host_copies.items():
            if not np.array_equal(array, original):
                tensor.data.copy_(torch.from_numpy(array))
        self._host_copies.clear()
