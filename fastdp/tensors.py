"""Tensors as the kernels see them: one dense run of elements in the parameter's own order."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp import _C, torch_compat

NATIVE_DTYPES = {
    torch.float32: _C.DType.FLOAT32,
    torch.bfloat16: _C.DType.BFLOAT16,
    torch.float16: _C.DType.FLOAT16,
}
TORCH_DTYPES = {native: dtype for dtype, native in NATIVE_DTYPES.items()}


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


def norms_of(tensors: Sequence[Tensor]) -> Tensor:
    """Their 2-norms, in one fp32 vector."""
    norms: dict[int, Tensor] = {}
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):  # one launch for each
        alike = {i: tensor for i, tensor in enumerate(tensors) if tensor.dtype == dtype}
        found = torch_compat.foreach_norm([*alike.values()], 2, torch.float32)
        norms.update(zip(alike, found, strict=True))
    return torch.stack([norms[i] for i in range(len(tensors))])


def is_plain(tensor: Tensor) -> bool:
    """Neither sparse nor a subclass that computes in its own way."""
    dispatch = type(tensor).__torch_dispatch__
    return tensor.layout == torch.strided and dispatch is Tensor.__torch_dispatch__
