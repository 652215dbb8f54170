"""`fuse`, and the module that it returns."""

import functools
import gc
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fastdp.errors import InputError, TrainingError
from fastdp.parallel.cluster.ranks import Ranks
from fastdp.parallel.coordinator import Coordinator, is_fused
from fastdp.parallel.options import Averaging, Options, timeout_seconds
from fastdp.tensors import tensors_in


class FusedDataParallel(DistributedDataParallel):
    """A model that `fuse` has wrapped.

    It is a DistributedDataParallel because libraries test for that class to unwrap a model or to
    use `no_sync`. DDP's constructor never runs; `no_sync` is all that is inherited in earnest.
    """

    module: nn.Module

    def __init__(self, coordinator: Coordinator, move_inputs: bool) -> None:
        nn.Module.__init__(self)
        self.module = coordinator.module
        self._coordinator: Coordinator | None = coordinator
        self._is_copy = False
        self.require_backward_grad_sync = True
        self.process_group = coordinator.ranks.group  # type: ignore[assignment]
        self.device = coordinator.backend.device
        self.device_ids = [self.device.index] if move_inputs else None
        self.output_device = self.device.index if move_inputs else None
        self.find_unused_parameters = True
        self.static_graph = False
        self.forward_sync_buffers = coordinator.options.forward_sync_buffers
        # torch.compile reads this, and refuses less than 1 MiB.
        self.bucket_bytes_cap = max(coordinator.backend.bucket_cap_bytes, 1 << 20)

    # As with DDP, torch.compile skips this frame and compiles the module inside it.
    @torch._disable_dynamo(recursive=False)
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        inputs, kwargs, outer = self._before_forward(inputs, kwargs)
        try:
            output = self.module(*inputs, **kwargs)
        finally:
            DistributedDataParallel._active_ddp_module = outer
        self._after_forward(output)
        return output

    @torch._disable_dynamo
    def _before_forward(self, inputs: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        if self.device_ids and (inputs or kwargs):
            (inputs,), (kwargs,) = _to_kwargs(inputs, kwargs, self.device, False)
        outer, coordinator = DistributedDataParallel._active_ddp_module, self._coordinator
        if coordinator:
            coordinator.before_forward(self.require_backward_grad_sync)
            # This has torch.compile split its graph by bucket, so that some can leave early.
            if coordinator.backend.transport in ("nccl", "gloo") and coordinator.overlap != "none":
                DistributedDataParallel._active_ddp_module = self
        return inputs, kwargs, outer

    @torch._disable_dynamo
    def _after_forward(self, output: Any) -> None:
        if not torch.is_grad_enabled():
            return
        if self._coordinator:
            self._coordinator.after_forward(output, self.require_backward_grad_sync)
        elif self._is_copy and any(p.requires_grad for p in self.parameters()):
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(_refuse_to_train_a_copy)

    def average(self) -> None:
        """Under `averaging`, ends the period now, so that all ranks have the same weights.

        Call it on every rank before you evaluate or save. Without `averaging` it does nothing.
        """
        if self._coordinator:
            self._coordinator.end_period()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if self._coordinator and not self._coordinator.layout.engine.intact:
            raise TrainingError(
                "an update was interrupted, so the weights may be a mix of two steps. Save "
                "between steps, and after an error resume from the last checkpoint."
            )
        return super().state_dict(*args, **kwargs)

    def stats(self) -> dict[str, Any]:
        """What this rank's engine has chosen and done. docs/api.md lists the keys."""
        if self._coordinator is None:
            raise TrainingError("this model is closed, or a copy. Ask before close().")
        coordinator, layout = self._coordinator, self._coordinator.layout
        return {
            "rank": coordinator.ranks.rank,
            "world_size": coordinator.ranks.size,
            "transport": (coordinator.averager or coordinator).backend.transport,
            "shard": coordinator.backend.shard,
            "overlap": coordinator.overlap,
            "buckets": len(layout.buckets),
            "steps": coordinator.steps,
            "averages": coordinator.averager.averages if coordinator.averager else 0,
            "gathers": layout.engine.gathers,
            "sharded_state_bytes": layout.plan.state_bytes,
        }

    def close(self) -> nn.Module:
        """Returns the plain model, and makes the optimizers plain too, with their whole state.

        Call it on every rank.
        """
        if self._coordinator:
            self._coordinator.close()
            self._coordinator = None
        return self.module

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as an EMA model, has the weights and no engine."""
        is_copy = self._is_copy or (
            self._coordinator is not None and self._coordinator.ranks.size > 1
        )
        state = nn.Module.__getstate__(self)
        return state | {"_coordinator": None, "process_group": None, "_is_copy": is_copy}  # type: ignore[no-any-return]

    __setstate__ = nn.Module.__setstate__
    train = nn.Module.train

    def register_comm_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            "fastdp does its own communication and cannot run DDP's comm hooks. Remove the hook; "
            "to halve the traffic, train with bf16 weights, for which fastdp keeps fp32 masters."
        )

    def join(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            "fastdp does not support join(). Give every rank the same number of batches, as "
            "DistributedSampler does."
        )

    _register_builtin_comm_hook = _register_buffer_comm_hook = register_comm_hook
    _register_fused_optim = register_comm_hook
    join_hook = join

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {}

    def _set_static_graph(self) -> None:
        """Only a hint to DDP, and fastdp has no use for it."""


def _refuse_to_train_a_copy(_: torch.Tensor) -> NoReturn:
    raise TrainingError(
        "this model is a copy of a fused one, so its gradients would not be averaged. Freeze it, "
        "run it under torch.no_grad(), or fuse() its .module."
    )


def _refuse_ddp_on_top(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    stacked = isinstance(parent, DistributedDataParallel) and type(parent) is not FusedDataParallel
    if stacked and child is not None and is_fused(child.parameters()):
        raise InputError(
            "these parameters are already fused, and DistributedDataParallel would average them "
            "again. Use fuse() in place of DDP. Libraries that wrap the model themselves "
            "(accelerate, Trainer, Lightning) need the plain model: call close() first."
        )


@functools.cache
def _watch_for_ddp() -> None:
    nn.modules.module.register_module_module_registration_hook(_refuse_ddp_on_top)


def _as_list(optimizer: Optimizer | Sequence[Optimizer]) -> list[Optimizer]:
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for candidate in optimizers:
        if not isinstance(candidate, Optimizer):
            raise InputError(
                f"optimizer is a {type(candidate).__name__}. Pass a torch.optim.Optimizer, or a "
                "list of them."
            )
        if "consolidate_state_dict" in vars(candidate) or optimizers.count(candidate) > 1:
            raise InputError(
                "this optimizer is already fused. Call close() on its model first. To train two "
                "models with one optimizer, put them in one nn.Module and fuse() that."
            )
    return optimizers  # type: ignore[return-value]


def _device_of(model: nn.Module, device_ids: Sequence[int | torch.device] | None) -> torch.device:
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}. Call fuse(model, optimizer).")
    first = next(model.parameters(), None)
    if first is None:
        raise InputError("the model has no parameters. Pass the nn.Module that holds them.")
    named = [torch.device("cuda", d) if isinstance(d, int) else d for d in device_ids or ()]
    if named and (named != [first.device] or not first.is_cuda):
        raise InputError(
            f"device_ids is {device_ids!r}, but the model is on {first.device}. Name the one GPU "
            "that it is on, or leave device_ids out."
        )
    return first.device


def fuse(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    process_group: dist.ProcessGroup | None = None,
    transport: str = "auto",
    shard: bool | None = None,
    overlap: str | None = None,
    bucket_cap_mb: float | None = None,
    forward_sync_buffers: bool = True,
    master_weights: bool = True,
    timeout: float | timedelta | None = None,
    averaging: Averaging | None = None,
    device_ids: Sequence[int | torch.device] | None = None,
) -> FusedDataParallel:
    """Use in place of `DistributedDataParallel(model)`, on every rank.

    The optimizers are adopted in place, and rank 0's weights and buffers replace the others'.

    Args:
        optimizer: One optimizer or a list. SGD, Adam and AdamW run in the fused kernel. Any other
            gets averaged gradients and runs its own `step`.
        process_group: By default the default group; else one started from torchrun's variables;
            else this process alone.
        transport: "peer" (shared memory or CUDA IPC), "nccl", "gloo" or "auto".
        shard: Whether each rank keeps the state for, and updates, only its share of the elements.
            By default, only on CPUs of one machine, where no script can tell.
        overlap: What runs during backward: "reduce", "none", or "update" (the whole step).
        bucket_cap_mb: The size at which a bucket of gradients is full.
        forward_sync_buffers: Whether rank 0's buffers replace the others' before each forward.
        master_weights: Whether bf16 and fp16 parameters are updated through an fp32 copy.
        timeout: The longest wait for another rank, in seconds. By default 30 minutes.
        averaging: Average the weights every few steps, and not the gradients at each.
        device_ids: As for DDP: `[gpu]` moves the inputs to the model's GPU.
    """
    options = Options(
        transport, shard, overlap, bucket_cap_mb, forward_sync_buffers, master_weights, averaging
    )
    device = _device_of(model, device_ids)
    optimizers = _as_list(optimizer)
    if is_fused(model.parameters()):
        gc.collect()  # the earlier engine may be garbage
        if is_fused(model.parameters()):
            raise InputError("this model is already fused. Call close() on it first.")
    ranks = Ranks(process_group, device, timeout_seconds(timeout))
    _watch_for_ddp()
    return FusedDataParallel(
        Coordinator(model, optimizers, device, options, ranks), bool(device_ids)
    )
