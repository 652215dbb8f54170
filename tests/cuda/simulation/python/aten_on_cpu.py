"""Gives torch's CUDA operators a body that runs without a GPU.

Simulated GPU memory is host memory. So an operator waits until its stream is idle, runs the CPU's
kernel on tensors that share that memory, and tells the simulation what it wrote. Everything else is
torch's own CUDA code: the allocator, streams, events, autograd's threads and the process groups.
"""

import ctypes
import functools
import warnings

import cuda_only_ops
import torch

# These launch no kernel, so they work as they are.
UNCHANGED = {
    *("_efficientzerotensor", "_local_scalar_dense", "_pin_memory", "is_pinned", "is_set_to"),
    *("empty", "empty_strided", "record_stream", "resize_", "set_"),
}
# These are written once for all devices, but would go on to a kernel that only CUDA has.
DISPATCHING = {"convolution", "convolution_backward", "copy_"}
# Elsewhere, the only CPU tensors that may meet a CUDA tensor are those with no dimensions.
MAY_MIX_DEVICES = {
    *("copy_", "_foreach_copy_", "_foreach_addcdiv_", "_foreach_addcmul_"),
    *("index", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward"),
}
CYCLES_PER_MICROSECOND = 2000

runtime = ctypes.CDLL(None)
runtime.simulation_drain.argtypes = [ctypes.c_void_p]
runtime.simulation_record_write.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
runtime.simulation_stall.argtypes = [ctypes.c_void_p, ctypes.c_long]
overrides = torch.library.Library("aten", "IMPL")  # they last as long as this object


# These two run several times for each operator, and torch's pytree would double its cost.


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def map_tensors(function, value):
    if isinstance(value, list | tuple):
        return type(value)([map_tensors(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def stream_of(device):
    return torch._C._cuda_getCurrentRawStream(device.index)


def extent(tensor):
    """The bytes from the start of its first element to the end of its last."""
    if tensor.is_contiguous() or tensor.numel() == 0:
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()


def record_write(tensor):
    if tensor.is_cuda and tensor.numel():
        runtime.simulation_record_write(stream_of(tensor.device), tensor.data_ptr(), extent(tensor))


def as_cpu(tensor):
    """A CPU tensor over the same memory. An empty one has its own, so that `out=` can resize it."""
    if not tensor.is_cuda:
        return tensor
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    shared = torch.empty(0, dtype=tensor.dtype, device="cpu")
    storage = torch._C._construct_storage_from_data_pointer(
        tensor.data_ptr(), shared.device, extent(tensor)
    )
    shared.set_(storage, 0, tensor.shape, tensor.stride())
    if tensor.is_neg() or tensor.is_conj():
        torch._C._set_neg(shared, tensor.is_neg())
        torch._C._set_conj(shared, tensor.is_conj())
    return shared


def copy_to_gpu(tensor, device):
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), extent(tensor))
    return copy


@functools.cache
def written_arguments(op):
    return [
        (i, argument.name) for i, argument in enumerate(op._schema.arguments) if argument.is_write
    ]


def written_by(op, args, kwargs):
    return tensors_in(
        [args[i] if i < len(args) else kwargs.get(n) for i, n in written_arguments(op)]
    )


def device_of(op, inputs, kwargs):
    device = next((tensor.device for tensor in inputs if tensor.is_cuda), None) or kwargs["device"]
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    strays = [t.device for t in inputs if t.device != device and (t.is_cuda or t.dim() > 0)]
    if strays and op._opname not in MAY_MIX_DEVICES:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {op} got {device} and {strays[0]}"
        )
    return device


def call_on_cpu(op, args, kwargs, device):
    if "device" in kwargs:
        kwargs = kwargs | {"device": "cpu"}
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return cuda_only_ops.BY_NAME.get(op.name().removeprefix("aten::"), op)(*args, **kwargs)
    # The numbers follow from the GPU generator's state, so that saving and restoring it works.
    generator = kwargs.get("generator") or torch.cuda.default_generators[device.index]
    generator.set_offset(generator.get_offset() + 4)
    if "generator" in kwargs:
        kwargs = kwargs | {"generator": None}
    with torch.random.fork_rng(devices=[]):
        seed = hash((generator.initial_seed(), generator.get_offset()))
        torch.default_generator.manual_seed(seed)
        return op(*args, **kwargs)


def run_operator(op, /, *args, **kwargs):
    # A real kernel is invisible to autograd, to autocast and to tensor subclasses.
    with (
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
    ):
        inputs = tensors_in((args, *kwargs.values()))
        device = device_of(op, inputs, kwargs)
        with torch.cuda.device(device):
            runtime.simulation_drain(stream_of(device))
            on_cpu = {id(tensor): as_cpu(tensor) for tensor in inputs}
            cpu_args, values = map_tensors(lambda t: on_cpu[id(t)], (args, [*kwargs.values()]))
            result = call_on_cpu(op, cpu_args, dict(zip(kwargs, values, strict=True)), device)
            for tensor in written_by(op, args, kwargs):
                if (output := on_cpu[id(tensor)]).shape != tensor.shape:
                    as_cpu(tensor.resize_(output.shape)).copy_(output)
                record_write(tensor)
            given = {id(on_cpu[id(tensor)]): tensor for tensor in inputs}
            return map_tensors(
                lambda t: given[id(t)] if id(t) in given else copy_to_gpu(t, device), result
            )


def run_copy(original, to, source, non_blocking=False):
    """A plain copy between devices needs no kernel, and stays asynchronous as on a GPU."""

    def layout(tensor):
        return (
            tensor.dtype,
            tensor.size(),
            tensor.is_neg(),
            tensor.is_conj(),
            tensor.is_contiguous(),
        )

    with torch._C.DisableTorchFunction():
        between_devices = isinstance(source, torch.Tensor) and to.device != source.device
        if between_devices and to.is_contiguous() and layout(to) == layout(source):
            # Called from here, the original would hold the GIL while it waits. Torch's does not.
            if not non_blocking or (to.is_cpu and not to.is_pinned()):
                runtime.simulation_drain(stream_of((source if source.is_cuda else to).device))
            return original(to, source, non_blocking)
    return run_operator(torch.ops.aten.copy_.default, to, source, non_blocking)


def run_allocation(original, /, *args, **kwargs):
    """Counts as a write, since earlier work on this stream may still be using a recycled block."""
    tensor = original(*args, **kwargs)
    record_write(tensor)
    return tensor


def original_kernel(name):
    kernel = torch.library.get_kernel(f"aten::{name}", "CUDA")
    return functools.partial(kernel.call_boxed, torch.DispatchKeySet(torch.DispatchKey.CUDA))


def count_gpus():
    count = ctypes.c_int()
    runtime.cudaGetDeviceCount(ctypes.byref(count))
    runtime.cudaGetLastError()
    return count.value


def stall(cycles):
    stream = torch.cuda.current_stream().cuda_stream
    runtime.simulation_stall(stream, cycles // CYCLES_PER_MICROSECOND)


def install():
    if not torch.backends.cuda.is_built():
        raise RuntimeError(f"tests/cuda/simulate needs a CUDA build of torch: {torch.__version__}")
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = {name.removeprefix("aten::") for name in registered if name.startswith("aten::")}
    kernels = {}
    for name in names | DISPATCHING:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        if packet not in UNCHANGED and not op.is_view:
            kernels[name] = functools.partial(run_operator, op)
    kernels["copy_"] = functools.partial(run_copy, original_kernel("copy_"))
    for name in ("empty.memory_format", "empty_strided"):
        kernels[name] = functools.partial(run_allocation, original_kernel(name))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # "Overriding a previously registered kernel"
        for name, kernel in kernels.items():
            overrides.impl(name, kernel, "CUDA")

    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda._device_count_nvml = count_gpus
    torch.cuda._sleep = stall
