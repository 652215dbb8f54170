"""The arguments of `fuse`, checked."""

import math
from dataclasses import dataclass
from datetime import timedelta

from fastdp.errors import InputError

DEFAULT_TIMEOUT = 30 * 60.0

_CHOICES: dict[str, tuple[object, ...]] = {
    "transport": ("auto", "peer", "nccl", "gloo"),
    "shard": (None, True, False),
    "overlap": (None, "reduce", "none", "update"),
    "forward_sync_buffers": (True, False),
    "master_weights": (True, False),
}


def _require_positive(name: str, value: object, unit: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"{name} is {value!r}. Pass a positive number of {unit}, or None.")
    return float(value)


def timeout_seconds(timeout: float | timedelta | None) -> float:
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    return DEFAULT_TIMEOUT if timeout is None else _require_positive("timeout", timeout, "seconds")


@dataclass(frozen=True)
class Options:
    """What must be the same on every rank."""

    transport: str
    shard: bool | None
    overlap: str | None
    bucket_cap_mb: float | None
    forward_sync_buffers: bool
    master_weights: bool

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                allowed = ", ".join(map(repr, choices))
                raise InputError(f"{name} is {getattr(self, name)!r}. Pass one of: {allowed}.")
        if self.bucket_cap_mb is not None:
            _require_positive("bucket_cap_mb", self.bucket_cap_mb, "MiB")
