"""The module that takes DDP's place, and `fuse`."""

import functools
import gc
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join, Joinable
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.optim import Optimizer

from fastdp import torch_compat
from fastdp.errors import InputError, TrainingError
from fastdp.parallel import arguments, comm_hooks
from fastdp.parallel.coordinator import Coordinator
from fastdp.parallel.join import UnevenInputs
from fastdp.parallel.open_models import is_fused
from fastdp.parallel.options import Averaging, Options, timeout_seconds
from fastdp.parallel.peers import Peers
from fastdp.parallel.plan.broadcast import BATCH_BYTES
from fastdp.parallel.plan.parameters import shared_buffers
from fastdp.tensors import tensors_in


class DistributedDataParallel(TorchDDP):
    """torch's DistributedDataParallel, with fastdp's engine in it. docs/api.md has the arguments.

    It is a subclass because libraries test for that class to unwrap a model or to use `no_sync`.
    The base's constructor never runs.
    """

    module: nn.Module
    # A copy, or a model that an earlier release has pickled, has none of these.
    _coordinator: Coordinator | None = None
    _uneven_inputs: UnevenInputs | None = None
    _has_comm_hook = False
    logger = mixed_precision = None
    use_side_stream_for_tensor_copies = is_multi_device_module = False
    broadcast_bucket_size = BATCH_BYTES

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | str | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: dist.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: Any = None,
        param_to_hook_all_reduce: Any = None,
        mixed_precision: Any = None,
        device_mesh: Any = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: Sequence[float] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        *,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        transport: str = "auto",
        shard: bool | str | None = None,
        overlap: str | None = None,
        compress: str | None = None,
        master_weights: bool = True,
        timeout: float | timedelta | None = None,
        averaging: Averaging | None = None,
    ) -> None:
        nn.Module.__init__(self)
        Joinable.__init__(self)
        arguments.refuse_unsupported(
            mixed_precision, delay_all_reduce_named_params, param_to_hook_all_reduce
        )
        # As in DDP, only the older argument also keeps the buffers out of the first broadcast.
        syncs_buffers = forward_sync_buffers is not None or broadcast_buffers in (None, True)
        options = Options(
            transport,
            shard,
            overlap,
            max(bucket_cap_mb_list) if bucket_cap_mb_list else bucket_cap_mb,
            syncs_buffers if forward_sync_buffers is None else forward_sync_buffers,
            master_weights,
            averaging,
            bool(init_sync),
            syncs_buffers,
            compress,
            bool(static_graph),
        )
        device = arguments.device_of(module, device_ids, output_device)
        optimizers = arguments.optimizer_list(optimizer)
        if is_fused(module.parameters()):
            gc.collect()  # the earlier engine may be garbage
            if is_fused(module.parameters()):
                raise InputError("this model is already fused. Call close() on it first.")
        group = arguments.group_of(process_group, device_mesh)
        ranks = Peers(group, device, timeout_seconds(timeout))
        _watch_for_ddp()
        self._coordinator = coordinator = Coordinator(module, optimizers, device, options, ranks)
        self._is_copy = False

        self.module = module
        self.process_group = ranks.group  # type: ignore[assignment]
        self.device, self.device_type, self.dim = device, device.type, dim
        self.device_ids = [device.index] if device_ids else None
        self.output_device = device.index if device_ids else None
        self.parameters_to_ignore = torch_compat.names_ddp_ignores(module)
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        self.forward_sync_buffers = self.broadcast_buffers = options.forward_sync_buffers
        self.find_unused_parameters = True
        self.gradient_as_bucket_view, self.static_graph = gradient_as_bucket_view, static_graph
        self.skip_all_reduce_unused_params = skip_all_reduce_unused_params
        self.batched_grad_copy = batched_grad_copy
        self.bucket_bytes_cap_default = options.bucket_cap_mb is None
        self.bucket_bytes_cap_list = []
        # torch.compile reads this, and refuses less than 1 MiB.
        self.bucket_bytes_cap = max(coordinator.backend.bucket_cap_bytes, 1 << 20)

    # As with DDP, torch.compile skips this frame and compiles the module inside it.
    @torch_compat.frame_not_compiled
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        inputs, kwargs, outer = self._before_forward(
            inputs, kwargs, torch_compat.current_compiler()
        )
        try:
            output = self.module(*inputs, **kwargs)
        finally:
            _restore_active_ddp(outer)
        self._after_forward(output)
        return output

    @torch_compat.never_compiled
    def _before_forward(self, inputs: Any, kwargs: Any, compiler: Any) -> tuple[Any, Any, Any]:
        if self.device_ids and (inputs or kwargs):
            inputs, kwargs = torch_compat.move_inputs(inputs, kwargs, self.device)
        outer, coordinator = torch_compat.active_ddp(), self._coordinator
        if coordinator is None:
            return inputs, kwargs, outer
        if coordinator.buffers:
            coordinator.buffers.is_enabled = self.broadcast_buffers and self.forward_sync_buffers
        if self._is_in_join() and self._uneven_inputs:
            Join.notify_join_context(self)
            synchronises = torch.is_grad_enabled() and self.require_backward_grad_sync
            self._uneven_inputs.before_forward(synchronises)
        if pending := coordinator.planner.pending:
            pending.wait_if_subclass_in((inputs, kwargs))
        coordinator.before_forward(self.require_backward_grad_sync, bool(compiler))
        # This has torch.compile split its graph by bucket, so that some can leave early.
        if coordinator.backend.transport in ("nccl", "gloo") and coordinator.sends_during_backward:
            torch_compat.set_active_ddp(self)
        return inputs, kwargs, outer

    @torch_compat.never_compiled
    def _after_forward(self, output: Any) -> None:
        if not torch.is_grad_enabled():
            return
        self.require_forward_param_sync = self.require_backward_grad_sync
        if self._coordinator:
            self._coordinator.after_forward(output, self.require_backward_grad_sync)
        elif self._is_copy and any(p.requires_grad for p in self.parameters()):
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(_refuse_to_train_a_copy)

    def _open(self) -> Coordinator:
        if self._coordinator is None:
            raise TrainingError("this model is closed, or a copy. Ask before close().")
        return self._coordinator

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
        coordinator = self._open()
        layout = coordinator.layout
        return {
            "rank": coordinator.ranks.rank,
            "world_size": coordinator.ranks.size,
            "transport": (coordinator.averager or coordinator).backend.transport,
            "shard": bool(layout.sharded),
            "overlap": coordinator.overlap,
            "compress": coordinator.options.compress,
            "buckets": len(layout.buckets),
            "steps": coordinator.steps,
            "fused_steps": coordinator.fused_steps,
            "averages": coordinator.averager.averages if coordinator.averager else 0,
            "gathers": layout.engine.gathers,
            "sharded_state_bytes": layout.plan.state_bytes
            + sum(a.owned.held_bytes() for a in coordinator.optimizers if a.owned),
        }

    def close(self) -> nn.Module:
        """Returns the plain model, and makes the optimizers plain too, with their whole state.

        Call it on every rank.
        """
        if self._coordinator:
            self._coordinator.close()
            self._coordinator = self._uneven_inputs = None
        return self.module

    def join_hook(self, **kwargs: Any) -> Any:
        # Under DDP it is the hook that divides, and always by the whole group's size.
        divides_by_all = kwargs.get("divide_by_initial_world_size", True) or self._has_comm_hook
        self._uneven_inputs = UnevenInputs(self._open(), divides_by_all)
        return self._uneven_inputs

    def _is_in_join(self) -> bool:
        hook = self._uneven_inputs
        return hook is not None and not hook.has_ended and torch_compat.is_join_enabled(self)

    @property
    def named_module_buffers(self) -> dict[str, Tensor]:  # type: ignore[override]
        return shared_buffers(self.module)

    @property
    def modules_buffers(self) -> list[Tensor]:  # type: ignore[override]
        return list(self.named_module_buffers.values())

    @property
    def reducer(self) -> "_ReducerCalls":  # type: ignore[override]
        return _ReducerCalls(self._open())

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as an EMA model, has the weights and no engine."""
        is_copy = self._is_copy or (
            self._coordinator is not None and self._coordinator.ranks.size > 1
        )
        dropped = dict.fromkeys(("_coordinator", "_uneven_inputs", "process_group"))
        return nn.Module.__getstate__(self) | dropped | {"_is_copy": is_copy}  # type: ignore[no-any-return]

    __setstate__ = nn.Module.__setstate__
    train = nn.Module.train

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Takes torch's `bf16_compress_hook`, `fp16_compress_hook` or `allreduce_hook`.

        They set fuse's option `compress`. Call it on every rank.
        """
        coordinator = self._open()
        coordinator.compress(comm_hooks.compression_of(hook, state, coordinator.ranks.group))
        self._has_comm_hook = True


