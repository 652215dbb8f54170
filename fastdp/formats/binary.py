"""Caffe's binary files: weights, solver states, blobs and the records of a database."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdp import files
from fastdp.errors import DamagedError, InputError
from fastdp.formats import dialects

# Of float32 or float64.
Values = NDArray[Any]

_MAX_MESSAGE_BYTES = 2**31 - 1
# Values are written in pieces, since Python floats take eight times the memory.
_PIECE = 1 << 20


class Layer(NamedTuple):
    name: str
    type: str
    blobs: list[Values]
    # Blobs with the same name here, in any layers, are one blob with one history.
    shared_names: tuple[bytes, ...] = ()


class State(NamedTuple):
    iteration: int
    drops: int
    history: list[Values]
    model_path: Path


def read_model(path: Path) -> list[Layer]:
    """The layers that have weights, in the net's order."""
    net = _read("NetParameter", path, ".caffemodel")
    raw = [(x.name, x.type, x.blobs, [spec.name for spec in x.param]) for x in net.layer]
    raw += [(x.name, b"", x.blobs, x.param) for x in net.layers]
    layers = [
        Layer(
            _text(name), _text(kind), [_checked_array(blob, path) for blob in blobs], tuple(shared)
        )
        for name, kind, blobs, shared in raw
        if blobs
    ]
    if not layers:
        raise _unreadable(path, ".caffemodel")
    return layers


def read_state(path: Path) -> State:
    state = _read("SolverState", path, ".solverstate")
    if not state.HasField("iter") or not state.history or min(state.iter, state.current_step) < 0:
        raise _unreadable(path, ".solverstate")
    # The file names its weights as seen from where Caffe ran. The two usually travel together.
    named = Path(_text(state.learned_net))
    candidates = (path.with_suffix(".caffemodel"), path.parent / named.name, named)
    model_path = next((candidate for candidate in candidates if candidate.is_file()), None)
    if model_path is None:
        raise InputError(
            f"{files.shown(path)} needs its weights, {files.shown(named.name)}. "
            "Put that file in the same folder."
        )
    history = [_checked_array(blob, path) for blob in state.history]
    return State(state.iter, state.current_step, history, model_path)


def write_model(path: Path, layers: list[Layer]) -> None:
    if sum(blob.nbytes for layer in layers for blob in layer.blobs) > _MAX_MESSAGE_BYTES:
        raise InputError("A .caffemodel holds 2 GiB at most. Use a name that ends in .safetensors.")
    net = dialects.binary()["NetParameter"]()
    for layer in layers:
        entry = net.layer.add(name=layer.name.encode(), type=layer.type.encode())
        for array in layer.blobs:
            blob, flat = entry.blobs.add(shape={"dim": array.shape}), array.ravel()
            values = blob.data if array.dtype == np.float32 else blob.double_data
            for start in range(0, flat.size, _PIECE):
                values.extend(flat[start : start + _PIECE].tolist())
    files.write_atomically(path, net.SerializeToString())


def read_blob(path: Path) -> NDArray[np.float32]:
    """The array in a .binaryproto file."""
    blob = parse("BlobProto", files.read(path))
    if blob is None or (array := _array_of(blob)) is None:
        raise InputError(f"{files.shown(path)} is damaged, or is not a .binaryproto file.")
    return array.astype(np.float32, copy=False)


def parse(message: str, data: bytes) -> Any:
    """None if the bytes are no such message."""
    from google.protobuf.message import DecodeError

    try:
        return dialects.binary()[message].FromString(data)
    except DecodeError:
        return None


def _read(message: str, path: Path, suffix: str) -> Any:
    data = files.read(path)
    if data.startswith(b"\x89HDF"):
        raise InputError(
            f"{files.shown(path)} is an HDF5 file, which fastdp does not read. "
            "Save it from Caffe with snapshot_format: BINARYPROTO."
        )
    if data.startswith(b"PK\x03\x04"):
        raise InputError(
            f"{files.shown(path)} looks like a torch.save file. Load it in the net file, with "
            "model.load_state_dict(torch.load(path))."
        )
    if (parsed := parse(message, data)) is None:
        raise _unreadable(path, suffix)
    return parsed


def _unreadable(path: Path, suffix: str) -> DamagedError:
    return DamagedError(
        f"{files.shown(path)} is damaged, or is neither a fastdp snapshot nor a {suffix} file."
    )


def _checked_array(blob: Any, path: Path) -> Values:
    if (array := _array_of(blob)) is None:
        raise DamagedError(f"{files.shown(path)} is damaged: a blob's size contradicts its shape.")
    return array


def _array_of(blob: Any) -> Values | None:
    """None if the blob's size contradicts its shape."""
    old_shape = (blob.num, blob.channels, blob.height, blob.width)
    shape = old_shape if blob.HasField("num") else tuple(blob.shape.dim)
    values, dtype = (blob.double_data, np.float64) if blob.double_data else (blob.data, np.float32)
    if len(values) != math.prod(shape) or min(shape, default=0) < 0:
        return None
    try:
        return np.fromiter(values, dtype, len(values)).reshape(shape)
    except ValueError:  # more axes than an array can have
        return None


def _text(name: bytes) -> str:
    return name.decode(errors="replace")
