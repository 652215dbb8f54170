"""A net's model and loss as one module: from a batch to named scalars."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fastdp import torch_compat
from fastdp.errors import InputError
from fastdp.messages import listed, quoted
from fastdp.solver.net import Net


class Objective(nn.Module):
    """The engine wraps this, not the model, so `loss` gets the plain model to use as it likes."""

    def __init__(self, net: Net, device: torch.device) -> None:
        super().__init__()
        self.model = net.model
        self._net = net
        self.device = device

    def forward(self, batch: Any) -> dict[str, torch.Tensor]:
        if self.device.type != "cpu":
            batch = torch_compat.tree_map(self._to_device, batch)
        result = self._net.loss(self.model, batch)
        outputs = result if isinstance(result, Mapping) else {"loss": result}
        if "loss" not in outputs:
            raise InputError(
                f'loss must return the key "loss" too; its dict has {listed(map(str, outputs))}.'
            )
        return {str(name): _scalar(str(name), value) for name, value in outputs.items()}

    def _to_device(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(self.device, non_blocking=True)
        return leaf.to(self.device) if hasattr(leaf, "to") else leaf


def _scalar(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, numbers.Real):
        return torch.tensor(float(value), dtype=torch.float64)
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.reshape(()) if value.dim() else value
    got = f"shape {list(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
    raise InputError(
        f"loss must return a scalar or a dict of scalars, and its {quoted(name)} is not one: got "
        f"{got}. Reduce it with .mean()."
    )
