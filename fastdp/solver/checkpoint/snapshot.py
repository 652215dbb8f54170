"""What a snapshot holds, where it goes, and whether it fits the model that is to take it.

Version 1 of the format is a safetensors file, with three entries in its metadata:

    fastdp.version  "1". A newer one is refused.
    fastdp.tree     The fields of `Snapshot` as JSON, with {"$tensor": name} for each tensor.
    fastdp.sha256   Of that JSON, then of each tensor's name, dtype, shape and bytes, in order of
                    name.

A Caffe net also gets Caffe's two files. Beside Caffe's fields, that .solverstate has such an
archive of what they lack: `ranks`, and of `history` all but the blobs.
"""

import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fastdp import files
from fastdp.errors import InputError, TrainingError
from fastdp.formats import binary, hdf5
from fastdp.formats.stored import State
from fastdp.messages import listed, warn
from fastdp.netfile.graph import Graph
from fastdp.solver.checkpoint import archive, caffe_layers, weights
from fastdp.solver.config import SolverConfig

# The optimizer's state, by parameter name.
History = dict[str, dict[str, Any]]


@dataclass
class Snapshot:
    """These field names are part of the stored format."""

    iteration: int
    drops: int  # of lr_policy "multistep"
    type: str
    model: dict[str, Any]
    history: History  # "step", "h", "v" and "master"
    # Each rank's "random" state, "data" position and unshared "buffers", and from rank 1 on its
    # "history" where averaging keeps that apart; a net file's "recurrent" state. The files that
    # Caffe writes have none.
    ranks: list[dict[str, Any]]


def prefix(config: SolverConfig, run_dir: Path | None) -> Path:
    """Where snapshots go. As in Caffe, the solver file's name fills in for a missing one."""
    source = Path(config._path or "solver")
    if not config.snapshot_prefix:
        return (run_dir or source.parent) / source.stem
    given = Path(config.snapshot_prefix).expanduser()
    is_folder = config.snapshot_prefix.endswith("/") or os.path.isdir(given)
    return given / source.stem if is_folder else given


def path_at(prefix: Path, iteration: int) -> Path:
    return prefix.with_name(f"{prefix.name}_iter_{iteration}.safetensors")


def newest_first(prefix: Path) -> list[Path]:
    pattern = re.compile(
        rf"{re.escape(prefix.name)}_iter_(\d+)\.(safetensors|solverstate(?:\.h5)?)"
    )
    names = os.listdir(prefix.parent) if prefix.parent.is_dir() else []
    matches = [match for name in names if (match := pattern.fullmatch(name))]
    matches.sort(key=lambda match: (-int(match[1]), match[2]))
    return [prefix.with_name(match[0]) for match in matches]


def prepare_folder(prefix: Path) -> None:
    # First, since on a full disk that may be what makes room.
    files.remove_partial(prefix.parent, f"{glob.escape(prefix.name)}_iter_*")
    files.prepare_folder(prefix.parent, "snapshot_prefix")


def write(path: Path, snapshot: Snapshot) -> None:
    # A finite loss does not rule this out: it was computed before the latest update.
    broken = [
        name
        for name, state in snapshot.history.items()
        if not all(_finite(value) for value in (snapshot.model.get(name), *state.values()))
    ]
    if broken:
        raise TrainingError(
            f"At iteration {snapshot.iteration} the weights or history of {listed(broken)} are no "
            "longer finite, so no snapshot was written. Lower base_lr, or set clip_gradients."
        )
    archive.write(path, vars(snapshot))


