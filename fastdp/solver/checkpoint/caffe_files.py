"""Caffe's binary files: .caffemodel (weights) and .solverstate (iteration and history)."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastdp import files
from fastdp.errors import InputError
from fastdp.netfile import binary
from fastdp.solver.checkpoint.archive import DamagedError

_MAX_MESSAGE_BYTES = 2**31 - 1


class Layer(NamedTuple):
    name: str
    type: str
    blobs: list[torch.Tensor]
    # Blobs with the same name here, in any layers, are one blob with one history.
    shared_names: tuple[bytes, ...] = ()


class State(NamedTuple):
    iteration: int
    drops: int
    history: list[torch.Tensor]
    model_path: Path


def read_model(path: Path) -> list[Layer]:
    """The layers that have weights, in the net's order."""
    net = _parse("Net", path, ".caffemodel")
    raw = [(x.name, x.type, x.blobs, [spec.name for spec in x.param]) for x in net.layer]
    raw += [(x.name, b"", x.blobs, x.param) for x in net.layers]
    layers = [
        Layer(_text(name), _text(kind), [_tensor(blob, path) for blob in blobs], tuple(shared))
        for name, kind, blobs, shared in raw
        if blobs
    ]
    if not layers:
        raise _unreadable(path, ".caffemodel")
    return layers


def read_state(path: Path) -> State:
    state = _parse("State", path, ".solverstate")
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
    history = [_tensor(blob, path) for blob in state.history]
    return State(state.iter, state.current_step, history, model_path)


def write_model(path: Path, layers: list[Layer]) -> None:
    if sum(_widened(b).nbytes for layer in layers for b in layer.blobs) > _MAX_MESSAGE_BYTES:
        raise InputError("A .caffemodel holds 2 GiB at most. Use a name that ends in .safetensors.")
    net = binary.messages()["Net"]()
    for layer in layers:
        entry = net.layer.add(name=layer.name.encode(), type=layer.type.encode())
        for tensor in map(_widened, layer.blobs):
            blob = entry.blobs.add(shape={"dim": tensor.shape})
            values = blob.data if tensor.dtype == torch.float32 else blob.double_data
            # In pieces, since Python floats take eight times the memory.
            for piece in tensor.flatten().split(1 << 20):
                values.extend(piece.tolist())
    files.write_atomically(path, net.SerializeToString())


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    fits = tensor.is_floating_point() and tensor.element_size() <= 4
    return tensor.detach().to(torch.float32 if fits else torch.float64)


def _parse(message: str, path: Path, suffix: str) -> Any:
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
    if (parsed := binary.parse(message, data)) is None:
        raise _unreadable(path, suffix)
    return parsed


def _unreadable(path: Path, suffix: str) -> DamagedError:
    return DamagedError(
        f"{files.shown(path)} is damaged, or is neither a fastdp snapshot nor a {suffix} file."
    )


def _tensor(blob: Any, path: Path) -> torch.Tensor:
    if (tensor := binary.tensor_of(blob)) is None:
        raise DamagedError(f"{files.shown(path)} is damaged: a blob's size contradicts its shape.")
    return tensor


def _text(name: bytes) -> str:
    return name.decode(errors="replace")
