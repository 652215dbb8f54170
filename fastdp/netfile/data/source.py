"""What all sources of data share.

A source's records form an endless row, epoch after epoch. What it gives for a range of that row
depends on nothing else, so it can be loaded ahead, dealt among ranks, and resumed anywhere.
"""

import os
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar, TypeVar

import numpy as np
from torch import Tensor

from fastdp import files
from fastdp.errors import InputError
from fastdp.formats.block import Block
from fastdp.netfile.blob import Array, Blob
from fastdp.netfile.definition import Definition

T = TypeVar("T")
R = TypeVar("R")
_MAX_THREADS = 8


class Source:
    # Its settings are in `<section>_param`.
    section: ClassVar[str]
    # Whether a script sets its values between steps, so that they must not be loaded ahead.
    is_live = False

    def __init__(self, spec: Block, definition: Definition, is_training: bool) -> None:
        self.spec = spec
        self.definition = definition
        self.is_training = is_training
        self.param: Block = getattr(spec, f"{self.section}_param")
        self.batch_size: int = getattr(self.param, "batch_size", 1)
        # The tops that a script can write to, by name.
        self.inputs: dict[str, Blob] = {}
        self._orders: dict[tuple[int, ...], Array] = {}
        if self.batch_size < 1:
            raise InputError(f"{self.section}_param needs a batch_size of 1 or more.")
        self.open()

    def open(self) -> None:
        raise NotImplementedError

    def read(self, records: range) -> Sequence[Tensor]:
        raise NotImplementedError

    def shapes(self) -> list[tuple[int, ...]]:
        return [(self.batch_size, *top.shape[1:]) for top in self.read(range(1))]

    def verify(self) -> None:
        """The checks that take too long to repeat on every rank."""

    def path(self) -> Path:
        if not self.param.source:
            raise InputError(f"{self.section}_param needs a source.")
        return self.definition.find(self.param.source)

    def random(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(
            [self.definition.seed, zlib.crc32(self.spec.name.encode()), *key]
        )

    def shuffled(self, count: int, *key: int) -> Array:
        """A permutation that is the same on every rank, and each time for one key."""
        if (order := self._orders.get(key)) is None:
            order = self.random(len(key), *key).permutation(count)
            self._orders = dict([*self._orders.items()][-3:]) | {key: order}
        return order

    def __deepcopy__(self, memo: object) -> "Source":
        return self  # a copy of the model reads the same files


def listed_lines(path: Path) -> list[tuple[int, str]]:
    """The lines of a list that are not blank, with their numbers."""
    text = files.read(path).decode("utf-8-sig", errors="surrogateescape")
    if "\0" in text:
        raise InputError(
            f"{files.shown(path)} must be a list in UTF-8, with one file on each line. It is "
            "binary, or saved as UTF-16."
        )
    lines = [(n, line.strip()) for n, line in enumerate(text.splitlines(), 1) if line.strip()]
    if not lines:
        raise InputError(f"the list {files.shown(path)} is empty.")
    return lines


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """On threads, since decoding and resizing release the GIL. None of them outlives the call."""
    threads = min(len(items), len(os.sched_getaffinity(0)), _MAX_THREADS)
    if threads < 2:
        return list(map(function, items))
    share = -(-len(items) // threads)
    parts = [items[start : start + share] for start in range(0, len(items), share)]
    with ThreadPoolExecutor(threads, "fastdp-decode") as pool:
        done = pool.map(lambda part: list(map(function, part)), parts)
        return [result for part in done for result in part]