# The name in the first release, and in what it has pickled.
FusedDataParallel = DistributedDataParallel

torch_compat.override_ddp_internals(
    DistributedDataParallel, comm_hooks.BUILTIN_HOOKS, arguments.refuse_ddp_internal
)


class _ReducerCalls:
    """What Lightning's manual optimization calls on DDP's `reducer`."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    def prepare_for_backward(self, outputs: Sequence[Tensor]) -> None:
        """Has the next backward pass average the gradients, whatever the forward pass asked for."""
        self._coordinator.expect_backward(outputs, synchronise=True)

    def _rebuild_buckets(self) -> bool:
        return False


@torch_compat.never_compiled
def _restore_active_ddp(outer: Any) -> None:
    torch_compat.set_active_ddp(outer)


def _refuse_to_train_a_copy(_: Tensor) -> NoReturn:
    raise TrainingError(
        "this model is a copy of a fused one, so its gradients would not be averaged. Freeze it, "
        "run it under torch.no_grad(), or fuse() its .module."
    )


@torch_compat.never_compiled  # it sees modules that are only half built
def _refuse_ddp_on_top(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    stacked = isinstance(parent, TorchDDP) and not isinstance(parent, DistributedDataParallel)
    if stacked and child is not None and is_fused(child.parameters()):
        raise InputError(
            "these parameters are already fused, and DistributedDataParallel would average them "
            "again. Use fuse() in place of DDP. Libraries that wrap the model themselves "
            "(accelerate, Trainer, Lightning) need the plain model, and fastdp.install()."
        )


@functools.cache
def _watch_for_ddp() -> None:
    nn.modules.module.register_module_module_registration_hook(_refuse_ddp_on_top)


def fuse(
    model: nn.Module, optimizer: Optimizer | Sequence[Optimizer] | None = None, **options: Any
) -> DistributedDataParallel:
    """Use in place of `DistributedDataParallel(model)`, on every rank.

    Rank 0's weights and buffers replace the others'. DDP's keywords are accepted, and these:

    Args:
        optimizer: One optimizer or a list, to adopt now. Any other is adopted when it first steps.
            SGD, Adam and AdamW run in the fused kernel. The rest run their own `step`.
        process_group: By default the default group; else one started from torchrun's variables;
            else this process alone.
        transport: "peer" (shared memory or CUDA IPC), "nccl", "gloo" or "auto".
        shard: Whether each rank keeps the state for, and updates, only its share of the elements.
            By default, only on CPUs of one machine. "all" also splits the optimizers that run
            their own `step`, by whole tensor.
        overlap: What runs during backward: "reduce", "none", or "update" (the whole step).
            "forward" is like "reduce", and gathers the new weights under the next forward pass.
        compress: "bf16" or "fp16", to send the gradients of fp32 weights in that type.
        master_weights: Whether bf16 and fp16 parameters are updated through an fp32 copy.
        timeout: The longest wait for another rank, in seconds. By default 30 minutes.
        averaging: Average the weights every few steps, and not the gradients at each.
    """
    return DistributedDataParallel(model, optimizer=optimizer, **options)
