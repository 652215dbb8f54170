"""Keeps enough of a run's weights to tell how far they are from another run's."""

import math
from pathlib import Path

import numpy
import torch
from torch import Tensor

from fastdp.bench import race
from fastdp.compare.folder import RunFolder
from fastdp.tensors import is_plain

# A larger model is sampled evenly, or each run would write it to disk twice on every rank.
_MOST_ELEMENTS = 1 << 22


def _stride(elements: int) -> int:
    """A prime, so that it does not keep to some columns of a matrix."""
    stride = max(math.ceil(elements / _MOST_ELEMENTS), 1)
    while any(stride % divisor == 0 for divisor in range(2, math.isqrt(stride) + 1)) or stride == 2:
        stride += 1
    return stride


def save(weights: list[Tensor], path: Path) -> None:
    """One tensor at a time, so that it adds nothing to the peak of memory."""
    stride = _stride(sum(weight.numel() for weight in weights))
    with open(path, "wb") as file:
        for weight in weights:
            values = weight.detach()
            if is_plain(values):
                values = torch.view_as_real(values) if values.is_complex() else values
                values.reshape(-1)[::stride].to("cpu", torch.float32).numpy().tofile(file)


def gap(ddp: RunFolder, other: RunFolder, rank: int) -> float | None:
    """That of `fastdp bench`. None if the runs started from different weights."""
    paths = [folder.weights(rank, moment) for moment in ("start", "end") for folder in (ddp, other)]
    if not all(path.exists() for path in paths):  # no pass went through the wrapper
        return None
    ddp_start, start, ddp_end, end = (
        torch.from_numpy(numpy.fromfile(path, numpy.float32)) for path in paths
    )
    if not (start.equal(ddp_start) and start.shape == end.shape == ddp_end.shape):
        return None
    return race.local_gap([start], [end], [ddp_end])
