"""caffe.Net: a net file, run forward and backward by hand, with its blobs as NumPy arrays."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdp.caffe.passes import Passes
from fastdp.caffe.process import settings
from fastdp.caffe.weights import Layer, LayerCallback, Weight, Weighted
from fastdp.errors import InputError
from fastdp.messages import did_you_mean, listed, quoted
from fastdp.netfile import host_arrays, loading, wiring
from fastdp.netfile.batches import Batch, Batches
from fastdp.netfile.blob import Array
from fastdp.netfile.data.memory import Arrays
from fastdp.netfile.graph import Graph
from fastdp.netfile.layers import base
from fastdp.netfile.layers.data import DataLayer
from fastdp.netfile.layers.python_layer import TEST, TRAIN, Python
from fastdp.solver.layers import Event

FilePath = str | os.PathLike[str]


class Net(Weighted):
    """`Net(file, phase, weights=...)`, or the older `Net(file, weights, phase)`.

    As in Caffe, each layer reads its bottoms from `blobs` and has a backward pass of its own, so a
    script can start or stop at any layer and change any blob in between.
    """

    model: Graph

    def __init__(
        self,
        network_file: FilePath,
        *others: Any,
        phase: int | None = None,
        level: int = 0,
        stages: Sequence[str] | None = None,
        weights: FilePath | None = None,
    ) -> None:
        if others and isinstance(others[0], str | os.PathLike):
            weights, others = others[0], others[1:]
        by_keyword: list[Any] = [phase, level, stages, weights]
        phase, level, stages, weights = [*others, *by_keyword[len(others) :]]
        if phase not in (TRAIN, TEST):
            raise InputError(f"Net needs a phase, caffe.TRAIN or caffe.TEST; got {phase!r}.")
        name = "TRAIN" if phase == TRAIN else "TEST"
        state = {"phase": name, "level": level, "stage": stages or ()}
        definition = loading.from_file(network_file).in_state(name, state)
        graph = Graph(dataclasses.replace(definition, seed=settings.seed))
        super().__init__()
        self._show(graph.to(settings.device()), Batches(graph).next)
        self._follows_mode = True
        if weights is not None:
            self.copy_from(weights)

    def _show(self, graph: Graph, next_batch: Callable[[], Batch]) -> None:
        self.model, self._next_batch, self._follows_mode = graph, next_batch, False
        layers = graph.layers
        blobs = [self._weights_of(layer) for layer in layers]
        views = [_view(layer, own) for layer, own in zip(layers, blobs, strict=True)]
        self._list_layers([layer.name for layer in layers], views, blobs)
        self._passes = Passes(graph, self._diffs)
        self.blobs = self._passes.blobs
        self._blob_names = list(self.blobs)
        self.inputs = [top for layer in layers if layer.spec.type == "Input" for top in layer.tops]
        self.outputs = graph.output_names
        self.top_names = {layer.name: layer.tops for layer in layers}
        self.bottom_names = {layer.name: layer.bottoms for layer in layers}
        self.blob_loss_weights = {name: graph.loss_weights.get(name, 0.0) for name in self.blobs}
        self._sync()

    def _weights_of(self, layer: base.Layer) -> list[Weight]:
        return [
            Weight(self._diffs, functools.partial(_tensor_of, layer, index), shape)
            for index, shape in enumerate(layer.blob_shapes)
        ]

    def reshape(self) -> None:
        """Gives every blob the shape that follows from the inputs'."""
        for name, shape in self.model.shapes().items():
            self.blobs[name].reshape(*shape)

    def forward(
        self,
        blobs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **inputs: Array,
    ) -> dict[str, Array]:
        """Returns the outputs, or the tops of `end`, and the `blobs`. The next call reuses them."""
        first, last = self._index(start, 0), self._index(end, len(self.layers) - 1)
        self._fill(inputs, self.inputs, "data")
        self._sync()
        if self._follows_mode:
            self._move_to(settings.device())
        has_data = any(isinstance(x, DataLayer) for x in self.model.layers[first : last + 1])
        self._passes.forward(range(first, last + 1), self._next_batch() if has_data else {})
        self._sync()
        wanted = [*(self.outputs if end is None else self.top_names[end]), *(blobs or ())]
        return {name: self.blobs[name].data for name in wanted if name}

    def backward(
        self,
        diffs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **outputs: Array,
    ) -> dict[str, Array]:
        """Adds to the weights' diffs. Returns those of the inputs, or of the bottoms of `end`."""
        last, first = self._index(start, len(self.layers) - 1), self._index(end, 0)
        self._fill(outputs, self.outputs, "diff")
        self._sync()
        self._diffs.drop_gradients()
        self._passes.backward(range(first, last + 1), {})
        self._sync()
        wanted = [*(self.inputs if end is None else self.bottom_names[end]), *(diffs or ())]
        return {name: self.blobs[name].diff for name in wanted}

    def forward_all(self, blobs: Iterable[str] | None = None, **inputs: Array) -> dict[str, Array]:
        """Runs any number of items through the net, a batch at a time."""
        return self._in_batches(inputs, blobs, None)[0]

    def forward_backward_all(
        self,
        blobs: Iterable[str] | None = None,
        diffs: Iterable[str] | None = None,
        **arrays: Array,
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Takes the inputs and the outputs' diffs. Returns the outputs and the inputs' diffs."""
        return self._in_batches(arrays, blobs, list(diffs or ()))

    def _in_batches(
        self, arrays: Mapping[str, Array], blobs: Iterable[str] | None, diffs: list[str] | None
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Zeros fill the last batch. Without `diffs` there is no backward pass."""
        seeds = set() if diffs is None else arrays.keys() & self.outputs
        if not (inputs := [name for name in arrays if name not in seeds]):
            raise InputError(f"Pass an array for each input: {listed(self.inputs)}.")
        _require_all(inputs, self.inputs)
        count, size, blobs = len(arrays[inputs[0]]), self.blobs[inputs[0]].num, list(blobs or ())
        parts: tuple[dict[str, list[Array]], ...] = {}, {}
        for first in range(0, count, size):
            batch = {name: _padded(x[first : first + size], size) for name, x in arrays.items()}
            results = [self.forward(blobs, None, None, **{name: batch[name] for name in inputs})]
            if diffs is not None:
                results.append(self.backward(diffs, None, None, **{x: batch[x] for x in seeds}))
            for part, result in zip(parts, results, strict=False):
                for name, values in result.items():
                    part.setdefault(name, []).append(np.array(values, ndmin=1))
        tops, gradients = ({k: np.concatenate(x)[:count] for k, x in p.items()} for p in parts)
        return tops, gradients

    def set_input_arrays(self, data: Array, labels: Array) -> None:
        for layer in self.model.data_layers:
            if isinstance(layer.source, Arrays):
                return layer.source.set_arrays(data, labels)
        raise InputError("set_input_arrays needs a net with a MemoryData layer.")

    def share_with(self, other: "Net") -> None:
        """From now on, the layers that both nets have use the weights of `other`."""
        self._sync()
        other._sync()
        namesakes = wiring.by_name(other.model.layers)
        for layer in self.model.layers:
            if layer.slots and namesakes.get(layer.name):
                with wiring.blamed(layer.spec):
                    self._borrow(layer, namesakes[layer.name].pop(0))
        self._sync()

    def _borrow(self, layer: base.Layer, lender: base.Layer) -> None:
        wiring.borrow(layer, lender)

    def _move_to(self, device: torch.device) -> None:
        """Each tensor stays the same object, which the arrays that scripts have are tied to."""
        if self.model.device != device:
            for slot in self.model.keyed_slots():
                slot.tensor.data = slot.tensor.data.to(device)
            host_arrays.sync()

    def _on(self, event: Event, callback: LayerCallback) -> None:
        self._passes.callbacks.setdefault(event, []).append(callback)

    def _sync(self) -> None:
        self._passes.sync()

    def _index(self, name: str | None, default: int) -> int:
        if name is not None and name not in self._layer_names:
            raise InputError(
                f"The net has no layer {quoted(name)}.{did_you_mean(name, self._layer_names)}"
            )
        return default if name is None else self._layer_names.index(name)

    def _fill(self, arrays: Mapping[str, Array], names: list[str], side: str) -> None:
        if arrays:
            _require_all(list(arrays), names)
        for name, array in arrays.items():
            blob = self.blobs[name]
            try:
                if np.shape(array)[:1] != blob.shape[:1]:
                    raise ValueError
                getattr(blob, side)[...] = array
            except ValueError:
                raise InputError(
                    f"The array for {quoted(name)} has the shape {list(np.shape(array))}, and the "
                    f"blob {list(blob.shape)}. To change an input's, call its blob's reshape()."
                ) from None


def _require_all(given: list[str], names: list[str]) -> None:
    if set(given) != set(names):
        raise InputError(f"Pass an array for each of {listed(names)}; got {listed(given)}.")


def _padded(rows: Array, size: int) -> Array:
    return np.pad(rows, [(0, size - len(rows))] + [(0, 0)] * (np.ndim(rows) - 1))


def _tensor_of(layer: base.Layer, index: int) -> Tensor:
    return layer.slots[index].tensor


def _view(layer: base.Layer, blobs: list[Weight]) -> Any:
    """Scripts call the methods of their Python layers through `net.layers`."""
    if isinstance(layer, Python):
        layer.user.type = "Python"
        return layer.user
    return Layer(layer.spec.type, blobs)
