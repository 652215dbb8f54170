"""Checks that every rank has the same model, and whether the engine can average its gradients."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

import torch
from torch import Tensor, nn

from fastdp.errors import InputError
from fastdp.parallel.options import Options
from fastdp.parallel.parameters import ParameterInfo, shared_buffers, shared_parameters
from fastdp.parallel.peers import Peers
from fastdp.tensors import NATIVE_DTYPES


def first_on_any_rank(found: str | None, peers: Peers) -> str | None:
    """Collective: the same on every rank."""
    all_found = peers.all_gather_json(found)
    if len(set(all_found)) == 1:
        return found
    return next(f"on rank {rank}, {theirs}" for rank, theirs in enumerate(all_found) if theirs)


def require_wrappable(module: nn.Module, peers: Peers) -> None:
    """Collective: what DDP itself refuses, raised on every rank so that none is left waiting."""
    if problem := first_on_any_rank(next(_problems(module), None), peers):
        raise InputError(problem)


def _problems(module: nn.Module) -> Iterator[str]:
    parameters = shared_parameters(module)
    first = next(iter(parameters.values()))
    for name, p in parameters.items():
        if isinstance(p, nn.UninitializedParameter):
            yield f"parameter '{name}' is not initialised. Run one forward pass before fuse()."
        if p.device.type != first.device.type:
            yield (
                f"parameter '{name}' is on {p.device}, and others are on {first.device}. Call "
                "model.to(device) before fuse()."
            )
    if not any(p.requires_grad for p in parameters.values()):
        yield "no parameter of the model requires a gradient, so there is nothing to average."
    if first.is_cpu and any(isinstance(m, nn.SyncBatchNorm) for m in module.modules()):
        yield "SyncBatchNorm works only on GPUs. Use BatchNorm on CPUs."


def beyond_the_engine(
    module: nn.Module, parameters: Sequence[ParameterInfo], device: torch.device
) -> Iterator[str]:
    """The reasons why only torch's reducer can average this model's gradients."""
    tables = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    sparse = {id(table.weight) for table in tables if table.sparse}
    for info in parameters:
        p = info.parameter
        if p.device != device:
            yield f"parameter '{info.name}' is on {p.device}, and others are on {device}"
        elif not info.trainable:
            continue
        elif id(p) in sparse or p.layout != torch.strided:
            yield f"parameter '{info.name}' gets sparse gradients"
        elif not info.is_plain:
            yield f"parameter '{info.name}' is a {type(p).__name__}"
        elif p.dtype not in NATIVE_DTYPES:
            yield f"parameter '{info.name}' is {p.dtype}"
        elif getattr(p, "grad_dtype", p.dtype) != p.dtype:  # which older torch lacks
            yield f"parameter '{info.name}' has a grad_dtype of its own"


def describe(tensor: Tensor, *more: str) -> str:
    is_permuted = tensor.layout == torch.strided and not tensor.is_contiguous()
    strides = [f"strides {tensor.stride()}"] * is_permuted
    return f"({', '.join([f'shape {tuple(tensor.shape)}', str(tensor.dtype), *strides, *more])})"


def require_alike(
    module: nn.Module,
    parameters: Sequence[ParameterInfo],
    options: Options,
    peers: Peers,
    with_buffers: bool,
) -> None:
    """Collective."""
    lines = [f"{name}={value!r}" for name, value in asdict(options).items()]
    for info in parameters:
        details = [info.device.type, "trainable" if info.trainable else "frozen"]
        details += ["with max_norm"] * info.written_by_model
        lines.append(f"parameter '{info.name}' {describe(info.like, *details)}")
    for name, buffer in shared_buffers(module).items() if with_buffers else ():
        lines.append(f"buffer '{name}' (shape {tuple(buffer.shape)}, {buffer.dtype})")
    peers.require_same(
        lines,
        lambda ours, rank, theirs: InputError(
            f"the ranks differ: rank 0 has {ours} where rank {rank} has {theirs}. Build the same "
            "model, and pass the same options, on every rank."
        ),
    )
