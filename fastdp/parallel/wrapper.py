"""The module that takes DDP's place, and `fuse`.

It is torch's class, with torch's constructor and `forward`. Only three private methods differ: the
one that makes the reducer, and the two around the module's own `forward`. So the engine can hand
the model over to torch's reducer at any time, after which those three are torch's too.
"""

import dataclasses
import secrets
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join, JoinHook
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.optim import Optimizer

from fastdp import torch_compat
from fastdp.errors import InputError, TrainingError
from fastdp.parallel import arguments, validation
from fastdp.parallel.averaging.coordinator import AveragingCoordinator
from fastdp.parallel.backward import Trait
from fastdp.parallel.buffers import Evaluations, plain_buffers
from fastdp.parallel.coordinator import Coordinator
from fastdp.parallel.join import UnevenInputs
from fastdp.parallel.notices import Notices
from fastdp.parallel.options import Averaging, Options, timeout_seconds
from fastdp.parallel.peers import Peers
from fastdp.parallel.sharding.coordinator import ShardedCoordinator, sharded_model_to_share
from fastdp.parallel.stand_ins import LoggerStandIn, ReducerStandIn
from fastdp.tensors import tensors_in

_HOOKS = {
    None: default_hooks.allreduce_hook,
    "bf16": default_hooks.bf16_compress_hook,
    "fp16": default_hooks.fp16_compress_hook,
}
_BUILTIN_HOOKS = {
    dist.BuiltinCommHookType.ALLREDUCE: None,
    dist.BuiltinCommHookType.FP16_COMPRESS: "fp16",
}
# What a copy leaves out. docs/api.md describes the pickled format.
_NOT_COPIED = (
    *("_coordinator", "_uneven_inputs", "_evaluations", "process_group", "reducer", "logger"),
    "_bucket_config",  # its class is missing from older versions of torch
)
_PICKLE_VERSION = 2
# Lets a copy that is made in this process find the wrapper that it was made of.
_originals: "weakref.WeakValueDictionary[str, DistributedDataParallel]" = (
    weakref.WeakValueDictionary()
)


