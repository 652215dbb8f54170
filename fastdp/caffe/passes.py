"""A net's passes as Caffe makes them: layer by layer, through blobs that anyone may write to."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fastdp.caffe.diffs import Diffs
from fastdp.caffe.weights import LayerCallback
from fastdp.errors import InputError
from fastdp.messages import quoted
from fastdp.netfile import host_arrays
from fastdp.netfile.batches import Batch
from fastdp.netfile.blob import Blob, Mirror
from fastdp.netfile.graph import Graph
from fastdp.netfile.layers.base import Layer
from fastdp.netfile.layers.data import DataLayer
from fastdp.netfile.layers.python_layer import Python
from fastdp.netfile.plan import Step
from fastdp.solver.layers import Event

# For each blob that a later layer has taken in this backward pass: whether any sent it a diff.
Sent = dict[str, bool]


class Passes:
    """Each layer reads its bottoms from `blobs`, and has a backward pass of its own."""

    def __init__(self, graph: Graph, diffs: Diffs) -> None:
        self._graph, self._diffs = graph, diffs
        self.python_layers = [layer for layer in graph.layers if isinstance(layer, Python)]
        # The blobs that a layer has already, and a script must get as the same memory.
        held = {name: x for layer in graph.data_layers for name, x in layer.source.inputs.items()}
        for users in self.python_layers:
            tops = zip(users.tops, users.top_blobs, strict=True)
            held |= {name: blob for name, blob in tops if name not in users.bottoms}
        self.blobs = {name: held.get(name) or Blob(shape) for name, shape in graph.shapes().items()}
        # As in Caffe, the diff of such an output is its loss weight, which a script may change.
        self._losses: set[str] = set()
        for layer in graph.layers:
            for name, weight in zip(layer.tops, layer.loss_weights, strict=False):
                if weight and name and name not in layer.bottoms:
                    self._losses.add(name)
                    self.blobs[name].gradient = Mirror(self.blobs[name].shape, weight)
            for name in self._losses.intersection(layer.bottoms):
                self._losses.remove(name)
                self.blobs[name].gradient = Mirror(self.blobs[name].shape)
        self.callbacks: dict[Event, list[LayerCallback]] = {}
        # How many passes the solver averages. A blob's diff is that of one.
        self.iter_size = 1
        # The bottoms and tops of each layer's latest forward pass, and its `final`.
        self._latest: dict[Layer, tuple[list[Tensor], Sequence[Tensor], list[Tensor]]] = {}
        self._forces_diffs = bool(graph.definition.net.force_backward)
        self._wants_diff = dict.fromkeys(self.blobs, self._forces_diffs)
        graph.observer = self._observe

    def sync(self) -> None:
        """Brings all arrays of weights and their diffs into line with the tensors, both ways."""
        host_arrays.sync()
        for layer in self.python_layers:
            layer.link_blobs()

    def forward(self, indices: range, batch: Batch) -> None:
        device = self._graph.device
        for index in indices:
            self._emit("before_forward", index)
            self._forward_through(self._graph.steps[index], batch, device)
            self._emit("after_forward", index)

    def loss(self) -> Tensor:
        """Of the latest forward pass."""
        total = torch.zeros((), device=self._graph.device)
        for layer in self._graph.layers:
            for name, weight, top in zip(
                layer.tops, layer.loss_weights, self._latest[layer][1], strict=False
            ):
                if name in self._losses:
                    total += (top.detach() * self.blobs[name].gradient.tensor(top.device)).sum()
                elif weight:
                    total += top.detach().sum() * weight
        return total

    def backward(self, indices: range, sent: Sent) -> None:
        """Adds to the weights' diffs. A pass that is made in parts gives each the same `sent`."""
        self._graph.set_loss_scale(1.0)
        for index in reversed(indices):
            self._emit("before_backward", index)
            self._backward_through(self._graph.steps[index], sent)
            self._emit("after_backward", index)

    def _emit(self, event: Event, index: int) -> None:
        if callbacks := self.callbacks.get(event):
            self.sync()
            for callback in callbacks:
                callback(index)
            host_arrays.push()

    def _forward_through(self, step: Step, batch: Batch, device: torch.device) -> None:
        layer, final = step.layer, list[Tensor]()
        bottoms = [
            self.blobs[name].values.memory(device).detach().requires_grad_(self._wants_diff[name])
            for name in layer.bottoms
        ]
        if isinstance(layer, DataLayer):
            # An input may have been written to since the batch was read.
            tops: Sequence[Tensor] = [
                self.blobs[name].values.memory(device)
                if name in layer.source.inputs
                else batch[name].to(device)
                for name in layer.tops
            ]
        else:
            # With these hooks torch lets a weight change between the passes, as Caffe does.
            keep = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda kept: kept)
            with torch.enable_grad(), keep:
                options = {"final": final} if step.overwriter else {}
                tops = self._graph.run_layer(layer, list(bottoms), options)
        if isinstance(layer, Python):
            for name, bottom in zip(layer.bottoms, bottoms, strict=True):
                self.blobs[name].hold(bottom, is_own=True)  # it may have written to them
        for name in step.aliases:
            self.blobs[name].hold(tops[0].reshape(self.blobs[name].shape))
        self._latest[layer] = bottoms, tops, final
        for name, top in zip(layer.tops, tops, strict=False):
            if name:
                is_borrowed = not layer.is_view and _is_part_of(top, [*bottoms, *layer.blobs])
                self.blobs[name].hold(top.detach().clone() if is_borrowed else top, is_own=True)
                self._wants_diff[name] = top.requires_grad or self._forces_diffs

    def _backward_through(self, step: Step, sent: Sent) -> None:
        layer = step.layer
        if layer not in self._latest:
            raise InputError(f"Call forward() first: {quoted(layer.name)} has not run yet.")
        bottoms, tops, final = self._latest[layer]
        seeds = [
            (top, diff)
            for index, top in enumerate(tops[: len(layer.tops)])
            if (diff := self._diff_of_top(layer, index, top, sent)) is not None
            and top.requires_grad
        ]
        weights = list(dict.fromkeys(slot.tensor for slot in layer.slots))
        wanted = [x for x in (*bottoms, *weights) if x.requires_grad]
        found: dict[Tensor, Tensor | None] = {}
        if seeds and wanted:
            device = seeds[0][0].device
            for name in filter(None, (*layer.bottoms, *layer.tops)):
                self.blobs[name].values.memory(device)
            if step.overwriter:
                final[:] = [self.blobs[step.overwriter.tops[0]].values.memory(device)]
            outputs, diffs = zip(*seeds, strict=True)
            results = torch.autograd.grad(
                outputs, wanted, diffs, retain_graph=True, allow_unused=True
            )
            found = dict(zip(wanted, results, strict=True))
        for name, bottom in zip(layer.bottoms, bottoms, strict=True):
            has_earlier, gradient = sent.setdefault(name, False), self.blobs[name].gradient
            if (diff := found.get(bottom)) is not None:
                gradient.set(gradient.tensor(diff.device) + diff if has_earlier else diff)
                sent[name] = True
        for weight in weights:
            if (diff := found.get(weight)) is not None:
                self._diffs.tensor(weight).add_(diff)

    def _diff_of_top(self, layer: Layer, index: int, top: Tensor, sent: Sent) -> Tensor | None:
        name, weight = layer.tops[index], layer.loss_weights[index] if layer.loss_weights else 0
        if not name:
            return torch.full_like(top, weight) if weight else None
        gradient, is_sent = self.blobs[name].gradient, sent.pop(name, None)
        if weight and name not in self._losses:
            own = torch.full_like(top, weight)
            gradient.set(own + gradient.tensor(top.device) if is_sent else own)
        elif is_sent is False or not (weight or gradient.is_set):
            return None
        return gradient.tensor(top.device)

    def _observe(self, layer: Layer, tops: Sequence[Tensor]) -> None:
        """Shows the blobs of a pass that the graph makes by itself."""
        self._latest.pop(layer, None)
        for name, top in zip(layer.tops, tops, strict=False):
            if name:
                self.blobs[name].hold(top)
                if top.requires_grad and name not in self._losses:
                    top.register_hook(functools.partial(self._show_diff, self.blobs[name]))

    def _show_diff(self, blob: Blob, diff: Tensor | None) -> None:
        if diff is not None:
            blob.gradient.set(diff if self.iter_size == 1 else diff * self.iter_size)


def _is_part_of(top: Tensor, others: Sequence[Tensor]) -> bool:
    """torch gives a view where Caffe makes a copy, as for a slice."""
    address = top.untyped_storage().data_ptr()
    return 0 in top.stride() or any(x.untyped_storage().data_ptr() == address for x in others)
