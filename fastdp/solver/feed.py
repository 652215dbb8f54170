"""A rank's endless stream of training batches, which can tell its position and return to one.

Returning replays the current epoch: the generators are set as they were when it began, so the
loader shuffles as it did then, and the batches already consumed are read and dropped.

A Prefetcher loads ahead, but only where that cannot change a random draw, since all threads share
the global generators. So an epoch's first batch, for which a loader shuffles, is loaded in turn,
and so is all of a loader that is seen to draw for a later one.
"""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from fastdp import torch_compat
from fastdp.data.prefetcher import Prefetcher
from fastdp.errors import InputError
from fastdp.messages import warn
from fastdp.solver import randomness
from fastdp.solver.checkpoint import archive

# "epoch"; "offset", the batches consumed in it; "length", if the loader has one; and "start", the
# generators' states at the start of the epoch with a fingerprint of its first batch.
Position = dict[str, Any]

_END = object()
_FINGERPRINT_ELEMENTS = 1 << 16


def length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


class Feed:
    _epoch: int
    _offset: int
    _start: dict[str, Any] | None
    _batches: Iterator[Any] | None

    def __init__(self, loader: Iterable[Any], device: torch.device, capacity: int = 4) -> None:
        self.loader = loader.iterable if isinstance(loader, Prefetcher) else loader
        self._device = device
        is_at_hand = isinstance(self.loader, list | tuple) and device.type == "cpu"
        self._capacity = 0 if is_at_hand else capacity
        self._prefetcher: Prefetcher[Any] | None = None
        self._probed = False
        # Whether the loader draws from the global generators in mid-epoch.
        self.draws = False
        self.seek(None)

    @property
    def depth(self) -> int | None:
        """How many batches are ready, or None if none are loaded ahead."""
        return None if self._prefetcher is None else self._prefetcher.depth

    def rest(self) -> None:
        """Ends the loading thread. The next batch is found by replay."""
        if self._prefetcher is not None:
            self.seek(self.position())

    def next(self) -> Any:
        if self._batches is None and self._offset:
            with randomness.preserved(self._device):
                self._batches = self._ahead(self._replay())
        if self._batches is not None:
            batch = next(self._batches, _END)
            if batch is not _END:
                self._offset += 1
                return batch
            self._epoch, self._offset, self._batches = self._epoch + 1, 0, None
        return self._begin_epoch()

    def position(self) -> Position:
        return {
            "epoch": self._epoch,
            "offset": self._offset,
            "length": length(self.loader),
            "start": self._start,
        }

    def seek(self, position: Position | None, *, same_ranks: bool = True) -> None:
        """None is the very beginning. Nothing is read until the next batch is asked for."""
        position = position or {"epoch": 0, "offset": 0, "length": None, "start": None}
        self._epoch = position["epoch"]
        self._offset = position["offset"]
        self._start = position["start"]
        if self._prefetcher is not None:
            self._prefetcher.close()
        self._batches = self._prefetcher = None
        if not same_ranks:
            # The batches are dealt anew, so go on from the same fraction of the epoch.
            before, now = position["length"], length(self.loader)
            if before and now:
                self._offset = -(-self._offset * now // before)
            if self._start:
                self._start = self._start | {"fingerprint": None}

    def _begin_epoch(self) -> Any:
        # A list is always the same, and may be short enough for this work to show.
        varies = not isinstance(self.loader, list | tuple)
        if varies:
            self._start = {
                "random": randomness.capture(self._device),
                "generators": [generator.get_state() for generator in self._generators()],
            }
        first, batches = self._open()
        self._batches = self._ahead(batches)
        if varies and self._start:
            self._start["fingerprint"] = _fingerprint(first)
        self._offset = 1
        return first

    def _ahead(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The rest of an epoch, loaded ahead once that is known to be safe."""
        if not self._probed and self._capacity:
            return self._after_probe(batches)
        if self.draws or not self._capacity:
            return batches
        self._prefetcher = Prefetcher(batches, self._device, self._capacity)
        return iter(self._prefetcher)

    def _after_probe(self, batches: Iterator[Any]) -> Iterator[Any]:
        if taken := self._probe(batches):
            yield from itertools.chain(taken, self._ahead(batches))

    def _probe(self, batches: Iterator[Any]) -> list[Any]:
        """Takes one batch, if there is one, and notes whether the loader drew for it."""
        before = randomness.capture(self._device)
        taken = list(itertools.islice(batches, 1))
        self._probed |= bool(taken)
        self.draws |= randomness.has_moved(before, self._device)
        return taken

    def _open(self) -> tuple[Any, Iterator[Any]]:
        for part in self._parts():
            if hasattr(part, "set_epoch"):
                part.set_epoch(self._epoch)
        batches = iter(self.loader)
        first = next(batches, _END)
        if first is _END:
            raise InputError(
                f"The net's train data gave no batch in epoch {self._epoch}. It must hold at least "
                "one batch for every rank, and be re-iterable: a list or DataLoader, not a "
                "generator."
            )
        return first, batches

    def _replay(self) -> Iterator[Any]:
        start = self._start or {"fingerprint": None}
        # A loader that counts its own epochs is right once it has been opened as often as before.
        # One that is told the epoch may still differ at first, as persistent workers start.
        is_told = any(hasattr(part, "set_epoch") for part in self._parts())
        for _ in range(1 + (min(self._epoch, 1) if is_told else self._epoch)):
            if "random" in start:
                randomness.restore(start["random"], self._device)
                for generator, state in zip(self._generators(), start["generators"], strict=False):
                    generator.set_state(state)
            first, batches = self._open()
            if start["fingerprint"] in (None, _fingerprint(first)):
                break
        else:
            warn(
                f"The train data does not repeat epoch {self._epoch} as the snapshot saw it, so "
                "the resumed run is not exact. If the data is unchanged, give the loader a "
                "set_epoch(epoch) method that fixes its order."
            )
        if self._offset > 1:
            self._probe(batches)
        before = randomness.capture(self._device)
        for _ in itertools.islice(batches, max(self._offset - 2, 0)):
            pass
        if self._capacity and not self.draws and randomness.has_moved(before, self._device):
            self.draws = True
            warn(
                "The train data draws from the global random generators now and then, so a run "
                "that loaded it ahead does not resume exactly. Pass prefetch=0 to Net, or give "
                "the loader a generator of its own."
            )
        return batches

    def _parts(self) -> list[Any]:
        """The loader and the objects in it that decide the order, each once."""
        parts = [self.loader]
        for part in parts:
            for name in ("sampler", "batch_sampler", "dataset"):
                inner = getattr(part, name, None)
                if inner is not None and not any(inner is known for known in parts):
                    parts.append(inner)
        return parts

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(part, "generator", None) for part in self._parts())
        return [generator for generator in found if isinstance(generator, torch.Generator)]


def _fingerprint(batch: Any) -> int:
    value = 0
    for leaf in torch_compat.tree_leaves(batch):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            value = zlib.crc32(archive.raw_bytes(leaf.flatten()[:_FINGERPRINT_ELEMENTS]), value)
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            value = zlib.crc32(leaf.ravel()[:_FINGERPRINT_ELEMENTS].tobytes(), value)
        elif isinstance(leaf, int | float | str):
            value = zlib.crc32(ascii(leaf).encode(), value)
    return value
