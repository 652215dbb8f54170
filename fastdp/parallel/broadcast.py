"""Joins tensors into runs of bytes, so that one transfer serves many of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from fastdp import torch_compat
from fastdp.tensors import is_plain

_BATCH_BYTES = 4 << 20  # the heap keeps several of these afterwards
_data_of = attrgetter("data")


class Packer:
    """Packs tensors of these shapes and types, and runs no Python for each of them to do so."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        kinds: dict[tuple[torch.dtype, torch.device], list[int]] = defaultdict(list)
        # The widest types come first, which keeps every type aligned.
        for position, tensor in sorted(enumerate(tensors), key=lambda item: -item[1].itemsize):
            if tensor.numel():
                kinds[tensor.dtype, tensor.device].append(position)
        self._kinds = dict(kinds)
        self._sizes = [sum(tensors[i].nbytes for i in kind) for kind in kinds.values()]
        self._device = device

    def _by_kind(self, tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        # Through `.data`, so that a write does not upset a backward pass that saved the tensor.
        for positions in self._kinds.values():
            yield list(map(_data_of, map(tensors.__getitem__, positions)))

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """A copy of their bytes. There must be some."""
        runs = map(torch_compat.flatten, self._by_kind(tensors))
        return torch.cat([run.view(torch.uint8).to(self._device) for run in runs])

    def unpack(self, packed: Tensor, tensors: Sequence[Tensor]) -> None:
        runs = zip(self._kinds, packed.split(self._sizes), self._by_kind(tensors), strict=True)
        with torch.inference_mode():  # which may also write to buffers that were made in that mode
            for (dtype, device), run, targets in runs:
                values = torch_compat.unflatten(run.view(dtype).to(device), targets)
                torch_compat.foreach_copy_(targets, values)


def _batches(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if not is_plain(tensor) or tensor.numel() == 0:
            continue
        if batch and size + tensor.nbytes > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(tensor)
        size += tensor.nbytes
    if batch:
        yield batch


def overwrite_through(tensors: Iterable[Tensor], exchange: Callable[[Tensor], None]) -> None:
    """Packs the tensors into a few runs of bytes, lets `exchange` change each, and copies back."""
    for batch in _batches(tensors):
        packer = Packer(batch, batch[0].device)
        packed = packer.pack(batch)
        exchange(packed)
        packer.unpack(packed, batch)
