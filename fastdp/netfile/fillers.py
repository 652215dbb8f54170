"""Caffe's fillers: the first values of a blob."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastdp.errors import InputError
from fastdp.formats.block import Block
from fastdp.messages import did_you_mean, listed, quoted

_TYPES = ("constant", "uniform", "gaussian", "positive_unitball", "xavier", "msra", "bilinear")


def constant(value: float) -> Block:
    return Block("FillerParameter", value=value)


def filled(shape: Sequence[int], filler: Block, generator: torch.Generator | None = None) -> Tensor:
    kind, blob = filler.type, torch.empty(tuple(shape), dtype=torch.float32)
    if kind not in _TYPES:
        raise InputError(
            f"there is no filler {quoted(kind)}.{did_you_mean(kind, _TYPES)} Use one of: "
            f"{listed(_TYPES)}."
        )
    if filler.sparse >= 0 and kind != "gaussian":
        raise InputError("only the gaussian filler can be sparse.")
    rows, columns = (*shape, 1, 1)[:2]
    if kind == "constant":
        return blob.fill_(filler.value)
    if kind == "uniform":
        return blob.uniform_(filler.min, filler.max, generator=generator)
    if kind == "gaussian":
        blob.normal_(filler.mean, filler.std, generator=generator)
        if filler.sparse >= 0:
            blob *= torch.rand(blob.shape, generator=generator) < filler.sparse / rows
        return blob
    if kind == "positive_unitball":
        table = blob.uniform_(generator=generator).view(rows, -1)
        table /= table.sum(1, keepdim=True)
        return blob
    if kind == "bilinear":
        return blob.copy_(_bilinear(shape))
    fan_in, fan_out = blob.numel() / rows, blob.numel() / columns
    fan = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
    variance = 1 / fan[filler.variance_norm]
    if kind == "msra":
        return blob.normal_(0, math.sqrt(2 * variance), generator=generator)
    return blob.uniform_(-math.sqrt(3 * variance), math.sqrt(3 * variance), generator=generator)


def _bilinear(shape: Sequence[int]) -> Tensor:
    if len(shape) != 4 or shape[2] != shape[3]:
        raise InputError(f"the bilinear filler needs square kernels; the blob is {list(shape)}.")
    factor = math.ceil(shape[3] / 2)
    centre = (2 * factor - 1 - factor % 2) / (2 * factor)
    ramp = 1 - (torch.arange(shape[3]) / factor - centre).abs()
    return torch.outer(ramp, ramp)
