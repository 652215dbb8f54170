"""Graph: the layers of a net file, run in order as one torch module."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastdp.errors import InputError
from fastdp.messages import listed
from fastdp.netfile import loading, plan, wiring
from fastdp.netfile.definition import Definition
from fastdp.netfile.layers.base import Layer, Shape, Slot
from fastdp.netfile.layers.data import DataLayer
from fastdp.netfile.layers.python_layer import Python
from fastdp.netfile.wiring import blamed

# Layers that have one name are told apart by underscores, and after so many by their index.
_MAX_UNDERSCORES = 32


class Result(NamedTuple):
    # The tops that no layer takes as a bottom, by name.
    outputs: dict[str, Tensor]
    # The sum of all tops times their loss weights, or None if the net has no loss.
    loss: Tensor | None


class Graph(nn.Module):
    """Call it with a tensor for each top of its data layers, by name. It returns a `Result`.

    Each layer is a child with the layer's name. A dot in a name becomes an underscore, and a name
    that is taken gets one added.
    """

    def __init__(self, definition: Definition, lender: "Graph | None" = None) -> None:
        super().__init__()
        self.definition = definition
        self.name: str = definition.net.name
        self.layers: list[Layer] = wiring.build(definition, lender.layers if lender else ())
        self.data_layers = [layer for layer in self.layers if isinstance(layer, DataLayer)]
        self.input_names = [top for layer in self.data_layers for top in layer.tops]
        self.output_names = _unused_tops(self.layers)
        self.loss_weights = {
            top: weight
            for layer in self.layers
            for top, weight in zip(layer.tops, layer.loss_weights, strict=False)
            if weight
        }
        self.steps = plan.make(self.layers, self.output_names)
        # Gets each layer with its tops. While it is set, no two layers run as one.
        self.observer: Callable[[Layer, Sequence[Tensor]], None] | None = None
        self._python_layers = [layer for layer in self.layers if isinstance(layer, Python)]
        self._keys: dict[Layer, str] = {}
        repeats = Counter[str]()
        for index, layer in enumerate(self.layers):
            key = layer.name.replace(".", "_") or "_"
            repeats[key] += 1
            if repeats[key] > _MAX_UNDERSCORES:
                key += f"_{index}"
            while hasattr(self, key):
                key += "_"
            self._keys[layer] = key
            self.add_module(key, layer)

    @property
    def device(self) -> torch.device:
        layer = self._first_with_blobs
        return layer.slots[0].tensor.device if layer else torch.device("cpu")

    @functools.cached_property
    def _first_with_blobs(self) -> Layer | None:
        return next((layer for layer in self.layers if layer.slots), None)

    def keyed_slots(self) -> dict[Slot, str]:
        """Each blob once, in Caffe's order, with its state_dict key. Borrowed ones too."""
        found: dict[Slot, str] = {}
        for layer in self.layers:
            for slot in layer.slots:
                found.setdefault(slot, f"{self._keys[layer]}.{slot.name}")
        return found

    def shapes(self) -> dict[str, Shape]:
        """Of every blob, for the present shapes of the inputs."""
        shapes: dict[str, Shape] = {}
        for layer in self.layers:
            with blamed(layer.spec, RuntimeError, IndexError):
                tops = layer.top_shapes(*(shapes[name] for name in layer.bottoms))
            shapes.update((top, shape) for top, shape in zip(layer.tops, tops, strict=False) if top)
        return shapes

    def verify(self) -> None:
        """Checks what it can of the data, for a run in which no script supplies any."""
        for layer in self.data_layers:
            with blamed(layer.spec):
                layer.source.verify()

    def forward(self, batch: Mapping[str, Tensor] | None = None, /, **inputs: Tensor) -> Result:
        blobs = {**batch, **inputs} if batch else inputs
        if missing := [name for name in self.input_names if name not in blobs]:
            raise InputError(f"The net needs a tensor for each of its inputs: {listed(missing)}.")
        loss: Tensor | None = None
        finals: dict[Layer, list[Tensor]] = {}
        fused: Layer | None = None
        for step in self.steps:
            layer, options = step.layer, dict[str, Any]()
            if step.overwriter:
                options["final"] = finals.setdefault(step.overwriter, [])
            if step.then and not self.observer:
                options["then"] = fused = step.then
            if layer is fused or isinstance(layer, DataLayer):
                tops: Sequence[Tensor] = [blobs[name] for name in layer.tops]
            else:
                bottoms = [blobs[name] for name in layer.bottoms]
                if step.aliases:
                    bottoms[0] = bottoms[0].clone()  # its own backward pass needs these values
                tops = self.run_layer(layer, bottoms, options)
                for name in step.aliases:
                    blobs[name].data.copy_(tops[0].detach().reshape(blobs[name].shape))
                blobs.update(zip(layer.tops, tops, strict=False))
            if layer in finals:
                finals[layer].append(tops[0].detach())
            for top, weight in zip(tops, layer.loss_weights, strict=False):
                if weight:
                    term = top.sum() if top.dim() else top
                    term = term if weight == 1 else term * weight
                    loss = term if loss is None else loss + term
            if self.observer:
                self.observer(layer, tops)
            for name in step.frees:
                del blobs[name]
        if self._python_layers and loss is not None and loss.requires_grad:
            loss = loss.clone()  # so that the hook runs before any layer's backward, and only here
            loss.register_hook(self.set_loss_scale)
        return Result({name: blobs[name] for name in self.output_names}, loss)

    def run_layer(
        self, layer: Layer, bottoms: list[Tensor], options: dict[str, Any]
    ) -> Sequence[Tensor]:
        for index, propagates in enumerate(layer.spec.propagate_down):
            if not propagates:
                bottoms[index] = bottoms[index].detach()
        try:
            tops: Sequence[Tensor] = layer(*bottoms, **options)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            # torch raises these two for a label or an index that is out of range.
            with blamed(layer.spec, IndexError, RuntimeError):
                raise
        return tops if bottoms else [top.to(self.device) for top in tops]

    def set_loss_scale(self, scale: Tensor | float) -> None:
        for layer in self._python_layers:
            layer.loss_scale = scale


def load(
    path: str | os.PathLike[str], phase: str = "TRAIN", level: int = 0, stages: Sequence[str] = ()
) -> Graph:
    """The net of a net file for that phase, level and stages, with freshly filled weights."""
    if phase not in ("TRAIN", "TEST"):
        raise InputError(f'phase is "TRAIN" or "TEST"; got {phase!r}.')
    state = {
        "phase": phase,
        "level": level,
        "stage": [stages] if isinstance(stages, str) else stages,
    }
    return Graph(loading.from_file(path).in_state(phase, state))


def _unused_tops(layers: list[Layer]) -> list[str]:
    unused: set[str] = set()
    for layer in layers:
        unused.difference_update(layer.bottoms)
        unused.update(layer.tops)
    return sorted(unused - {""})
