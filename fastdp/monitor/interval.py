"""What the script logs during one interval, summed without waiting for a GPU."""

import numbers
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdp.errors import InputError


class Scalars:
    def __init__(self) -> None:
        self._sums: dict[str, float | Tensor] = {}
        self._counts: defaultdict[str, int] = defaultdict(int)

    def __contains__(self, name: str) -> bool:
        return name in self._sums

    def __bool__(self) -> bool:
        return bool(self._sums)

    def add(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.item() if value.is_cpu else value.detach().reshape(()).float()
        elif isinstance(value, numbers.Real):
            value = float(value)
        else:
            got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)[:60]
            raise InputError(
                f"{name!r} must be a number or a tensor of one element; got {got}. Reduce it "
                "with .mean()."
            )
        self._sums[name] = self._sums.get(name, 0.0) + value
        self._counts[name] += 1

    def means(self) -> Callable[[], dict[str, float]]:
        """Returns a function to call once the device has done the work queued so far."""
        sums = {
            name: total.to("cpu", non_blocking=True) if torch.is_tensor(total) else total
            for name, total in self._sums.items()
        }
        return lambda: {name: float(total) / self._counts[name] for name, total in sums.items()}


class Interval:
    """What has been counted since the latest record."""

    def __init__(self, began: float) -> None:
        self.began = began
        self.steps = 0
        self.samples = 0
        self.lr: float | Tensor | None = None
        self.depths: list[int] = []
        self.scalars = Scalars()
        self.norms: Callable[[], dict[str, dict[str, float]]] = dict