class DistributedDataParallel(TorchDDP):
    """torch's DistributedDataParallel, with fastdp's engine in it. `fuse` explains the options."""

    module: nn.Module
    _options = Options()
    # None in a closed wrapper, and in a copy until it trains.
    _coordinator: Coordinator | None = None
    _uses_torchs_reducer = True
    _is_closed = _has_comm_hook = _has_trained = False
    _uneven_inputs: UnevenInputs | None = None
    # In a copy: where rank 0's buffers come from, and the copy's name there.
    _evaluations: tuple[Evaluations, str] | None = None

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
        master_weights: bool = False,
        timeout: float | timedelta | None = None,
        averaging: Averaging | None = None,
    ) -> None:
        # As in DDP, only the older argument also keeps the buffers out of the first broadcast.
        syncs_buffers = forward_sync_buffers is not None or broadcast_buffers in (None, True)
        options = Options(
            transport=transport,
            shard=shard,
            overlap=overlap,
            compress=compress,
            bucket_cap_mb=max(bucket_cap_mb_list) if bucket_cap_mb_list else bucket_cap_mb,
            master_weights=master_weights,
            averaging=averaging,
            forward_sync_buffers=syncs_buffers
            if forward_sync_buffers is None
            else forward_sync_buffers,
            gradient_as_bucket_view=bool(gradient_as_bucket_view),
            init_sync=bool(init_sync),
            init_sync_buffers=syncs_buffers,
        )
        device = arguments.device_of(module, device_ids, output_device)
        optimizers = arguments.optimizer_list(optimizer, module)
        peers = Peers(
            arguments.group_of(process_group, device_mesh), device, timeout_seconds(timeout)
        )
        validation.require_wrappable(module, peers)
        torch_compat.construct_ddp(
            self,
            module,
            device_ids=device_ids,
            output_device=output_device,
            dim=dim,
            process_group=None if device_mesh else peers.group or torch_compat.group_of_one(),
            bucket_cap_mb=options.bucket_cap_mb,
            find_unused_parameters=find_unused_parameters,
            gradient_as_bucket_view=gradient_as_bucket_view,
            static_graph=static_graph,
            delay_all_reduce_named_params=delay_all_reduce_named_params,
            param_to_hook_all_reduce=param_to_hook_all_reduce,
            mixed_precision=mixed_precision,
            device_mesh=device_mesh,
            skip_all_reduce_unused_params=skip_all_reduce_unused_params,
        )
        coordinator = self._open(options, peers)
        for each in optimizers:
            coordinator.adopt(each)

    def _ddp_init_helper(self, parameters: Any, sparse: Any, names: Any, is_static: bool) -> None:
        """torch calls this to make its reducer: in the constructor, and for a copy."""
        if torch_compat.is_constructed(self) and "reducer" in vars(self):
            self._hand_over("the script has DDP rebuild its reducer")
        elif torch_compat.why_ddp_needs_its_reducer(self):  # the constructor goes on to use it
            torch_compat.make_torchs_reducer(self, is_static)
        else:
            self._use_stand_ins()

    def _use_stand_ins(self) -> None:
        self.reducer, self.logger = ReducerStandIn(self), LoggerStandIn(self)  # type: ignore[assignment]
        self._uses_torchs_reducer = False

    def _open(self, options: Options, peers: Peers, why_torchs: str | None = None) -> Coordinator:
        """Collective: starts the engine."""
        self._options = options
        self.broadcast_buffers = options.forward_sync_buffers
        # torch.compile splits its graph by this, and refuses less than 1 MiB.
        self.bucket_bytes_cap = max(self.bucket_bytes_cap, 1 << 20)
        shards = options.shards and peers.size > 1
        coordinator = (
            sharded_model_to_share(self.module, options, peers.group) if peers.size > 1 else None
        )
        if coordinator is None:
            kind = AveragingCoordinator if options.averaging else Coordinator
            coordinator = (ShardedCoordinator if shards else kind)(
                self.module, self.device, options, peers
            )
            coordinator.start(why_torchs or torch_compat.why_ddp_needs_its_reducer(self))
        elif options.init_sync:
            coordinator.broadcast_model()
        if isinstance(coordinator, ShardedCoordinator):
            coordinator.wrappers.add(self)
        coordinator.may_repeat_gradients |= self.static_graph
        if self.find_unused_parameters or self.static_graph:
            coordinator.traits |= Trait.UNUSED_PARAMETERS
        self._coordinator = coordinator
        self._follow_hand_over()
        return coordinator

    def _hand_over(self, reason: str) -> None:
        """Local: from now on torch's reducer averages the gradients."""
        if self._is_closed:
            _refuse_to_train()
        if self._coordinator is None:
            self._train_as_a_copy()
        if (
            self._uneven_inputs
            and not self._uneven_inputs.has_ended
            and torch_compat.is_join_enabled(self)
        ):
            raise InputError(
                f"torch's reducer cannot take over inside join(), which it must because {reason}. "
                "Make that call before join()."
            )
        if not self._uses_torchs_reducer:
            coordinator_of(self).hand_over(reason)
            self._follow_hand_over()

    def _follow_hand_over(self) -> None:
        coordinator = self._coordinator
        if self._uses_torchs_reducer or not (coordinator and coordinator.is_handed_over):
            return
        self._uses_torchs_reducer = True
        outputs = coordinator.awaited_outputs()
        if outputs is not None and self.static_graph:  # whose first pass needs torch's forward
            self.static_graph, self.find_unused_parameters = False, True
        torch_compat.make_torchs_reducer(self, self.static_graph)
        if self._options.compress in ("bf16", "fp16"):
            torch_compat.set_comm_hook(self, _HOOKS[self._options.compress])
        if outputs is not None:
            self.reducer.prepare_for_forward()
            self.reducer.prepare_for_backward(outputs)

    # The forward pass. As with DDP, torch.compile skips these frames, and compiles the module.

    @torch_compat.frame_not_compiled
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self._before_forward(inputs, kwargs, bool(torch_compat.current_compiler()))

    @torch_compat.never_compiled
    def _before_forward(self, inputs: Any, kwargs: Any, is_compiled: bool) -> Any:
        synchronises = torch.is_grad_enabled() and self.require_backward_grad_sync
        # Otherwise the whole model is under activation checkpointing, and is being run again.
        is_first_run = not torch_compat.in_backward()
        if self._coordinator and not self._coordinator.is_open:  # by another of its wrappers
            self.close()
        if not self._uses_torchs_reducer and not self._is_closed and torch.is_grad_enabled():
            self._check_for_hand_over()
        # First, since a new plan must not begin while some ranks have run out of inputs.
        is_in_join = is_first_run and self._meet_in_join(synchronises)
        if self._coordinator and is_first_run:
            self._coordinator.before_forward(synchronises, is_compiled)
            self._follow_hand_over()
        if self._uses_torchs_reducer:
            return super()._pre_forward(*inputs, **kwargs)
        if is_first_run and not is_in_join and torch_compat.syncs_buffers(self):
            self._sync_buffers_if_due(synchronises)
        return (
            torch_compat.move_inputs(self, inputs, kwargs) if self.device_ids else (inputs, kwargs)
        )

    def _check_for_hand_over(self) -> None:
        coordinator = self._coordinator
        if coordinator is None:
            if any(parameter.requires_grad for parameter in self.parameters()):
                self._train_as_a_copy()
        elif not coordinator.plan:
            return
        elif "buffer_hook" in vars(self):
            self._hand_over("it has a hook for its buffers")
        elif self.device_type == "cuda" and torch.cuda.is_current_stream_capturing():
            self._hand_over("its step is captured in a CUDA graph")
            torch_compat.skip_timed_passes(self)
        elif not self._has_trained and (why := torch_compat.why_ddp_needs_its_reducer(self)):
            self._hand_over(why)
        self._has_trained = True

    def _train_as_a_copy(self) -> None:
        """The engine could start only on all ranks together, and a copy may be made on one."""
        options = Options(master_weights=self._options.master_weights, init_sync=False)
        coordinator = Coordinator(self.module, self.device, options, Peers.alone(self.device))
        coordinator.notices = Notices(self.process_group.rank())
        coordinator.start(None)
        self._coordinator = coordinator
        if self.process_group.size() > 1:
            self._hand_over("it is a copy, and so neither shards, compresses nor averages weights")

    def _meet_in_join(self, synchronises: bool) -> bool:
        hook = self._uneven_inputs
        if hook is None or hook.has_ended or not torch_compat.is_join_enabled(self):
            return False
        Join.notify_join_context(self)
        hook.before_forward(synchronises, self.will_sync_module_buffers())
        return True

    def _sync_buffers_if_due(self, synchronises: bool) -> None:
        if self._coordinator:
            self._coordinator.sync_buffers(self.require_forward_param_sync, synchronises)
        elif self._evaluations and self.require_forward_param_sync:
            evaluations, name = self._evaluations
            evaluations.exchange(name, plain_buffers(self.module))

    @torch_compat.never_compiled
    def _post_forward(self, output: Any) -> Any:
        coordinator, is_training = self._coordinator, torch.is_grad_enabled()
        if coordinator and is_training:
            coordinator.after_forward(output, self.require_backward_grad_sync)
        if self._uses_torchs_reducer:
            return super()._post_forward(output)
        self.require_forward_param_sync = is_training and self.require_backward_grad_sync
        if self._is_closed and is_training and any(p.requires_grad for p in self.parameters()):
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(_refuse_to_train)
        return output

    # fastdp's own members

    def average(self) -> None:
        """Under `averaging`, ends the period now, so that all ranks have the same weights.

        Call it on every rank before you evaluate or save. Without `averaging` it does nothing.
        """
        if self._coordinator:
            self._coordinator.end_period()

    def stats(self) -> dict[str, Any]:
        """What this rank's engine has chosen and done. docs/api.md lists the keys."""
        return coordinator_of(self).stats()

    def close(self) -> nn.Module:
        """Returns the plain model, and makes the optimizers plain too, with their whole state.

        Call it on every rank.
        """
        coordinator, self._coordinator = self._coordinator, None
        self._is_closed, self._uneven_inputs, self._evaluations = True, None, None
        self._use_stand_ins()
        if coordinator and coordinator.is_open:
            coordinator.close()
        return self.module

    # DDP's members that need the engine

    def join_hook(self, **kwargs: Any) -> JoinHook:
        if self._coordinator is None and not self._is_closed:
            self._train_as_a_copy()
        if self._uses_torchs_reducer:
            return super().join_hook(**kwargs)  # type: ignore[no-any-return]
        # Under DDP it is the hook that divides, and always by the whole group's size.
        divides_by_all = kwargs.get("divide_by_initial_world_size", True) or self._has_comm_hook
        self._uneven_inputs = UnevenInputs(
            coordinator_of(self), divides_by_all, torch_compat.syncs_buffers(self)
        )
        return self._uneven_inputs

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """The engine itself does the work of torch's `allreduce_hook` and its two that compress.

        Any other hook runs in torch's reducer. Call it on every rank.
        """
        stock = [compress for compress, known in _HOOKS.items() if known is hook]
        coordinator = None if self._uses_torchs_reducer else self._coordinator
        if stock and coordinator and arguments.is_same_group(state, self.process_group):
            coordinator.compress(stock[0])
            self._options, self._has_comm_hook = coordinator.options, True
            return
        if not self._uses_torchs_reducer:
            self._options = dataclasses.replace(self._options, compress=None)
            self._hand_over(f"it has the comm hook {getattr(hook, '__qualname__', hook)}")
        super().register_comm_hook(state, hook)

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        self.register_comm_hook(self.process_group, _HOOKS[_BUILTIN_HOOKS[comm_hook_type]])

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        """Lightning asks for it after every run, which is no reason to hand over."""
        return super()._get_ddp_logging_data() if self._uses_torchs_reducer else {}

    # Copies

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key not in _NOT_COPIED}
        state.pop("_compiled_call_impl", None)
        _originals[token := secrets.token_hex(8)] = self
        is_default = not dist.is_initialized() or self.process_group is dist.group.WORLD
        has_masters = state.pop("_options", self._options).master_weights
        return state | {"_pickled": (_PICKLE_VERSION, token, is_default, has_masters)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 1, and any other version of torch, may lack some of DDP's attributes.
        torch_compat.construct_ddp(
            self, nn.ParameterList([torch.zeros(1)]), process_group=torch_compat.group_of_one()
        )
        _, token, is_default, has_masters = state.pop("_pickled", (1, "", True, False))
        self._options = Options(master_weights=has_masters)
        syncs_buffers = state.pop("broadcast_buffers", state.get("forward_sync_buffers"))
        nn.Module.__setstate__(self, {k: v for k, v in state.items() if k not in _NOT_COPIED})
        self.broadcast_buffers = syncs_buffers
        self._use_stand_ins()
        self.device_type = self.device.type  # which the first release lacked
        if original := _originals.pop(token, None):
            self.process_group = original.process_group
            buffers = original._coordinator and original._coordinator.buffers
            if buffers and buffers.evaluations.service:
                self._evaluations = buffers.evaluations, buffers.evaluations.name_a_copy()
        elif dist.is_initialized() and is_default:
            self.process_group = dist.group.WORLD  # type: ignore[assignment]
        elif dist.is_initialized():  # on which of the new groups is not known
            self._is_closed = True


def coordinator_of(model: object) -> Coordinator:
    """For the parts of fastdp that build on the wrapper."""
    if not isinstance(model, DistributedDataParallel):
        raise InputError(f"model is a {type(model).__name__}. Pass what fastdp.fuse() returned.")
    if model._coordinator is None:
        raise TrainingError("this model is closed, or a copy. Ask before close().")
    return model._coordinator


def _refuse_to_train(_: Tensor | None = None) -> NoReturn:
    raise TrainingError(
        "this wrapper is closed, so its gradients would not be averaged. Wrap its .module again, "
        "or call that directly."
    )


def fuse(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    process_group: dist.ProcessGroup | None = None,
    transport: str = "auto",
    shard: bool | str | None = None,
    overlap: str | None = None,
    compress: str | None = None,
    bucket_cap_mb: float | None = None,
    master_weights: bool = False,
    timeout: float | timedelta | None = None,
    averaging: Averaging | None = None,
    **ddp_arguments: Any,
) -> DistributedDataParallel:
    """Use in place of `DistributedDataParallel(model)`, on every rank.

    Rank 0's weights and buffers replace the others'.

    Args:
        optimizer: One optimizer or a list, to adopt now. Any other is adopted when it first steps.
            SGD, Adam and AdamW run in the fused kernel. The rest run their own `step`.
        process_group: By default the default group; else one started from torchrun's variables;
            else this process alone.
        transport: "peer" (shared memory or CUDA IPC), "nccl", "gloo" or "auto".
        shard: Whether each rank keeps only its share of the gradients and the optimizer's state.
            "all" also splits the optimizers that run their own `step`, by whole tensor.
        overlap: What runs during backward: "reduce", "none", or "update" (the whole step).
            "forward" is like "reduce", and gathers the new weights under the next forward pass.
            Those two imply sharding.
        compress: For slow links. "int8" or "int4" sends about a quarter or an eighth of fp32's
            bytes. "bf16" or "fp16" sends the gradients of fp32 weights in that type.
        bucket_cap_mb: The size at which a bucket is full.
        master_weights: Whether bf16 and fp16 parameters are updated through an fp32 copy.
        timeout: The longest wait for another rank, in seconds. By default 30 minutes, or the
            process group's own if that is longer.
        averaging: Average the weights every few steps, and not the gradients at each.
        ddp_arguments: Any other keyword of torch's class.
    """
    return DistributedDataParallel(
        model,
        optimizer=optimizer,
        process_group=process_group,
        transport=transport,
        shard=shard,
        overlap=overlap,
        compress=compress,
        bucket_cap_mb=bucket_cap_mb,
        master_weights=master_weights,
        timeout=timeout,
        averaging=averaging,
        **ddp_arguments,
    )
