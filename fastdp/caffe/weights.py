"""What every net has in pycaffe: its layers, their blobs, and the files that hold those."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastdp.caffe.diffs import Diffs
from fastdp.caffe.nccl import NCCL
from fastdp.errors import InputError
from fastdp.netfile import host_arrays
from fastdp.netfile.blob import Array, Shaped
from fastdp.solver.checkpoint import weights
from fastdp.solver.layers import Event

LayerCallback = Callable[[int], object]


class Layer(NamedTuple):
    type: str
    blobs: list["Weight"]


class Weight(Shaped):
    """One of a layer's blobs. `tensor` finds it anew each time, since `share_with` replaces it."""

    def __init__(self, diffs: Diffs, tensor: Callable[[], Tensor], shape: Sequence[int]) -> None:
        self._diffs = diffs
        self._tensor = tensor
        self.shape = tuple(shape)

    @property
    def data(self) -> Array:
        return host_arrays.array(self._tensor()).reshape(self.shape)

    @property
    def diff(self) -> Array:
        """The sum from `net.backward()`, or the solver's latest gradient."""
        return self._diffs.array(self._tensor()).reshape(self.shape)


class Weighted:
    model: nn.Module

    def __init__(self) -> None:
        self._diffs = Diffs()

    def _list_layers(self, names: list[str], layers: list[Any], blobs: list[list[Weight]]) -> None:
        self._layer_names, self.layers = names, layers
        self.layer_dict: Mapping[str, Any] = dict(zip(names, layers, strict=True))
        self.params = {name: own for name, own in zip(names, blobs, strict=True) if own}

    def copy_from(self, path: str | os.PathLike[str]) -> None:
        self._sync()
        weights.copy_from(self.model, Path(path))
        self._sync()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .caffemodel, or safetensors if the name ends so."""
        self._sync()
        weights.save(self.model, Path(path))

    def save_hdf5(self, path: str | os.PathLike[str]) -> None:
        self._sync()
        weights.save(self.model, Path(path), as_hdf5=True)

    load_hdf5 = copy_from

    def clear_param_diffs(self) -> None:
        self._diffs.clear()

    def before_forward(self, callback: LayerCallback) -> None:
        self._add_callback("before_forward", callback)

    def after_forward(self, callback: LayerCallback) -> None:
        self._add_callback("after_forward", callback)

    def before_backward(self, callback: LayerCallback) -> None:
        self._add_callback("before_backward", callback)

    def after_backward(self, callback: LayerCallback | NCCL) -> None:
        if not isinstance(callback, NCCL):
            self._add_callback("after_backward", callback)

    def _add_callback(self, event: Event, callback: LayerCallback) -> None:
        if not callable(callback):
            raise InputError(f"{event} takes a function of the layer's index; got {callback!r}.")
        self._on(event, callback)

    def _on(self, event: Event, callback: LayerCallback) -> None:
        raise NotImplementedError

    def _sync(self) -> None:
        """Brings the arrays that a script has into line with their tensors, both ways."""
        host_arrays.sync()
