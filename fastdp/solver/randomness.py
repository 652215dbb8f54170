"""The global random generators of torch, Python and NumPy, as a snapshot stores them."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fastdp import torch_compat


def seed(value: int) -> None:
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value % 2**32)


def capture(device: torch.device) -> dict[str, Any]:
    version, words, gaussian = random.getstate()
    numpy_state: Any = np.random.get_state()
    kind, keys, *rest = numpy_state
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "python": [version, torch.tensor(words), gaussian],
        "numpy": [kind, torch.from_numpy(keys.astype(np.int64)), *rest],
    }


def has_moved(state: dict[str, Any], device: torch.device) -> bool:
    """Whether anything was drawn since `state` was captured."""
    pairs = zip(
        torch_compat.tree_leaves(state), torch_compat.tree_leaves(capture(device)), strict=True
    )
    return not all(old.equal(new) if torch.is_tensor(old) else old == new for old, new in pairs)


def restore(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    kind, keys, *rest = state["numpy"]
    np.random.set_state((kind, keys.numpy().astype(np.uint32), *rest))


@contextlib.contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """What is drawn inside leaves no trace on what is drawn afterwards."""
    state = capture(device)
    try:
        yield
    finally:
        restore(state, device)
