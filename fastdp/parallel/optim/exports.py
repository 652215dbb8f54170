"""Whole copies of sharded optimizer state that the script has been given, and may write to."""

import sys
import weakref
from typing import Any

from torch import Tensor

from fastdp import _C, torch_compat
from fastdp.messages import warn
from fastdp.parallel.plan.aliases import tensors_over
from fastdp.tensors import flat, is_dense

Entry = dict[str, Any]


def _fingerprint(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return [_fingerprint(leaf) for leaf in torch_compat.tree_leaves(value)]
    if isinstance(value, int | float):
        return repr(value)
    if not isinstance(value, Tensor):
        return id(value)
    data = value.detach().cpu()
    data = flat(data if is_dense(data) else data.contiguous())
    checksum = _C.host_checksum(data.data_ptr(), data.nbytes)
    return value.shape, value.stride(), value.dtype, checksum


class Export:
    """One parameter's entry, which stands in `optimizer.state` until the next update."""

    def __init__(self, entry: Entry, keys: tuple[str, ...] | None, follows: bool) -> None:
        """`keys` are the sharded ones; None is all. With `follows`, it may outlast the update."""
        self.entry = entry
        self.follows = follows
        self.keys = tuple(entry) if keys is None else keys
        self._allows_extras = keys is not None
        self._fingerprints = {key: _fingerprint(entry[key]) for key in self.keys}

    def is_unchanged_in(self, entry: Any) -> bool:
        """By value, since a rank that merely saved alone must behave like those that did not."""
        if not isinstance(entry, dict) or not (self._allows_extras or len(entry) == len(self.keys)):
            return False
        return all(
            _fingerprint(entry.get(key)) == known for key, known in self._fingerprints.items()
        )

    def is_referenced(self) -> bool:
        """Whether the script has kept the entry or a tensor in it. It must be out of the state."""
        entry = self.entry
        return sys.getrefcount(entry) > 3 or any(  # the attribute, the name and the argument
            isinstance(entry.get(key), Tensor)
            and (sys.getrefcount(entry[key]) > 2 or tensors_over(entry[key]) > 1)
            for key in self._fingerprints
        )


class OutdatedCopies:
    """Tensors from a `state_dict()` before the latest update. A write to one reaches nothing.

    They do not follow the state, as torch's do, because scripts keep their last checkpoint around,
    and would pay for a whole copy at every step.
    """

    def __init__(self) -> None:
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._versions: dict[int, int] = {}

    def add(self, entry: Entry) -> None:
        for value in entry.values():
            if isinstance(value, Tensor):
                self._tensors[id(value)] = value
                self._versions[id(value)] = torch_compat.version_of(value)

    def warn_of_writes(self) -> None:
        if not self._versions:
            return
        alive = dict(self._tensors)
        versions = dict(zip(alive, map(torch_compat.version_of, alive.values()), strict=True))
        if not versions.items() <= self._versions.items():
            warn(
                "a tensor from optimizer.state_dict() was changed after a later step, which does "
                "not reach sharded state. Call state_dict() again before writing to it, or pass "
                "shard=False to fuse()."
            )
            versions = {}
            self._tensors.clear()
        self._versions = versions
