"""How many bytes the options send, by arithmetic."""

from typing import Any

from fastdp.parallel.options import CODEC_BITS, Averaging

# For each element of a gradient. Those of 8 and 4 bits include the scales of their blocks.
_BYTES = {"bf16": 2, "fp16": 2, "int8": 1.04, "int4": 0.54}


def share(compress: str | None, of: str | None = None) -> float:
    """The bytes of an fp32 gradient under one value of that option, over those under another."""
    return _BYTES.get(compress or "", 4) / _BYTES.get(of or "", 4)


def bytes_in_a_step(
    *,
    fp32_bytes: int,
    other_bytes: int,
    elements: int,
    encoded_share: float,
    state_elements: int,
    ranks: int,
    reductions: float,
    stats: dict[str, Any],
    averaging: Averaging | None,
) -> int:
    """What one rank sends for a model's trained weights. `stats` is empty under DDP."""
    compress, whole = stats.get("compress"), fp32_bytes + other_bytes
    if compress in CODEC_BITS:
        exact = (1 - encoded_share) * whole  # small tensors
        gradients = exact + encoded_share * elements * _BYTES[compress]
        weights = exact + encoded_share * (fp32_bytes * share(compress) + other_bytes)
    else:
        gradients, weights = fp32_bytes * share(compress) + other_bytes, whole
    if averaging:
        averaged = elements * (1 - encoded_share + encoded_share * share(compress))
        averaged += state_elements if averaging.state == "average" else 0
        halves = 2 * 4 * averaged / averaging.every
    elif stats.get("shard"):
        halves = reductions * gradients + weights
    else:
        halves = 2 * reductions * gradients
    return round(halves * (ranks - 1) / ranks)
