"""Running out of memory, as one message."""

import contextlib
import re
from collections.abc import Iterator

import torch

from fastdp.errors import FastdpError, TrainingError

# torch reports these for the CPU, as plain RuntimeErrors.
_SIGNS = ("can't allocate memory", "std::bad_alloc")
_ADVICE = (
    "Training needs room for the weights, their gradients and history, and the blobs of a batch. "
    "Free some memory, or run fewer ranks on this machine. Without batch norm, half the "
    "batch_size with twice the iter_size trains the same with smaller blobs."
)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, FastdpError) as error:
        text = str(error)
        is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not is_typed and not any(sign in text for sign in _SIGNS):
            raise
        where = " on the GPU" if isinstance(error, torch.OutOfMemoryError) else ""
        size = re.search(r"allocate ([\d.]+ \w+)", text)
        wanted = f", with {size[1]} more to allocate" if size else ""
        raise TrainingError(f"Out of memory{where}{wanted}. {_ADVICE}") from None
