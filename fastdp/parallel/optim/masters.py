"""fp32 masters for optimizers that run their own `step`, and the types of their state."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastdp import torch_compat
from fastdp.messages import warn
from fastdp.parallel.optim.exports import Entry
from fastdp.parallel.optim.shards import MASTER
from fastdp.tensors import empty_as

NARROW_DTYPES = torch.bfloat16, torch.float16


def optimizers_inside(optimizer: Optimizer) -> list[Optimizer]:
    attributes = torch_compat.tree_leaves(list(vars(optimizer).values()))
    return [value for value in attributes if isinstance(value, Optimizer)]


def why_no_masters(optimizer: Optimizer) -> str | None:
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "it is differentiable"
    # Such as ZeroRedundancyOptimizer, which sends the weights' own memory during its step.
    if optimizers_inside(optimizer):
        return "it wraps another optimizer"
    if callable(getattr(optimizer, "eval", None)):  # as the schedule-free optimizers have
        return "its eval() may mix its state into the weights outside step()"
    return None


def warn_of_rounded_state() -> None:
    warn(
        "torch rounded the fp32 optimizer state to the weights' dtype when it was loaded. "
        "Pass the optimizer to fuse(), and call optimizer.load_state_dict() after fuse() "
        "to keep it whole."
    )


def current_master(weight: Tensor, master: Tensor | None) -> Tensor:
    """As in the kernel: the master wherever it rounds to the weight, and the weight elsewhere."""
    if master is None or master.dtype != torch.float32 or master.shape != weight.shape:
        return empty_as(weight, torch.float32).copy_(weight)
    master = master.to(weight.device)
    return torch.where(master.to(weight.dtype) == weight, master, weight, out=master)


def _convert(entry: Entry, old: torch.dtype, new: torch.dtype, least_dim: int = 0) -> None:
    def converted(tensor: Tensor) -> Tensor:
        return tensor.to(new) if tensor.dtype == old and tensor.dim() >= least_dim else tensor

    for key, value in entry.items():
        if key in ("step", MASTER):
            continue
        if isinstance(value, Tensor):
            entry[key] = converted(value)
        elif any(getattr(leaf, "dtype", None) == old for leaf in torch_compat.tree_leaves(value)):
            entry[key] = torch_compat.tree_map_only(Tensor, converted, value)


def take_master(entry: Entry, weight: Tensor) -> Tensor:
    """Readies the entry for a step on the fp32 tensor that this returns."""
    # Optimizers take an empty entry as the sign to create their state.
    master = entry.pop(MASTER) if entry.keys() == {MASTER} else entry.get(MASTER)
    if master is not None and master.dtype != torch.float32:
        warn_of_rounded_state()
    _convert(entry, weight.dtype, torch.float32)
    return current_master(weight, master)


def narrow_state(optimizer: Optimizer) -> None:
    """For steps without masters. Scalars, such as NAdam's product, are fp32 under torch too."""
    for parameter, entry in optimizer.state.items():
        if isinstance(entry, dict) and MASTER in entry and parameter.dtype in NARROW_DTYPES:
            _convert(entry, torch.float32, parameter.dtype, min(parameter.dim(), 1))


def unrounded(saved: Any, loaded: Any, device: torch.device) -> Any:
    """One value of an entry: what torch has `loaded`, unless that has rounded `saved`."""
    if all(getattr(x, "dtype", None) != torch.float32 for x in torch_compat.tree_leaves(saved)):
        return loaded
    return torch_compat.tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), saved)
