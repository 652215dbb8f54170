"""Caffe's binary files: weights, solver states, blobs and the records of a database."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdp import files
from fastdp.errors import DamagedError, InputError
from fastdp.formats import dialects, hdf5
from fastdp.formats.stored import Layer, State, Values

_MAX_BYTES = 2**31 - 1
_BYTES_AROUND_A_BLOB = 1024


def read_model(path: Path) -> list[Layer]:
    """The layers that have weights, in the net's order."""
    if hdf5.recognises(path):
        return hdf5.read_model(path)
    net = _read("NetParameter", path, ".caffemodel")
    raw = [(x.name, x.type, x.blobs, [spec.name for spec in x.param]) for x in net.layer]
    raw += [(x.name, b"", x.blobs, x.param) for x in net.layers]
    raw += [(x.layer.name, b"", x.layer.blobs, []) for x in net.layers]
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
    """Its `model_path` is where the weights are now."""
    state = hdf5.read_state(path) if hdf5.recognises(path) else _read_state(path)
    if not state.history or min(state.iteration, state.drops) < 0:
        raise _unreadable(path, ".solverstate")
    # The file names its weights as seen from where Caffe ran. The two usually travel together.
    named, stem = state.model_path, path.with_suffix("") if path.suffix == ".h5" else path
    sibling = stem.with_suffix(".caffemodel.h5" if path.suffix == ".h5" else ".caffemodel")
    candidates = (sibling, path.parent / named.name, named)
    model_path = next((candidate for candidate in candidates if candidate.is_file()), None)
    if model_path is None:
        raise InputError(
            f"{files.shown(path)} needs its weights, {files.shown(named.name)}. "
            "Put that file in the same folder."
        )
    return state._replace(model_path=model_path)


def _read_state(path: Path) -> State:
    state = _read("SolverState", path, ".solverstate")
    if not state.HasField("iter"):
        raise _unreadable(path, ".solverstate")
    history = [_checked_array(blob, path) for blob in state.history]
    model_path = Path(_text(state.learned_net))
    return State(state.iter, state.current_step, history, model_path, state.fastdp)


def write_model(path: Path, layers: list[Layer], as_hdf5: bool = False) -> None:
    if as_hdf5:
        return files.write_atomically(path, hdf5.model_bytes(layers))
    if not fits([blob for layer in layers for blob in layer.blobs]):
        raise InputError("A .caffemodel holds 2 GiB at most. Use a name that ends in .safetensors.")
    net = dialects.for_writing()["NetParameter"]()
    for layer in layers:
        entry = net.layer.add(name=layer.name.encode(), type=layer.type.encode())
        for array in layer.blobs:
            entry.blobs.add(**_fields_of(array))
    files.write_atomically(path, net.SerializeToString())


def write_state(path: Path, state: State, as_hdf5: bool = False) -> None:
    if as_hdf5:
        return files.write_atomically(path, hdf5.state_bytes(state))
    message = dialects.for_writing()["SolverState"](
        iter=state.iteration,
        current_step=state.drops,
        learned_net=bytes(state.model_path),
        fastdp=state.extra,
    )
    for array in state.history:
        message.history.add(**_fields_of(array))
    files.write_atomically(path, message.SerializeToString())


def fits(arrays: list[Values], more_bytes: int = 0) -> bool:
    """Whether one protobuf message can hold them, with their names and shapes."""
    return sum(array.nbytes + _BYTES_AROUND_A_BLOB for array in arrays) + more_bytes <= _MAX_BYTES


def write_image(path: Path, image: NDArray[np.float32]) -> None:
    """A .binaryproto file with the four old sizes, as scripts expect of a mean image."""
    sizes = dict(zip(("num", "channels", "height", "width"), (1, *image.shape), strict=True))
    blob = dialects.for_writing()["BlobProto"](**sizes, data=image.astype("<f4").tobytes())
    files.write_atomically(path, blob.SerializeToString())


def _fields_of(array: Values) -> dict[str, Any]:
    name, dtype = ("data", "<f4") if array.dtype == np.float32 else ("double_data", "<f8")
    return {"shape": {"dim": array.shape}, name: array.astype(dtype, copy=False).tobytes()}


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
