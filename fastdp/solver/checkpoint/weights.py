"""Loading and saving a model's weights alone, as safetensors or as a .caffemodel."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastdp import files
from fastdp.errors import InputError
from fastdp.formats import binary
from fastdp.messages import listed, warn
from fastdp.netfile.graph import Graph
from fastdp.solver.checkpoint import archive, caffe_layers


def copy_from(model: nn.Module, path: Path) -> None:
    """Loads the layers whose names match. On an error the model is untouched."""
    found, unused = _read(model, path)
    if not found:
        raise InputError(
            f"No layer of {files.shown(path)} has the name of a module in the model. The file has "
            f"{listed(unused)}; the model has {listed(caffe_layers.module_keys(_state(model)))}."
        )
    load(model, found)
    if kept := absent_parameters(model, found):
        warn(f"{files.shown(path)} has no values for {listed(kept)}, which stay as they were.")


def copy_into_own_layers(graph: Graph, path: Path) -> None:
    """For a test net, whose other layers have the training net's weights."""
    if own := graph.state_dict():
        load(graph, {key: x for key, x in _read(graph, path)[0].items() if key in own})


def _read(model: nn.Module, path: Path) -> tuple[dict[str, Any], list[str]]:
    """The file's tensors by the model's keys, and the names in it that the model lacks."""
    if not archive.recognises(path):
        found, _, unused = caffe_layers.match(model, binary.read_model(path), path)
        return found, unused
    state, saved = _state(model), archive.read(path)["model"]
    found = {key: value for key, value in saved.items() if key in state}
    check_shapes(state, found, path)
    return found, [key for key in saved if key not in state]


def _state(model: nn.Module) -> dict[str, Any]:
    """A graph's includes the blobs that it has from another."""
    if isinstance(model, Graph):
        return {key: slot.tensor.detach() for slot, key in model.keyed_slots().items()}
    return model.state_dict()


def load(model: nn.Module, found: Mapping[str, Any]) -> None:
    if isinstance(model, Graph):
        for key, tensor in _state(model).items():
            if key in found:
                tensor.copy_(found[key])
        return
    # The model's own dict carries the module versions that load_state_dict looks for.
    state = model.state_dict()
    state.update(found)
    model.load_state_dict(state)


def save(model: nn.Module, path: Path, as_hdf5: bool = False) -> None:
    if path.suffix == ".safetensors" and not as_hdf5:
        archive.write(path, {"model": _state(model)})
    else:
        binary.write_model(path, caffe_layers.layers_of(model), as_hdf5 or path.suffix == ".h5")


def check_shapes(state: Mapping[str, Any], found: Mapping[str, Any], path: Path) -> None:
    """load_state_dict also checks, but only after it has overwritten the tensors that fit."""
    for key, value in found.items():
        if isinstance(state[key], torch.Tensor) and state[key].shape != value.shape:
            raise caffe_layers.wrong_shape(state[key], value, key, path)


def absent_parameters(model: nn.Module, found: Mapping[str, Any]) -> list[str]:
    """The parameters that `found` lacks under every one of their names."""
    named = model.named_parameters(remove_duplicate=False)
    present = {id(parameter) for name, parameter in named if name in found}
    return [name for name, parameter in model.named_parameters() if id(parameter) not in present]


def paths_in(entries: list[str]) -> list[Path]:
    """The files that a solver's `weights` names. As in Caffe, an entry may list several."""
    return [
        Path(name.strip()).expanduser()
        for entry in entries
        for name in ([entry] if os.path.exists(entry) else entry.split(","))
    ]
