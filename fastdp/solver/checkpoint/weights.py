"""Loading and saving a model's weights alone, as safetensors or as a .caffemodel."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastdp import files
from fastdp.errors import InputError
from fastdp.messages import listed, warn
from fastdp.solver.checkpoint import archive, caffe_files, caffe_layers


def copy_from(model: nn.Module, path: Path) -> None:
    """Loads the layers whose names match. On an error the model is untouched."""
    state = model.state_dict()
    if archive.recognises(path):
        saved = archive.read(path)["model"]
        found = {key: value for key, value in saved.items() if key in state}
        unused = [key for key in saved if key not in state]
        check_shapes(state, found, path)
    else:
        found, _, unused = caffe_layers.match(model, caffe_files.read_model(path), path)
    if not found:
        raise InputError(
            f"No layer of {files.shown(path)} has the name of a module in the model. The file has "
            f"{listed(unused)}; the model has {listed(caffe_layers.module_keys(state))}."
        )
    load(model, found)
    if kept := absent_parameters(model, found):
        warn(f"{files.shown(path)} has no values for {listed(kept)}, which stay as they were.")


def load(model: nn.Module, found: Mapping[str, Any]) -> None:
    # The model's own dict carries the module versions that load_state_dict looks for.
    state = model.state_dict()
    state.update(found)
    model.load_state_dict(state)


def save(model: nn.Module, path: Path) -> None:
    if path.suffix == ".safetensors":
        archive.write(path, {"model": model.state_dict()})
    else:
        caffe_files.write_model(path, caffe_layers.layers_of(model))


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
