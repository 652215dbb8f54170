"""Caffe's weights and solver states under `snapshot_format: HDF5`."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fastdp import files
from fastdp.errors import DamagedError
from fastdp.extras import library
from fastdp.formats.stored import Layer, State, Values


def recognises(path: Path) -> bool:
    return files.read(path, 4) == b"\x89HDF"


def read_model(path: Path) -> list[Layer]:
    """The file keeps neither the layers' types nor their order."""
    h5py, found = library("h5py"), dict[str, dict[int, Values]]()

    def visit(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):  # a slash in a layer's name makes groups of its own
            layer, _, index = name.rpartition("/")
            found.setdefault(layer, {})[int(index)] = _values(item)

    with _opened(path, ".caffemodel.h5") as file:
        file["data"].visititems(visit)
    return [
        Layer(name, "", [blobs[i] for i in sorted(blobs)], indices=tuple(sorted(blobs)))
        for name, blobs in found.items()
    ]


def read_state(path: Path) -> State:
    with _opened(path, ".solverstate.h5") as file:
        iteration, drops = (int(np.ravel(file[name])[0]) for name in ("iter", "current_step"))
        history = [_values(file["history"][str(i)]) for i in range(len(file["history"]))]
        model = file["learned_net"][()].decode(errors="replace") if "learned_net" in file else ""
        extra = file["fastdp"][()].tobytes() if "fastdp" in file else b""
    return State(iteration, drops, history, Path(model), extra)


def model_bytes(layers: list[Layer]) -> bytes:
    with library("h5py").File(buffer := io.BytesIO(), "w") as file:
        data = file.create_group("data")
        for layer in layers:
            for index, blob in enumerate(layer.blobs):
                data[f"{layer.name}/{index}"] = blob
    return buffer.getvalue()


def state_bytes(state: State) -> bytes:
    with library("h5py").File(buffer := io.BytesIO(), "w") as file:
        file["iter"] = np.array([state.iteration], np.int32)
        file["current_step"] = np.array([state.drops], np.int32)
        file["learned_net"] = np.bytes_(bytes(state.model_path) + b"\0")
        file["fastdp"] = np.frombuffer(state.extra, np.uint8)
        history = file.create_group("history")
        for index, blob in enumerate(state.history):
            history[str(index)] = blob
    return buffer.getvalue()


@contextlib.contextmanager
def _opened(path: Path, kind: str) -> Iterator[Any]:
    h5py = library("h5py")
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError):
        raise DamagedError(
            f"{files.shown(path)} is damaged, or is an HDF5 file that is no {kind} file."
        ) from None


def _values(dataset: Any) -> Values:
    return np.asarray(dataset[()], np.float64 if dataset.dtype == np.float64 else np.float32)
