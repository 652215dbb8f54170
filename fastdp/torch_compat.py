"""Every private name of torch that fastdp uses, so that a new torch can break only this file."""

import functools
import operator
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._functorch import eager_transforms, vmap
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils import _foreach_utils, _pytree

F = TypeVar("F", bound=Callable[..., Any])

# Autograd


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def backward_accumulates() -> bool:
    """Inside a backward pass: False for `autograd.grad()` and for `backward(inputs=...)`."""
    return bool(torch.autograd._is_checkpoint_valid())


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def accumulating_parameter() -> Tensor | None:
    """The leaf whose `.grad` autograd is adding to right now, if any."""
    return getattr(torch._C._current_autograd_node(), "variable", None)


will_backward_run = torch._C._will_engine_execute_node  # type: ignore[attr-defined]
version_of = operator.attrgetter("_version")

# Tensors and their memory

tensor_use_count = Tensor._use_count  # type: ignore[attr-defined]
storage_handle = operator.attrgetter("_cdata")
storage_use_count = torch._C._storage_Use_Count
CAN_MOVE_STORAGE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # not in torch 2.11 or older


def move_storage(tensor: Tensor) -> None:
    """Moves the tensor, and every other over its storage, to new memory. Needs CAN_MOVE_STORAGE."""
    storage = tensor.untyped_storage()
    storage._swap_data_ptr_(storage.clone())  # type: ignore[attr-defined]


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """A single tensor is not copied."""
    return torch._utils._flatten_dense_tensors(tensors)  # type: ignore[no-any-return]


def unflatten(joined: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    return list(torch._utils._unflatten_dense_tensors(joined, like))


def stream_getter(device: torch.device) -> Callable[[], int]:
    """Returns a function that gives the handle of the current CUDA stream, or 0 on a CPU."""
    if device.type != "cuda":
        return int
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)


foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
check_finite_and_unscale_ = torch._amp_foreach_non_finite_check_and_unscale_

# Tensor subclasses

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
torch_function_disabled = torch._C.DisableTorchFunctionSubclass
functorch_disabled = torch._C._DisableFuncTorch
VERSION_GETTER = Tensor._version.__get__  # type: ignore[attr-defined]
make_wrapper_subclass = Tensor._make_wrapper_subclass
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only

# Where torch.func wraps its arguments, without asking their class.
FUNCTORCH_ENTRIES = (
    (vmap, "_add_batch_dim"),
    (eager_transforms, "_wrap_for_grad"),
    (eager_transforms, "_wrap_functional_tensor"),
)

_aten = torch.ops.aten
FOREACH_NORM_OPS = (_aten._foreach_norm.Scalar,)
FOREACH_MUL_OPS = _aten._foreach_mul_.Tensor, _aten._foreach_mul_.Scalar
FOREACH_DIV_OPS = _aten._foreach_div_.Tensor, _aten._foreach_div_.Scalar
FOREACH_ZERO_OPS = (_aten._foreach_zero_.default,)
UNSCALE_OPS = (_aten._amp_foreach_non_finite_check_and_unscale_.default,)


def allow_in_foreach(subclass: type[Tensor]) -> None:
    """Lets clipping pass a whole list of them to one operator."""
    _foreach_utils._foreach_supported_types.append(subclass)


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


# torch.compile


def never_compiled(function: F) -> F:
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def frame_not_compiled(function: F) -> F:
    """What the function calls is still compiled."""
    return torch._disable_dynamo(function, recursive=False)  # type: ignore[return-value]


def in_compiled_autograd() -> bool:
    return bool(torch._dynamo.compiled_autograd.in_compiled_autograd_region)


current_compiler = torch._C._dynamo.eval_frame.get_eval_frame_callback  # None outside one


def is_compiled(module: nn.Module) -> bool:
    """By torch.compile(module) or module.compile()."""
    return isinstance(module, torch._dynamo.OptimizedModule) or bool(module._compiled_call_impl)


def make_known_to_torchscript(function: Callable[..., Any], name: str) -> None:
    """As the aten operator of that name."""
    torch.jit._builtins._register_builtin(function, f"aten::{name}")


# Modules and DDP

BatchNorm = nn.modules.batchnorm._BatchNorm
Loss = nn.modules.loss._Loss


