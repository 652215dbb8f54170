"""Reads the arguments that the wrapper shares with DDP, and the optimizers that it is given."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from fastdp.errors import InputError
from fastdp.parallel.optim.optimizer import is_adopted


def refuse_unsupported(mixed_precision: Any, delayed: Any, delayed_hook: Any) -> None:
    if mixed_precision is not None:
        raise InputError(
            "fastdp does not support DDP's mixed_precision. Use torch.autocast, or convert the "
            "model to bfloat16, for which fastdp keeps fp32 masters."
        )
    if delayed is not None or delayed_hook is not None:
        raise InputError(
            "fastdp does not support delay_all_reduce_named_params and param_to_hook_all_reduce. "
            "Leave them out: it learns when each gradient arrives."
        )


def refuse_ddp_internal(name: str) -> NoReturn:
    raise InputError(
        f"fastdp does not support DDP's private {name}(). Remove the call, or use torch's DDP."
    )


def group_of(process_group: dist.ProcessGroup | None, device_mesh: Any) -> dist.ProcessGroup | None:
    if device_mesh is None:
        return process_group
    if process_group is not None or device_mesh.ndim != 1:
        raise InputError("device_mesh must have one dimension, and come without a process_group.")
    return device_mesh.get_group(mesh_dim=0)  # type: ignore[no-any-return]


def optimizer_list(optimizer: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    if optimizer is None:
        return []
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for candidate in optimizers:
        if not isinstance(candidate, Optimizer):
            raise InputError(
                f"optimizer is a {type(candidate).__name__}. Pass a torch.optim.Optimizer, or a "
                "list of them."
            )
        if is_adopted(candidate) or optimizers.count(candidate) > 1:
            raise InputError(
                "this optimizer is already fused. Call close() on its model first. To train two "
                "models with one optimizer, put them in one nn.Module and fuse() that."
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
    """DDP only records `output_device`: the outputs stay where the model is."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}. Call fuse(model, optimizer).")
    first = next(model.parameters(), None)
    if first is None:
        raise InputError("the model has no parameters. Pass the nn.Module that holds them.")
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
