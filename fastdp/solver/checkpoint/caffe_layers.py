"""Matches the layers of a .caffemodel with the modules of a torch model, by name."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from fastdp import files
from fastdp.errors import InputError
from fastdp.formats.stored import Layer
from fastdp.messages import quoted
from fastdp.netfile import wiring
from fastdp.netfile.graph import Graph
from fastdp.torch_compat import BatchNorm


class Match(NamedTuple):
    # By state_dict key, in the model's shapes.
    weights: dict[str, torch.Tensor]
    # The key of each distinct blob, in the order of Caffe's history; None if the model lacks it.
    order: list[str | None]
    unused_layers: list[str]


def module_keys(state: dict[str, Any]) -> dict[str, list[str]]:
    """The state_dict keys of each module's own tensors: its parameters, then its buffers."""
    keys: dict[str, list[str]] = {}
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            keys.setdefault(key.rpartition(".")[0], []).append(key)
    return keys


def match(model: nn.Module, layers: list[Layer], path: Path) -> Match:
    if isinstance(model, Graph):
        return _match_graph(model, layers, path)
    state = model.state_dict(keep_vars=True)
    keys, modules = module_keys(state), dict(model.named_modules(remove_duplicate=False))
    result = Match({}, [], [])
    shared: set[bytes] = set()
    scale_keys: list[str] = []
    for layer in layers:
        own = keys.get(layer.name, [])
        parameters = [key for key in own if isinstance(state[key], nn.Parameter)]
        blobs = [torch.from_numpy(blob) for blob in layer.blobs]
        targets = own if len(own) == len(blobs) else parameters
        # Caffe splits batch norm in two: statistics with a divisor, then a Scale layer.
        is_norm = isinstance(modules.get(layer.name), BatchNorm) and _is_batch_norm(layer)
        if is_norm:
            divisor = blobs[2].item()
            blobs = [blob / divisor if divisor else torch.zeros_like(blob) for blob in blobs[:2]]
            targets = [key for key in own if key.endswith(("running_mean", "running_var"))]
        elif not own and layer.type == "Scale":
            targets = scale_keys
        scale_keys = parameters if is_norm else []

        if not own and not targets:
            result.unused_layers.append(layer.name)
        elif len(targets) != len(blobs):
            raise _wrong_count(layer, len(targets), path)
        for key, blob in zip(targets, blobs, strict=False):
            result.weights[key] = shaped_like(state[key], blob, key, path)
        for index in range(len(layer.blobs)):
            name = layer.shared_names[index] if index < len(layer.shared_names) else b""
            if not name or name not in shared:
                result.order.append(targets[index] if index < len(targets) else None)
            shared.add(name)
    return result


def _match_graph(graph: Graph, layers: list[Layer], path: Path) -> Match:
    keys, namesakes = graph.keyed_slots(), wiring.by_name(graph.layers)
    result = Match({}, list(keys.values()), [])
    for layer in layers:
        if not namesakes.get(layer.name):
            result.unused_layers.append(layer.name)
            continue
        own = namesakes[layer.name].pop(0)
        stored = dict(zip(layer.indices or itertools.count(), layer.blobs, strict=False))
        needed = {i for i, x in enumerate(own.slots) if not layer.indices or x.owner is own}
        if not needed <= stored.keys() or max(stored) >= len(own.slots):
            raise _wrong_count(layer, len(own.slots), path)
        for index, blob in stored.items():
            slot, target = own.slots[index], own.blobs[index]
            shaped = shaped_like(target, torch.from_numpy(blob), keys[slot], path)
            result.weights[keys[slot]] = shaped.reshape(slot.shape)
    return result


def _wrong_count(layer: Layer, count: int, path: Path) -> InputError:
    return InputError(
        f"{files.shown(path)}: layer {quoted(layer.name)} has {len(layer.blobs)} blobs, and the "
        f"model's has {count}. Make them agree, or rename the model's layer to skip it."
    )


def layers_of(model: nn.Module) -> list[Layer]:
    """The model's weights, laid out so that `match` reads them back."""
    if isinstance(model, Graph):
        return [_layer(x.name, x.spec.type, x.blobs) for x in model.layers if x.slots]
    state, modules = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
    layers = []
    for name, keys in module_keys(state).items():
        module = modules.get(name)
        if isinstance(module, BatchNorm) and module.running_mean is not None:
            statistics = [module.running_mean, module.running_var, torch.ones(1)]
            layers.append(_layer(name, "BatchNorm", [t for t in statistics if t is not None]))
            if module.affine:
                layers.append(_layer(f"{name}/scale", "Scale", list(module.parameters())))
        else:
            layers.append(_layer(name, type(module).__name__, [state[key] for key in keys]))
    return layers


def _layer(name: str, kind: str, tensors: list[torch.Tensor]) -> Layer:
    def widened(tensor: torch.Tensor) -> torch.Tensor:
        fits = tensor.is_floating_point() and tensor.element_size() <= 4
        return tensor.detach().to("cpu", torch.float32 if fits else torch.float64)

    return Layer(name, kind, [widened(tensor).numpy() for tensor in tensors])


def shaped_like(target: torch.Tensor, blob: torch.Tensor, key: str, path: Path) -> torch.Tensor:
    # Old files give every blob four dimensions, padded with ones in front.
    padded = (1,) * (4 - target.dim()) + tuple(target.shape)
    if tuple(blob.shape) not in (tuple(target.shape), padded):
        raise wrong_shape(target, blob, key, path)
    return blob.reshape(target.shape)


def wrong_shape(target: torch.Tensor, found: torch.Tensor, key: str, path: Path) -> InputError:
    return InputError(
        f"{files.shown(path)}: {quoted(key)} has shape {list(found.shape)}, and the model's has "
        f"{list(target.shape)}. Use the model that was saved, or, to learn this layer afresh, "
        "rename it and load the file as weights."
    )


def _is_batch_norm(layer: Layer) -> bool:
    return (
        (layer.type == "BatchNorm" or bool(layer.indices))
        and len(layer.blobs) == 3
        and layer.blobs[2].size == 1
    )
