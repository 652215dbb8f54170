"""The arguments of `fuse`, checked."""

import math
from dataclasses import dataclass
from datetime import timedelta
from numbers import Integral

from fastdp.errors import InputError

DEFAULT_TIMEOUT = 30 * 60.0
CODEC_BITS = {"int8": 8, "int4": 4}

_CHOICES: dict[str, tuple[object, ...]] = {
    "transport": ("auto", "peer", "nccl", "gloo"),
    "shard": (None, True, False, "all"),
    "overlap": (None, "reduce", "none", "update", "forward"),
    "compress": (None, "bf16", "fp16", *CODEC_BITS),
    "forward_sync_buffers": (True, False),
    "master_weights": (True, False),
}


def _require_positive(name: str, value: object, unit: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"{name} is {value!r}. Pass a positive number of {unit}, or None.")
    return float(value)


def timeout_seconds(timeout: float | timedelta | None) -> float | None:
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    return None if timeout is None else _require_positive("timeout", timeout, "seconds")


@dataclass(frozen=True)
class Averaging:
    """For slow links: each rank takes `every` steps alone, and then the weights are averaged.

    Args:
        state: What then happens to the optimizer's state: "average" it too, which sends more;
            "keep" each rank's own; or "reset" it.
    """

    every: int = 5
    state: str = "average"

    def __post_init__(self) -> None:
        if isinstance(self.every, bool) or not isinstance(self.every, Integral) or self.every < 1:
            raise InputError(f"every is {self.every!r}. Pass a whole number of steps, 1 or more.")
        object.__setattr__(self, "every", int(self.every))
        if self.state not in ("average", "keep", "reset"):
            raise InputError(f"state is {self.state!r}. Pass 'average', 'keep' or 'reset'.")


@dataclass(frozen=True)
class Options:
    """What must be the same on every rank."""

    transport: str = "auto"
    shard: bool | str | None = None
    overlap: str | None = None
    compress: str | None = None
    bucket_cap_mb: float | None = None
    master_weights: bool = False
    averaging: Averaging | None = None
    # These are DDP's.
    forward_sync_buffers: bool = True
    gradient_as_bucket_view: bool = False
    init_sync: bool = True
    init_sync_buffers: bool = True

    @property
    def shards(self) -> bool:
        is_implied = self.overlap in ("forward", "update") and not self.averaging
        return is_implied if self.shard is None else bool(self.shard)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                allowed = ", ".join(map(repr, choices))
                raise InputError(f"{name} is {getattr(self, name)!r}. Pass one of: {allowed}.")
        if self.bucket_cap_mb is not None:
            _require_positive("bucket_cap_mb", self.bucket_cap_mb, "MiB")
        if not isinstance(self.averaging, Averaging | None):
            raise InputError(
                f"averaging is {self.averaging!r}. Pass fastdp.Averaging(every=K), or None."
            )
        if self.overlap == "forward" and self.shard is False:
            raise InputError(
                'overlap="forward" hides the gathering of sharded weights, so it cannot go with '
                "shard=False. Leave shard out."
            )
        if self.averaging and self.overlap == "forward":
            raise InputError('with averaging no weights are gathered. Leave overlap="forward" out.')
        if self.averaging and self.shard:
            raise InputError(
                "with averaging, every rank updates all of its own weights, so nothing can be "
                "sharded. Leave shard out."
            )
        if self.averaging and self.compress and self.compress not in CODEC_BITS:
            raise InputError(
                f"with averaging, no gradients travel that could be cast to {self.compress}. Pass "
                'compress="int8" or "int4", which encode the changes of the weights.'
            )
        if self.averaging and self.compress and self.overlap == "update":
            raise InputError(
                "to compress an average, the weights are copied in a period's first step(), and "
                'overlap="update" has changed them by then. Leave it out.'
            )
