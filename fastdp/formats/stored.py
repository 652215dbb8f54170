"""What Caffe's files of weights and of solver states hold, in either of their two formats."""

from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

# Of float32 or float64.
Values = NDArray[Any]


class Layer(NamedTuple):
    name: str
    type: str
    blobs: list[Values]
    # Blobs with the same name here, in any layers, are one blob with one history.
    shared_names: tuple[bytes, ...] = ()
    # Which of the layer's blobs these are, if not all: an HDF5 file has a shared blob only once.
    indices: tuple[int, ...] | None = None


class State(NamedTuple):
    iteration: int
    drops: int
    history: list[Values]
    model_path: Path
    # What only fastdp writes and reads.
    extra: bytes = b""
