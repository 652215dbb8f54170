"""Reads the arguments that the wrapper shares with DDP, and the optimizers that it is given."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from fastdp.errors import InputError
from fastdp.parallel.parameters import shared_parameters
from fastdp.parallel.update.base import parameters_of


def group_of(process_group: dist.ProcessGroup | None, device_mesh: Any) -> dist.ProcessGroup | None:
    if device_mesh is None:
        return process_group
    if process_group is not None or device_mesh.ndim != 1:
        raise InputError("device_mesh must have one dimension, and come without a process_group.")
    return device_mesh.get_group(mesh_dim=0)  # type: ignore[no-any-return]


def is_same_group(state: object, group: dist.ProcessGroup) -> bool:
    """`state` is that of one of torch's comm hooks, for which None is the default group."""
    if state is group or not dist.is_initialized():
        return state in (None, group)
    theirs: Any = dist.group.WORLD if state is None else state
    ranks_of = dist.get_process_group_ranks
    return isinstance(theirs, dist.ProcessGroup) and ranks_of(theirs) == ranks_of(group)


def optimizer_list(
    optimizer: Optimizer | Sequence[Optimizer] | None, model: nn.Module
) -> list[Optimizer]:
    if optimizer is None:
        return []
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for candidate in optimizers:
        if not isinstance(candidate, Optimizer):
            raise InputError(
                f"optimizer is a {type(candidate).__name__}. Pass a torch.optim.Optimizer, or a "
                "list of them."
            )
    stepped = {p for each in optimizers for p in parameters_of(each)}  # type: ignore[arg-type]
    if stepped and stepped.isdisjoint(model.parameters()):
        raise InputError(
            "none of the optimizer's parameters is in the model. Build the optimizer from "
            "model.parameters(), after anything that replaces them."
        )
    return optimizers  # type: ignore[return-value]


def _gpu_named(device: int | str | torch.device) -> torch.device:
    named = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    lacks_index = named.type == "cuda" and named.index is None
    return torch.device("cuda", torch.cuda.current_device()) if lacks_index else named


def device_of(
    model: nn.Module,
    device_ids: Sequence[int | str | torch.device] | None,
    output_device: int | torch.device | None,
) -> torch.device:
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}. Call fuse(model, optimizer).")
    first = next(iter(shared_parameters(model).values()), None)
    if first is None:
        raise InputError("the model has no parameters. Pass the nn.Module that holds them.")
    if first.device.type not in ("cpu", "cuda"):
        raise InputError(
            f"the model is on {first.device}, but fastdp runs on CPUs and CUDA devices. Call "
            "model.to(device) before fuse()."
        )
    if device_ids and (not first.is_cuda or list(map(_gpu_named, device_ids)) != [first.device]):
        raise InputError(
            f"device_ids is {device_ids!r}, but the model is on {first.device}. Name the one GPU "
            "that it is on, or leave device_ids out."
        )
    if output_device and not device_ids:
        raise InputError(
            f"output_device is {output_device!r}, which needs device_ids. Leave it out."
        )
    return first.device
