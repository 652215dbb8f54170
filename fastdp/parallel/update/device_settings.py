"""The settings of a step that are on a GPU, where the kernel reads them so that no host waits."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastdp import _C
from fastdp.parallel.update.rules import Group


def is_on_gpu(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


def known_to_host(group: Group) -> Group:
    """With 0 in place of each setting that could not be read without waiting."""
    return {k: 0.0 if isinstance(v, Tensor) and v.is_cuda else v for k, v in group.items()}


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class DeviceSettings:
    """Rates that are tensors, and what a GradScaler leaves to a `fused=True` step.

    It owns the memory that the kernel reads, so it must live until the update has been queued.
    """

    def __init__(self, optimizer: Optimizer, groups: list[Group], device: torch.device) -> None:
        def scalar(value: Any) -> Tensor | None:
            if value is None:
                return None
            return torch.as_tensor(value, dtype=torch.float32, device=device).reshape(())

        self._rates = [scalar(g["lr"]) if is_on_gpu(g["lr"]) else None for g in groups]
        self._loss_scale = scalar(vars(optimizer).get("grad_scale"))
        self._found_inf = scalar(vars(optimizer).get("found_inf"))
        count = sum(len(group["params"]) for group in groups)
        self._room = torch.empty(count * _C.COEFFICIENT_BYTES, dtype=torch.uint8, device=device)

    def give_to(self, updates: _C.UpdateList, has_step_counts: bool) -> None:
        updates.use_device_settings(
            list(map(_address, self._rates)),
            _address(self._loss_scale),
            _address(self._found_inf),
            has_step_counts,
            self._room.data_ptr(),
        )

    @functools.cached_property
    def is_skipped(self) -> bool:
        """Waits for the GPU."""
        return bool(self._found_inf)

    def unscale(self, gradient: Tensor) -> None:
        if self._loss_scale is not None:
            gradient.div_(self._loss_scale)
