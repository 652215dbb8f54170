"""Describes a rank's piece of a tensor to torch.distributed.checkpoint, which wants blocks.

A piece is a run of elements in memory order. It makes one block for a vector, and at most two more
for each further dimension. torch's classes are imported late, since their package is slow to
import.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Block(NamedTuple):
    offsets: torch.Size
    tensor: Tensor

    def metadata(self) -> Any:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        return ChunkStorageMetadata(self.offsets, self.tensor.shape)


def _ranges(shape: Sequence[int], start: int, end: int) -> Iterator[list[tuple[int, int]]]:
    """Elements `start` to `end` of a contiguous array, as an offset and a size by dimension."""
    if not shape:
        yield from [[]] * (end - start)
        return
    row = math.prod(shape[1:])
    while start < end:
        first, column = divmod(start, row)
        if column == 0 and (rows := (end - start) // row):
            yield [(first, rows), *((0, size) for size in shape[1:])]
            start += rows * row
        else:
            stop = min(row, column + end - start)
            yield from ([(first, 1), *rest] for rest in _ranges(shape[1:], column, stop))
            start += stop - column


def blocks_of(like: Tensor, start: int, piece: Tensor) -> list[Block]:
    """Views of `piece`, which begins at element `start` of a tensor that is like this one."""
    order = sorted(range(like.dim()), key=like.stride, reverse=True)
    blocks, position = [], int(piece.storage_offset())
    for ranges in _ranges([like.shape[dim] for dim in order], start, start + len(piece)):
        in_place = [ranges[order.index(dim)] for dim in range(like.dim())]
        view = piece.as_strided([size for _, size in in_place], like.stride(), position)
        blocks.append(Block(torch.Size(offset for offset, _ in in_place), view))
        position += view.numel()
    return blocks


def write_items(name: str, shape: torch.Size, blocks: Sequence[Block]) -> list[Any]:
    from torch.distributed.checkpoint import metadata, planner

    return [
        planner.WriteItem(
            index=metadata.MetadataIndex(name, block.offsets),
            type=planner.WriteItemType.SHARD,
            tensor_data=planner.TensorWriteData(
                block.metadata(), metadata.TensorProperties(block.tensor.dtype), shape
            ),
        )
        for block in blocks
    ]
