"""Tensors as the kernels see them: one dense run of elements in the parameter's own order."""

import dataclasses
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fastdp import _C

NATIVE_DTYPES = {
    torch.float32: _C.DType.FLOAT32,
    torch.bfloat16: _C.DType.BFLOAT16,
    torch.float16: _C.DType.FLOAT16,
}
TORCH_DTYPES = {native: dtype for dtype, native in NATIVE_DTYPES.items()}

CAN_EVICT = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # not in older versions of torch

_COALESCE_BYTES = 64 << 20


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, f.name, None) for f in dataclasses.fields(value)])


def bytes_of(buffer: _C.Buffer) -> Tensor:
    """A uint8 tensor over the buffer, with a storage of exactly that size. It keeps it alive."""
    return torch.from_dlpack(buffer.to_dlpack())


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order of the dimensions."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def flat(tensor: Tensor) -> Tensor:
    """A dense tensor's elements in memory order."""
    return tensor.as_strided((tensor.numel(),), (1,))


def empty_as(
    weight: Tensor, dtype: torch.dtype | None = None, device: torch.device | str | None = None
) -> Tensor:
    return torch.empty_strided(
        weight.shape, weight.stride(), dtype=dtype or weight.dtype, device=device or weight.device
    )


def conformed(tensor: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor` itself if its elements line up with the weight's, else a copy in which they do."""
    if (
        tensor.dtype == (dtype or weight.dtype)
        and tensor.device == weight.device
        and not tensor.is_neg()
        and all(
            ours == theirs or size < 2
            for size, ours, theirs in zip(
                weight.shape, tensor.stride(), weight.stride(), strict=True
            )
        )
    ):
        return tensor
    return empty_as(weight, dtype).copy_(tensor)


def tensors_over(tensor: Tensor) -> int:
    """How many tensors use this one's storage, itself included."""
    storage = tensor.untyped_storage()  # which counts too
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def references(tensors: Mapping[Any, Tensor], key: object) -> int:
    """To one of them, from Python and from C++. Only a change in the number means anything."""
    return sys.getrefcount(tensors[key]) + int(tensors[key]._use_count())  # type: ignore[attr-defined]


def evict(tensor: Tensor) -> None:
    """Moves the tensor, and every other over its storage, to new memory. Needs CAN_EVICT."""
    storage = tensor.untyped_storage()
    storage._swap_data_ptr_(storage.clone())  # type: ignore[attr-defined]


def joined_by_kind(tensors: Iterable[Tensor]) -> Iterator[tuple[list[Tensor], Tensor]]:
    """Batches of one dtype and device, each with a copy of its elements in one run.

    A batch holds `.data`, so writing to it does not upset a backward pass that saved the tensor.
    """
    kinds: dict[tuple[torch.dtype, torch.device], list[list[Tensor]]] = defaultdict(lambda: [[]])
    filled: dict[tuple[torch.dtype, torch.device], int] = defaultdict(int)
    for tensor in tensors:
        if tensor.layout != torch.strided or tensor.numel() == 0:
            continue
        kind = tensor.dtype, tensor.device
        if filled[kind] and filled[kind] + tensor.nbytes > _COALESCE_BYTES:
            kinds[kind].append([])
            filled[kind] = 0
        kinds[kind][-1].append(tensor.data)
        filled[kind] += tensor.nbytes
    for batches in kinds.values():
        for batch in batches:
            joined = torch._utils._flatten_dense_tensors(batch)
            yield batch, joined.clone() if len(batch) == 1 else joined  # one is not copied


def split_back(joined: Tensor, batch: list[Tensor]) -> list[Tensor]:
    return list(torch._utils._unflatten_dense_tensors(joined, batch))


def overwrite_through(tensors: Iterable[Tensor], exchange: Callable[[Tensor], None]) -> None:
    """Joins the tensors into a few runs of bytes, lets `exchange` change each, and copies back."""
    for batch, joined in joined_by_kind(tensors):
        exchange(joined.view(torch.uint8))
        with torch.inference_mode():  # which may also write to buffers that were made in that mode
            torch._foreach_copy_(batch, split_back(joined, batch))
