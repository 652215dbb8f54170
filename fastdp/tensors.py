"""Tensors as the kernels see them: one dense run of elements in the parameter's own order."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastdp import _C, torch_compat

NATIVE_DTYPES = {
    torch.float32: _C.DType.FLOAT32,
    torch.bfloat16: _C.DType.BFLOAT16,
    torch.float16: _C.DType.FLOAT16,
}
TORCH_DTYPES = {native: dtype for dtype, native in NATIVE_DTYPES.items()}
TORCH_CALLS = _C.TorchCalls(
    tensor_type=Tensor,
    parameter_type=nn.Parameter,
    strided=torch.strided,
    float32=torch.float32,
    bfloat16=torch.bfloat16,
    float16=torch.float16,
    tensor_use_count=torch_compat.tensor_use_count,
    storage_handle=torch_compat.storage_handle,
    storage_use_count=torch_compat.storage_use_count,
    view_base=torch_compat.view_base,
    will_backward_run=torch_compat.will_backward_run,
)

_WORDS_AT_ONCE = 1 << 20
_ODD_FACTOR = 0x2545F4914F6CDD1D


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
    like: Tensor, dtype: torch.dtype | None = None, device: torch.device | str | None = None
) -> Tensor:
    """With the same strides, and usable outside inference mode."""
    with torch.inference_mode(False):
        return torch.empty_strided(
            like.shape, like.stride(), dtype=dtype or like.dtype, device=device or like.device
        )


def lines_up(tensor: Tensor, like: Tensor) -> bool:
    """Whether their elements are in the same order in memory."""
    pairs = zip(like.shape, tensor.stride(), like.stride(), strict=False)
    return tensor.shape == like.shape and all(a == b or size < 2 for size, a, b in pairs)


def conformed(
    tensor: Tensor,
    like: Tensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """`tensor` itself if a kernel can treat it as `empty_as` would make it, else such a copy."""
    fits = (tensor.dtype, tensor.device) == (dtype or like.dtype, device or like.device)
    if fits and is_plain(tensor) and not tensor.is_neg() and lines_up(tensor, like):
        return tensor
    return empty_as(like, dtype, device).copy_(tensor.detach())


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


@functools.cache
def _factors(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2**63 - 1, (_WORDS_AT_ONCE,), generator=generator, device="cpu").to(device)


def fingerprints(tensors: Sequence[Tensor], device: torch.device) -> list[int]:
    """Sums of each tensor's words times random factors, taken on `device`.

    Words differ by less than 2^32 and the sums wrap at 2^64, so two tensors that differ get the
    same sum with a chance below 2^-31.
    """
    sums = torch.zeros(len(tensors), dtype=torch.int64, device=device)
    for total, tensor in zip(sums, tensors, strict=True):
        data = flat(tensor if is_dense(tensor) else tensor.contiguous()).to(device)
        word = {1: torch.int8, 2: torch.int16}.get(data.itemsize, torch.int32)
        for words in data.view(word).split(_WORDS_AT_ONCE):
            total.mul_(_ODD_FACTOR).add_((words * _factors(device)[: len(words)]).sum())
    return sums.tolist()
