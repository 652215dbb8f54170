"""The training batches of a net file, whose position is a number of records for each data layer."""

from collections.abc import Iterator

import torch

from fastdp.data.prefetcher import Prefetcher
from fastdp.netfile.batches import Batch, Batches
from fastdp.solver.feed import Position


class RecordFeed:
    """Like Feed, but it returns to a position without replay, at any world size."""

    draws = False

    def __init__(self, batches: Batches, device: torch.device, capacity: int) -> None:
        self.loader = batches
        self._prefetcher = Prefetcher(batches, device, capacity) if capacity else None
        self._ahead: Iterator[Batch] | None = None

    @property
    def depth(self) -> int | None:
        return None if self._prefetcher is None else self._prefetcher.depth

    def next(self) -> Batch:
        if self._prefetcher is None:
            return self.loader.next()
        # A pass that has failed is not kept, so that the next call tries the same batch again.
        ahead, self._ahead = self._ahead or iter(self._prefetcher), None
        batch, self._ahead = next(ahead), ahead
        self.loader.advance()
        return batch

    def rest(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
        self._ahead = None

    def position(self) -> Position:
        # Feed's keys too, which tell a Python net with the same weights to start at the beginning.
        start = {"epoch": 0, "offset": 0, "length": None, "start": None}
        return start | {"records": dict(self.loader.used)}

    def seek(self, position: Position | None, *, same_ranks: bool = True) -> None:
        self.rest()
        used = (position or {}).get("records", {})
        self.loader.used = {name: used.get(name, 0) for name in self.loader.used}
