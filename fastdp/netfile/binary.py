"""Caffe's binary messages: blobs, database records, weights and solver states."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastdp import files
from fastdp.errors import InputError


@functools.cache
def messages() -> dict[str, Any]:
    """Only the fields that fastdp needs; protobuf skips the others."""
    # Imported late, to keep `import fastdp` quick.
    from fastdp.proto_schema import message_classes, repeated

    blobs = repeated("Blob")
    return message_classes(
        {
            "Shape": {1: ("dim", repeated("int64"))},
            "Blob": {
                1: ("num", int),
                2: ("channels", int),
                3: ("height", int),
                4: ("width", int),
                5: ("data", repeated("float32")),
                7: ("shape", "Shape"),
                8: ("double_data", list[float]),
            },
            "Datum": {
                1: ("channels", int),
                2: ("height", int),
                3: ("width", int),
                4: ("data", bytes),
                5: ("label", int),
                6: ("float_data", repeated("float32")),
                7: ("encoded", bool),
            },
            "ParamSpec": {1: ("name", bytes)},
            "Layer": {
                1: ("name", bytes),
                2: ("type", bytes),
                6: ("param", repeated("ParamSpec")),
                7: ("blobs", blobs),
            },
            "OldLayer": {4: ("name", bytes), 6: ("blobs", blobs), 1001: ("param", list[bytes])},
            "Net": {2: ("layers", repeated("OldLayer")), 100: ("layer", repeated("Layer"))},
            "State": {
                1: ("iter", int),
                2: ("learned_net", bytes),
                3: ("history", blobs),
                4: ("current_step", int),
            },
        }
    )


def parse(message: str, data: bytes) -> Any:
    """None if the bytes are no such message."""
    from google.protobuf.message import DecodeError

    try:
        return messages()[message].FromString(data)
    except DecodeError:
        return None


def tensor_of(blob: Any) -> torch.Tensor | None:
    """None if the blob's size contradicts its shape."""
    old_shape = (blob.num, blob.channels, blob.height, blob.width)
    shape = old_shape if blob.HasField("num") else tuple(blob.shape.dim)
    values, dtype = (blob.double_data, np.float64) if blob.double_data else (blob.data, np.float32)
    if len(values) != math.prod(shape) or min(shape, default=0) < 0:
        return None
    return torch.from_numpy(np.fromiter(values, dtype, len(values))).reshape(shape)


def read_blob(path: Path) -> torch.Tensor:
    blob = parse("Blob", files.read(path))
    if blob is None or (tensor := tensor_of(blob)) is None:
        raise InputError(f"{files.shown(path)} is damaged, or is not a .binaryproto file.")
    return tensor.float()
