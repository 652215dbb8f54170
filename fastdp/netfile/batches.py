"""One rank's batches for a graph, and its place among the records of each data layer."""

import itertools
from collections.abc import Iterable, Iterator

from torch import Tensor

from fastdp.netfile.graph import Graph, blamed

Batch = dict[str, Tensor]


class Batches:
    """Ranks take records in turn, so their batches together are those of one larger batch.

    Iterating starts at the current place and does not move it: a reader may be ahead of the
    trainer, which calls `advance` for what it has used.
    """

    def __init__(self, graph: Graph, rank: int = 0, world_size: int = 1) -> None:
        self._layers = graph.data_layers
        self._rank, self._world_size = rank, world_size
        # How many records all ranks together have used, by the name of the layer's first top.
        self.used = {layer.tops[0]: 0 for layer in self._layers}
        self.is_live = not self._layers or any(layer.source.is_live for layer in self._layers)

    def __iter__(self) -> Iterator[Batch]:
        return self.ahead(itertools.count())

    def ahead(self, offsets: Iterable[int]) -> Iterator[Batch]:
        """The batches that come so many after the current one."""
        used = dict(self.used)
        return (self._read(used, offset) for offset in offsets)

    def advance(self, batches: int = 1) -> None:
        for layer in self._layers:
            self.used[layer.tops[0]] += batches * layer.source.batch_size * self._world_size

    def next(self) -> Batch:
        batch = self._read(self.used, 0)
        self.advance()
        return batch

    def _read(self, used: dict[str, int], offset: int) -> Batch:
        batch: Batch = {}
        for layer in self._layers:
            size = layer.source.batch_size * self._world_size
            first = used[layer.tops[0]] + offset * size
            with blamed(layer.spec):
                tops = layer.source.read(range(first + self._rank, first + size, self._world_size))
            batch.update(zip(layer.tops, tops, strict=False))
        return batch