def write_for_caffe(
    path: Path, snapshot: Snapshot, graph: Graph, history_names: tuple[str, ...], as_hdf5: bool
) -> list[Path]:
    """Writes the .caffemodel and the .solverstate beside `path`, and returns those written."""
    model_path, state_path = (
        path.with_suffix(suffix + ".h5" * as_hdf5) for suffix in (".caffemodel", ".solverstate")
    )
    layers, slots = caffe_layers.layers_of(graph), graph.keyed_slots()
    # Caffe has a history for every blob, also for those that it does not train.
    history = [
        snapshot.history[key][name].detach().float().cpu().numpy()
        if name in snapshot.history.get(key, ())
        else np.zeros(slot.shape, np.float32)
        for name in history_names
        for slot, key in slots.items()
    ]
    rest = {
        key: {name: x for name, x in entry.items() if name not in history_names}
        for key, entry in snapshot.history.items()
    }
    extra = archive.to_bytes({"ranks": snapshot.ranks, "history": rest})
    written = []
    if as_hdf5 or binary.fits([blob for layer in layers for blob in layer.blobs]):
        binary.write_model(model_path, layers, as_hdf5)
        written.append(model_path)
    if written and (as_hdf5 or binary.fits(history, len(extra))):
        state = State(snapshot.iteration, snapshot.drops, history, model_path, extra)
        binary.write_state(state_path, state, as_hdf5)
        written.append(state_path)
    else:
        warn(
            f"{files.shown(state_path if written else model_path)} would be over protobuf's limit "
            "of 2 GiB, and is left out. For Caffe's files of this net, set snapshot_format: HDF5."
        )
    return written


def read(
    path: Path, model: nn.Module, solver_type: str, history_names: tuple[str, ...]
) -> Snapshot:
    """Returns a snapshot that is sure to fit the model and the solver type. Changes nothing."""
    if path.name.endswith((".caffemodel", ".caffemodel.h5")):
        raise _only_weights(path)
    if not archive.recognises(path):
        return _read_caffe(path, model, solver_type, history_names)
    tree = archive.read(path)
    if "iteration" not in tree:
        raise _only_weights(path)
    snapshot, state = Snapshot(**tree), model.state_dict()
    if snapshot.type != solver_type:
        raise InputError(
            f"{files.shown(path)} holds the history of {snapshot.type}, and this solver is "
            f"{solver_type}. Set type back, or load the file as weights and start afresh."
        )
    _check_names(
        path,
        missing=[key for key in state if key not in snapshot.model],
        extra=[key for key in snapshot.model if key not in state],
    )
    weights.check_shapes(state, snapshot.model, path)
    return snapshot


def _read_caffe(
    path: Path, model: nn.Module, solver_type: str, history_names: tuple[str, ...]
) -> Snapshot:
    saved = binary.read_state(path)
    found, order, unused = caffe_layers.match(
        model, binary.read_model(saved.model_path), saved.model_path
    )
    if not isinstance(model, Graph) and hdf5.recognises(saved.model_path):
        raise InputError(
            f"{files.shown(saved.model_path)} does not keep the order of its layers, so only a "
            "Caffe net file can be matched with its history. Load it as weights."
        )
    _check_names(saved.model_path, weights.absent_parameters(model, found), unused)
    if len(saved.history) != len(order) * len(history_names):
        raise InputError(
            f"{files.shown(path)} has {len(saved.history)} history blobs, and {solver_type} needs "
            f"{len(order) * len(history_names)}. Use the solver type that wrote it, or load the "
            ".caffemodel as weights."
        )
    # A tied parameter's history goes by its first name.
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    named = model.named_parameters(remove_duplicate=False)
    owners = {name: first_names[id(parameter)] for name, parameter in named}
    history: History = {}
    for index, key in enumerate(order):
        if key in owners:
            blobs = map(torch.from_numpy, saved.history[index :: len(order)])
            history[owners[key]] = {"step": torch.tensor(float(saved.iteration))} | {
                name: caffe_layers.shaped_like(found[key], blob, key, path).float()
                for name, blob in zip(history_names, blobs, strict=True)
            }
    extra = archive.from_bytes(saved.extra, path) if saved.extra else {}
    for key, rest in extra.get("history", {}).items():
        if key in history:  # an entry that is empty has been reset by averaging
            history[key] = history[key] | rest if rest else {}
    ranks = extra.get("ranks", [])
    return Snapshot(saved.iteration, saved.drops, solver_type, found, history, ranks)


def _check_names(path: Path, missing: list[str], extra: list[str]) -> None:
    differences = [f"it lacks {listed(missing)}"] if missing else []
    differences += [f"the model lacks {listed(extra)}"] if extra else []
    if differences:
        raise InputError(
            f"{files.shown(path)} was saved from another model: {'; '.join(differences)}. "
            "To take just the layers that match, load it as weights."
        )


def _only_weights(path: Path) -> InputError:
    return InputError(
        f"{files.shown(path)} holds weights but no solver state. Load it with --weights or "
        "copy_from, or resume from a snapshot or .solverstate file."
    )


def _finite(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or bool(value.isfinite().all())
