"""Every private name of torch that fastdp uses, so that a new torch can break only this file."""

import ctypes
import functools
import operator
import os
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join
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

# Under torch.profiler, and under torch.autograd.profiler.emit_nvtx.
is_profiling = torch.autograd._profiler_enabled

# Tensors and their memory

tensor_use_count = Tensor._use_count  # type: ignore[attr-defined]
storage_handle = operator.attrgetter("_cdata")
storage_use_count = torch._C._storage_Use_Count
view_base = operator.attrgetter("_base")
# Exchanges all that torch knows of two tensors, such as memory, `.grad` and autograd's hooks.
swap_tensor_contents = torch._C._swap_tensor_impl  # type: ignore[attr-defined]
# (tensor, message). It also frees the tensor's memory. Older versions, such as 2.10, lack it.
make_reads_raise: Any = getattr(torch._C, "_set_storage_access_error_msg", None)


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
foreach_div_ = torch._foreach_div_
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

_aten = torch.ops.aten
FOREACH_NORM_OPS = (_aten._foreach_norm.Scalar,)
FOREACH_MUL_OPS = _aten._foreach_mul_.Tensor, _aten._foreach_mul_.Scalar
FOREACH_DIV_OPS = _aten._foreach_div_.Tensor, _aten._foreach_div_.Scalar
FOREACH_ZERO_OPS = (_aten._foreach_zero_.default,)
UNSCALE_OPS = (_aten._amp_foreach_non_finite_check_and_unscale_.default,)


def allow_in_foreach(subclass: type[Tensor]) -> None:
    """Lets clipping pass a whole list of them to one operator."""
    _foreach_utils._foreach_supported_types.append(subclass)


def is_elementwise(op: Any) -> bool:
    """For an in-place operator: whether each new element depends on the old one alone."""
    is_marked = torch.Tag.pointwise in op.tags or op._schema.name.startswith("aten::_foreach_")
    return is_marked or op in (_aten.zero_.default, _aten.fill_.Scalar)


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


def called_while_compiling(function: F) -> F:
    """torch.compile calls it as it traces, and leaves no trace of it in the graph.

    This is torch.compiler.assume_constant_result, without the second that importing dynamo takes.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def in_compiled_autograd() -> bool:
    return bool(torch._dynamo.compiled_autograd.in_compiled_autograd_region)


current_compiler = torch._C._dynamo.eval_frame.get_eval_frame_callback  # None outside one


def is_compiled(module: nn.Module) -> bool:
    """By torch.compile(module) or module.compile()."""
    return isinstance(module, torch._dynamo.OptimizedModule) or bool(module._compiled_call_impl)


def stop_compiling(reason: str) -> NoReturn:
    """While torch.compile traces a function: has it run that function uncompiled instead."""
    raise torch._dynamo.exc.Unsupported(reason)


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


def is_join_enabled(wrapper: Any) -> bool:
    return bool(wrapper._join_config.enable)


def wait_in_join_with(wait: Callable[[Any, Any], None]) -> None:
    """Has a rank that has run out of inputs call `wait(joinables, work)` for its collective."""

    def count_active_ranks(join: Any) -> float:
        active = torch.zeros(1, device=join._device)
        work = dist.all_reduce(active, group=join._process_group, async_op=True)
        wait(join._joinables, work)
        work.wait()  # type: ignore[union-attr]
        return active.item()

    Join._get_num_nonjoined_procs = count_active_ranks  # type: ignore[method-assign,assignment]


# The method that makes DDP's reducer, at the end of its constructor and when it is unpickled.
MAKE_REDUCER = "_ddp_init_helper"


def construct_ddp(wrapper: Any, module: nn.Module, **arguments: Any) -> None:
    """Runs DDP's constructor, without its collectives."""
    DistributedDataParallel.__init__(wrapper, module, init_sync=False, **arguments)


def is_constructed(wrapper: Any) -> bool:
    """In MAKE_REDUCER: True if it is being unpickled."""
    return "_comm_hooks" in vars(wrapper)


