"""Other tensors over the same memory: finding out that there are some, and moving them aside."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fastdp import _C, torch_compat
from fastdp.tensors import flat


def tensors_over(tensor: Tensor) -> int:
    """How many tensors use this one's storage, itself included."""
    storage = tensor.untyped_storage()  # which counts too
    return int(torch_compat.storage_use_count(torch_compat.storage_handle(storage))) - 1


def release_arena(arena: _C.Buffer, kept: Iterable[Tensor]) -> None:
    """Frees an old plan's memory, although the script has aliases of the `kept` tensors in it."""
    kept = list(kept)
    if kept and kept[0].is_cpu:
        # The addresses stay the same, so that even a NumPy array over a weight keeps working.
        values = [flat(tensor).clone() for tensor in kept]
        arena.discard()
        with torch.inference_mode():
            torch_compat.foreach_copy_([flat(tensor).data for tensor in kept], values)
    elif torch_compat.CAN_MOVE_STORAGE:
        for tensor in kept:
            torch_compat.move_storage(tensor)
