"""caffe.Net: a net file, run forward and backward by hand, with its blobs as NumPy arrays."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdp.caffe.process import settings
from fastdp.caffe.weights import Layer, Weight, Weighted
from fastdp.errors import InputError
from fastdp.messages import did_you_mean, listed, quoted
from fastdp.netfile import loading, wiring
from fastdp.netfile.batches import Batch, Batches
from fastdp.netfile.blob import Array, Blob, Mirror
from fastdp.netfile.data.memory import Arrays
from fastdp.netfile.graph import Graph
from fastdp.netfile.layers import base
from fastdp.netfile.layers.data import DataLayer
from fastdp.netfile.layers.python import TEST, TRAIN, Python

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
        self.clear_param_diffs()
        if weights is not None:
            self.copy_from(weights)

    def _show(self, graph: Graph, next_batch: Callable[[], Batch]) -> None:
        self.model, self._next_batch, self._follows_mode = graph, next_batch, False
        layers = graph.layers
        blobs = [self._weights_of(layer) for layer in layers]
        views = [_view(layer, own) for layer, own in zip(layers, blobs, strict=True)]
        self._list_layers([layer.name for layer in layers], views, blobs)
        held = {name: x for layer in graph.data_layers for name, x in layer.source.inputs.items()}
        self.blobs = {name: held.get(name) or Blob(shape) for name, shape in graph.shapes().items()}
        self._blob_names = list(self.blobs)
        self.inputs = [top for layer in layers if layer.spec.type == "Input" for top in layer.tops]
        self.outputs = graph.output_names
        self.top_names = {layer.name: layer.tops for layer in layers}
        self.bottom_names = {layer.name: layer.bottoms for layer in layers}
        self.blob_loss_weights = {name: graph.loss_weights.get(name, 0.0) for name in self.blobs}
        # The bottoms and tops of each layer's latest forward pass.
        self._passes: dict[base.Layer, tuple[list[Tensor], Sequence[Tensor], list[Tensor]]] = {}
        self._wants_diff = dict.fromkeys(self.blobs, bool(graph.definition.net.force_backward))
        graph.observer = self._observe

    def _weights_of(self, layer: base.Layer) -> list[Weight]:
        return [
            Weight(self, functools.partial(_tensor_of, layer, index), shape)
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
        self._write_back_blobs()
        if self._follows_mode and self.model.device != settings.device():
            self.model.to(settings.device())
            self.clear_param_diffs()
        graph, device = self.model, self.model.device
        steps = graph.steps[first : last + 1]
        batch = self._next_batch() if any(isinstance(s.layer, DataLayer) for s in steps) else {}
        for step in steps:
            layer, final = step.layer, list[Tensor]()
            bottoms = [
                self.blobs[name]
                .values.tensor(device)
                .detach()
                .requires_grad_(self._wants_diff[name])
                for name in layer.bottoms
            ]
            if isinstance(layer, DataLayer):
                tops: Sequence[Tensor] = [batch[name] for name in layer.tops]
            else:
                with torch.enable_grad():
                    options = {"final": final} if step.overwriter else {}
                    tops = graph.run_layer(layer, list(bottoms), options)
            for name in step.aliases:
                self.blobs[name].hold(tops[0].reshape(self.blobs[name].shape))
            self._passes[layer] = bottoms, tops, final
            for name, top in zip(layer.tops, tops, strict=False):
                if name:
                    self.blobs[name].hold(top)
                    self._wants_diff[name] = (
                        top.requires_grad or graph.definition.net.force_backward
                    )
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
        self.model.set_loss_scale(1.0)
        if not self._diffs:
            self.clear_param_diffs()
        # What the layers so far have sent to each of their bottoms; None if they sent nothing.
        sent: dict[str, Tensor | None] = {}
        for step in reversed(self.model.steps[first : last + 1]):
            layer = step.layer
            if layer not in self._passes:
                raise InputError(f"Call forward() first: {quoted(layer.name)} has not run yet.")
            bottoms, tops, final = self._passes[layer]
            if step.overwriter:
                final[:] = [self.blobs[step.overwriter.tops[0]].values.tensor(self.model.device)]
            seeds = [
                (top, diff)
                for index, top in enumerate(tops[: len(layer.tops)])
                if (diff := self._diff_of_top(layer, index, top, sent, outputs)) is not None
                and top.requires_grad
            ]
            self._backward_through(layer, bottoms, seeds, sent)
        wanted = [*(self.inputs if end is None else self.bottom_names[end]), *(diffs or ())]
        return {name: self.blobs[name].diff for name in wanted}

    def _diff_of_top(
        self,
        layer: base.Layer,
        index: int,
        top: Tensor,
        sent: dict[str, Tensor | None],
        given: Mapping[str, Array],
    ) -> Tensor | None:
        name, weight = layer.tops[index], layer.loss_weights[index] if layer.loss_weights else 0
        if name in sent or (weight and name not in given):
            diff = sent.pop(name, None)
            if weight:
                diff = torch.full_like(top, weight) if diff is None else diff + weight
                if name:
                    self.blobs[name].gradient.set(diff)
            return diff
        gradient = self.blobs[name].gradient if name else None
        return gradient.tensor(top.device) if gradient and gradient.is_set else None

    def _backward_through(
        self,
        layer: base.Layer,
        bottoms: list[Tensor],
        seeds: list[tuple[Tensor, Tensor]],
        sent: dict[str, Tensor | None],
    ) -> None:
        weights = list(dict.fromkeys(slot.tensor for slot in layer.slots))
        wanted = [x for x in (*bottoms, *weights) if x.requires_grad]
        found: dict[Tensor, Tensor | None] = {}
        if seeds and wanted:
            tops, diffs = zip(*seeds, strict=True)
            results = torch.autograd.grad(tops, wanted, diffs, retain_graph=True, allow_unused=True)
            found = dict(zip(wanted, results, strict=True))
        for name, bottom in zip(layer.bottoms, bottoms, strict=True):
            earlier = sent.setdefault(name, None)
            if (diff := found.get(bottom)) is not None:
                sent[name] = diff = diff if earlier is None else earlier + diff
                self.blobs[name].gradient.set(diff)
        for weight in weights:
            if (diff := found.get(weight)) is not None:
                self._diffs[weight].array()[...] += diff.cpu().numpy()

    def forward_all(self, blobs: Iterable[str] | None = None, **inputs: Array) -> dict[str, Array]:
        """Runs any number of items through the net, a batch at a time."""
        if not inputs:
            raise InputError(f"forward_all needs an array for each input: {listed(self.inputs)}.")
        name, items = next(iter(inputs.items()))
        size, blobs = self.blobs[name].num, list(blobs or ())
        parts: dict[str, list[Array]] = {}
        for first in range(0, len(items), size):
            rows = np.arange(first, first + size)
            batch = {name: np.take(x, rows, axis=0, mode="clip") for name, x in inputs.items()}
            for name, top in self.forward(blobs, None, None, **batch).items():
                parts.setdefault(name, []).append(np.array(top, ndmin=1))
        return {name: np.concatenate(tops)[: len(items)] for name, tops in parts.items()}

    def clear_param_diffs(self) -> None:
        for slot in self.model.keyed_slots():
            mirror = self._diffs.setdefault(slot.tensor, Mirror(slot.shape))
            if mirror.is_set:
                mirror.array()[...] = 0

    def set_input_arrays(self, data: Array, labels: Array) -> None:
        for layer in self.model.data_layers:
            if isinstance(layer.source, Arrays):
                return layer.source.set_arrays(data, labels)
        raise InputError("set_input_arrays needs a net with a MemoryData layer.")

    def share_with(self, other: "Net") -> None:
        """From now on, the layers that both nets have use the weights of `other`."""
        self._write_back_blobs()
        namesakes = wiring.by_name(other.model.layers)
        for layer in self.model.layers:
            if layer.slots and namesakes.get(layer.name):
                with wiring.blamed(layer.spec):
                    wiring.borrow(layer, namesakes[layer.name].pop(0))
        self._host_copies = other._host_copies
        self.clear_param_diffs()

    def _observe(self, layer: base.Layer, tops: Sequence[Tensor]) -> None:
        """Shows the blobs of a pass that the solver makes."""
        self._passes.pop(layer, None)
        for name, top in zip(layer.tops, tops, strict=False):
            if name:
                self.blobs[name].hold(top)
                if top.requires_grad:
                    top.register_hook(functools.partial(_show_diff, self.blobs[name]))

    def _index(self, name: str | None, default: int) -> int:
        if name is not None and name not in self._layer_names:
            raise InputError(
                f"The net has no layer {quoted(name)}.{did_you_mean(name, self._layer_names)}"
            )
        return default if name is None else self._layer_names.index(name)

    def _fill(self, arrays: Mapping[str, Array], names: list[str], side: str) -> None:
        if arrays and set(arrays) != set(names):
            raise InputError(f"Pass an array for each of {listed(names)}; got {listed(arrays)}.")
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


def _show_diff(blob: Blob, diff: Tensor | None) -> None:
    if diff is not None:
        blob.gradient.set(diff)


def _tensor_of(layer: base.Layer, index: int) -> Tensor:
    return layer.slots[index].tensor


def _view(layer: base.Layer, blobs: list[Weight]) -> Any:
    """Scripts call the methods of their Python layers through `net.layers`."""
    if isinstance(layer, Python):
        layer.user.type = "Python"
        return layer.user
    return Layer(layer.spec.type, blobs)
