"""fp32 masters of bf16 and fp16 weights, and the types of the state that goes with them."""

import functools
import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fastdp import torch_compat
from fastdp.messages import warn

# One parameter's part of `optimizer.state`.
Entry = dict[str, Any]
MASTER = "master"
NARROW_DTYPES = torch.bfloat16, torch.float16


def warn_of_rounded_state() -> None:
    warn(
        "torch rounded the fp32 optimizer state to the weights' dtype when it was loaded. "
        "Call optimizer.load_state_dict() after fuse() to keep it whole."
    )


def current_master(weight: Tensor, master: Tensor | None) -> Tensor:
    """As in the kernel: the master wherever it rounds to the weight, and the weight elsewhere."""
    if master is None or master.dtype != torch.float32 or master.shape != weight.shape:
        return weight.float()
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


def narrow_state(entry: Entry, parameter: Tensor) -> None:
    """For steps without masters. Scalars, such as NAdam's product, are fp32 under torch too."""
    if MASTER in entry and parameter.dtype in NARROW_DTYPES:
        _convert(entry, torch.float32, parameter.dtype, min(parameter.dim(), 1))


def unrounded(saved: Any, loaded: Any, device: torch.device) -> Any:
    """One value of an entry: what torch has `loaded`, unless that has rounded `saved`."""
    if all(getattr(x, "dtype", None) != torch.float32 for x in torch_compat.tree_leaves(saved)):
        return loaded
    return torch_compat.tree_map_only(Tensor, lambda tensor: tensor.to(device), saved)


def watch_distributed_checkpoints() -> None:
    """torch.distributed.checkpoint loads into the state that an optimizer already has.

    It would fail on a master that the files lack, and drop one that the optimizer lacks. It is slow
    to import, so this does nothing until the script has done that.
    """
    if planners := sys.modules.get("torch.distributed.checkpoint.default_planner"):
        _patch_planner(planners.DefaultLoadPlanner)


@functools.cache
def _patch_planner(planner_class: Any) -> None:
    set_up = planner_class.set_up_planner

    @functools.wraps(set_up)
    def set_up_planner(
        self: Any, state_dict: Any, metadata: Any = None, *args: Any, **kw: Any
    ) -> Any:
        if metadata is not None:
            _match_masters(state_dict, metadata.state_dict_metadata, [])
        return set_up(self, state_dict, metadata, *args, **kw)

    planner_class.set_up_planner = set_up_planner


def _match_masters(tree: Any, saved: dict[str, Any], path: list[str]) -> None:
    """Gives each optimizer entry in `tree` a master if, and only if, the files have one for it."""
    if isinstance(tree, dict) and path[-2:-1] == ["state"]:
        master = saved.get(".".join([*path, MASTER]))
        if master is None:
            tree.pop(MASTER, None)
        elif MASTER not in tree and (narrow := _narrow_arrays(tree.values())):
            _convert(tree, narrow[0].dtype, torch.float32)
            tree[MASTER] = torch.zeros(master.size, dtype=torch.float32, device=narrow[0].device)
    elif isinstance(tree, dict | list):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            _match_masters(branch, saved, [*path, str(key)])


def _narrow_arrays(values: Collection[Any]) -> list[Tensor]:
    return [value for value in values if getattr(value, "dtype", None) in NARROW_DTYPES]