def syncs_buffers(wrapper: Any) -> bool:
    return bool(wrapper.broadcast_buffers)  # newer versions keep this name as a property


def why_ddp_needs_its_reducer(wrapper: Any) -> str | None:
    """If it has been asked for something that is built into torch's reducer."""
    if wrapper.mixed_precision is not None:
        return "it has mixed_precision"
    if wrapper._delay_all_reduce_params:
        return "it has delay_all_reduce_named_params"
    if wrapper._use_python_reducer:
        return 'optimize_ddp is "python_reducer"'
    if any(hasattr(p, "_in_backward_optimizers") for p in wrapper._module_parameters):
        return "its parameters have optimizers in backward"
    return None


def make_torchs_reducer(wrapper: Any, is_static: bool) -> None:
    """Local."""
    parameters, sparse = wrapper._build_params_for_reducer()
    names = wrapper._build_debug_param_to_name_mapping(parameters)
    DistributedDataParallel._ddp_init_helper(wrapper, parameters, sparse, names, is_static)
    if wrapper.static_graph:
        wrapper._static_graph_delay_allreduce_enqueued = False
        wrapper.reducer._set_static_graph()
        wrapper.logger._set_static_graph()


def set_comm_hook(wrapper: Any, hook: Callable[..., Any]) -> None:
    """Unlike register_comm_hook, this also works inside DDP's constructor."""
    dist._register_comm_hook(wrapper.reducer, wrapper.process_group, hook)


def has_comm_hook(wrapper: Any) -> bool:
    """In torch's reducer."""
    return bool(wrapper._get_ddp_logging_data().get("comm_hook"))


def skip_timed_passes(wrapper: Any) -> None:
    """torch's reducer reads the GPU's clock in its first ten passes, which a capture forbids."""
    for _ in range(11):
        wrapper.reducer.prepare_for_forward()


def move_inputs(wrapper: Any, inputs: Any, kwargs: Any) -> tuple[Any, Any]:
    device = torch.device(wrapper.device_type, wrapper.device_ids[0])
    moved = _to_kwargs(inputs, kwargs, device, wrapper.use_side_stream_for_tensor_copies)
    return moved[0][0], moved[1][0]


# Process groups and libraries


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def wait_for_collectives_in(result: Any) -> None:
    """For what one of torch.distributed's operators has returned."""
    for leaf in _pytree.tree_leaves(result):
        if isinstance(leaf, torch.ScriptObject) and leaf._type().name() == "Work":  # type: ignore[attr-defined]
            dist.Work.unbox(leaf).wait()


def group_of_one() -> dist.ProcessGroup:
    """For DDP's constructor in a process that has no group. It can run no collective."""
    return dist.ProcessGroup(dist.HashStore(), 0, 1)


def collectives_started(group: Any) -> int:
    return int(group._get_sequence_number_for_group())


def nccl_config_of(group: Any) -> bytes:
    """The ncclConfig_t in its options, which starts with its own size. Empty if it has none."""
    options = [getattr(group._get_backend(d), "options", None) for d in group._device_types]
    for config in (getattr(o, "config", None) for o in options):
        if config is not None and hasattr(config, "unsafe_get_ptr"):
            address = config.unsafe_get_ptr()
            return ctypes.string_at(address, ctypes.c_size_t.from_address(address).value)
    return b""


def lazy_gloo_options(timeout: timedelta) -> Any:
    """For a Gloo group that connects two ranks only once both have named the other."""
    gloo: Any = torch._C._distributed_c10d.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._threads = timeout, 1
    if interface := os.getenv("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        options._devices = [gloo.create_device(interface=interface, lazy_init=True)]
    else:
        options._devices = [gloo.create_default_device(lazy_init=True)]
    return options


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
# What the `step` of torch's SGD and Adam calls for each group, to list the tensors to update.
LIST_GROUP = "_init_group"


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