def parameters_and_children(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's own dictionaries, not copies."""
    return module._parameters, module._modules


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own dictionary, not a copy."""
    return module._buffers


def names_ddp_ignores(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def set_active_ddp(wrapper: Any) -> None:
    """While a wrapper is active, torch.compile splits graphs by its buckets."""
    DistributedDataParallel._active_ddp_module = wrapper


def is_join_enabled(wrapper: Any) -> bool:
    return bool(wrapper._join_config.enable)


def override_ddp_internals(
    subclass: Any, builtin_hooks: dict[Any, Any], refuse: Callable[[str], NoReturn]
) -> None:
    """For private methods that libraries call: hints become harmless, and the rest are refused."""
    subclass._get_ddp_logging_data = lambda self: {}
    subclass._register_builtin_comm_hook = lambda self, comm_hook_type: self.register_comm_hook(
        self.process_group, builtin_hooks.get(comm_hook_type, comm_hook_type)
    )
    for name in (
        "_set_static_graph",
        "_set_ddp_runtime_logging_sample_rate",
        "_set_ddp_sink_clone",
        "_assign_modules_buffers",
        "_check_reducer_finalized",
    ):
        setattr(subclass, name, lambda *_, **__: None)
    for name in (
        *("_register_buffer_comm_hook", "_register_fused_optim"),
        *("_update_process_group", "_remove_autograd_hooks", "_set_sparse_metadata"),
    ):
        setattr(subclass, name, lambda *_, name=name, **__: refuse(name))


def active_ddp() -> Any:
    return DistributedDataParallel._active_ddp_module


def move_inputs(inputs: Any, kwargs: Any, device: torch.device) -> tuple[Any, Any]:
    (inputs,), (kwargs,) = _to_kwargs(inputs, kwargs, device, False)
    return inputs, kwargs


def is_graphed(module: nn.Module) -> bool:
    """Whether torch.cuda.make_graphed_callables() has replaced its `forward`."""
    forward = vars(module).get("forward")
    return getattr(forward, "__qualname__", "").startswith("make_graphed_callables.")


# Process groups and libraries


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def collectives_started(group: Any) -> int:
    return int(group._get_sequence_number_for_group())


def cudnn_version() -> tuple[int, ...] | None:
    """Unlike torch.backends.cudnn.version(), this does not start CUDA."""
    binding = getattr(torch._C, "_cudnn", None)
    return binding.getRuntimeVersion() if binding else None


def nccl_version() -> tuple[int | str, ...] | None:
    return torch.cuda.nccl.version() if hasattr(torch._C, "_nccl_version") else None


# Data loading


def intercept_data_loaders(
    fetch: Callable[[Callable[[], Any], Any, int], Any],
) -> Callable[[], None]:
    """Has every DataLoader get each batch through `fetch(load, iterator, workers)`.

    Returns a function that undoes this.
    """
    iterator_class: Any = torch.utils.data.dataloader._BaseDataLoaderIter
    original = iterator_class.__next__

    @functools.wraps(original)
    def intercepted(iterator: Any) -> Any:
        return fetch(functools.partial(original, iterator), iterator, iterator._num_workers)

    iterator_class.__next__ = intercepted
    return functools.partial(setattr, iterator_class, "__next__", original)


# Optimizers

# With this attribute true, a GradScaler leaves unscaling and skipping to the optimizer's `step`.
HANDLES_GRAD_SCALER = "_step_supports_amp_scaling"
# What the `step` of torch's optimizers calls on the optimizer, besides `step` itself.
STEP_HELPERS = ("_init_group",)


def is_stepped_in_backward(parameter: Tensor) -> bool:
    """By torch.distributed.optim's _apply_optimizer_in_backward."""
    return hasattr(parameter, "_in_backward_optimizers")


def has_step_hooks(optimizer: Optimizer) -> bool:
    """False for a wrapper that skips Optimizer.__init__."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


_STEP_HOOK_CODE = Optimizer.profile_hook_step(lambda: None).__code__


def without_step_hooks(step: Any) -> Any:
    """A class's `step`, less the wrapper with which torch calls the step hooks."""
    return step.__wrapped__ if getattr(step, "__code__", None) is _STEP_HOOK_CODE else step


def steps_in_progress() -> int:
    """How many optimizers' `step` calls this thread is inside."""
    return sum(frame.f_code is _STEP_HOOK_CODE for frame, _ in traceback.walk_stack(None))


def make_last_step_pre_hook(optimizer: Optimizer, handle: Any) -> None:
    optimizer._optimizer_step_pre_hooks.move_to_end(handle.id)  # type: ignore[attr-defined]


def prepend_step_post_hook(optimizer: Optimizer, hook: Callable[..., None]) -> Any:
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
    return handle


def timeout_of(group: Any) -> float:
    """The longest timeout among a process group's back ends, in seconds. 0 if none tells."""
    options = [getattr(group._get_backend(d), "options", None) for d in group._device_types]
    return max((o._timeout.total_seconds() for o in options if hasattr(o, "_timeout")), default=0.0)  # type: ignore[union-attr]
