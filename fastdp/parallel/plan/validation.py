"""Checks that fastdp can train a model, and that every rank has the same one."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import pairwise, zip_longest

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastdp import torch_compat
from fastdp.errors import InputError
from fastdp.parallel.options import Options
from fastdp.parallel.peers import Peers
from fastdp.parallel.plan.parameters import ParameterInfo, shared_buffers
from fastdp.tensors import NATIVE_DTYPES, is_dense


def _module_problems(module: nn.Module, shards: bool) -> Iterator[str]:
    for name, child in module.named_modules():
        where = f"module '{name}'" if name else "the model"
        if isinstance(child, DistributedDataParallel | nn.DataParallel) or any(
            base.__name__ in ("FullyShardedDataParallel", "FSDPModule")
            for base in type(child).__mro__
        ):
            yield (
                f"{where} is already a {type(child).__name__}. fuse() replaces that wrapper: "
                "pass it the plain model."
            )
        if shards and torch_compat.is_graphed(child):
            yield (
                f"{where} is a CUDA graph, which would go on reading the weights at the addresses "
                "that sharding moves them from. Pass shard=False."
            )
        sparse = isinstance(child, nn.Embedding | nn.EmbeddingBag) and child.sparse
        if sparse and child.weight.requires_grad:
            weight = f"{name}.weight".lstrip(".")
            yield f"parameter '{weight}' gets sparse gradients. Build it with sparse=False."


def _parameter_problem(info: ParameterInfo, device: torch.device) -> str | None:
    p = info.parameter
    if isinstance(p, nn.UninitializedParameter):
        return "is not initialised. Run one forward pass before fuse()."
    if p.device != device or device.type not in ("cpu", "cuda"):
        return (
            f"is on {p.device}, but each rank needs all its parameters on one CPU or CUDA device. "
            "Call model.to(device) before fuse()."
        )
    if not info.trainable:
        return None
    if type(p).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"is a {type(p).__name__}. Pass a model with plain parameters, without FSDP."
    if torch_compat.is_stepped_in_backward(p):
        return 'has an optimizer in backward. Use an ordinary one, with overlap="update".'
    if p.layout != torch.strided:
        return "is sparse. Make it dense, or freeze it."
    if p.dtype not in NATIVE_DTYPES:
        return f"is {p.dtype}. Convert it to float32, bfloat16 or float16, or freeze it."
    optimizers = [group.optimizer for group in info.groups]
    if len(set(optimizers)) < len(optimizers):
        return "is listed twice in one optimizer. List it once."
    return None


def _overlap_problems(
    parameters: Sequence[ParameterInfo], buffers: dict[str, Tensor]
) -> Iterator[str]:
    named = [(m.name, m.parameter, m.trainable) for m in parameters]
    named += [(name, buffer, False) for name, buffer in buffers.items()]
    extents = sorted(
        (t.data_ptr(), t.data_ptr() + t.nbytes, name, trainable)
        for name, t, trainable in named
        if t.layout == torch.strided and t.numel() and t.data_ptr() and is_dense(t)
    )
    for (_, end, first, first_trains), (start, _, second, second_trains) in pairwise(extents):
        if start < end and (first_trains or second_trains):
            yield (
                f"'{first}' and '{second}' are separate tensors over the same memory. To tie "
                "them, assign the Parameter itself (b.weight = a.weight); otherwise clone one."
            )


def _problems(
    module: nn.Module, parameters: Sequence[ParameterInfo], device: torch.device, shards: bool
) -> Iterator[str]:
    yield from _module_problems(module, shards)
    for info in parameters:
        if problem := _parameter_problem(info, device):
            yield f"parameter '{info.name}' {problem}"
    optimized = [info for info in parameters if info.groups]
    if optimized and not any(info.shared for info in optimized):
        yield (
            "none of the optimizer's parameters is in the model. Build the optimizer from "
            "model.parameters(), after anything that replaces them."
        )
    yield from _overlap_problems(parameters, shared_buffers(module))


def _describe(
    module: nn.Module, parameters: Sequence[ParameterInfo], options: Options, is_first_plan: bool
) -> list[str]:
    lines = [f"{name}={value!r}" for name, value in asdict(options).items()]
    for info in parameters:
        p = info.parameter
        details = [f"shape {tuple(p.shape)}", str(p.dtype), p.device.type]
        if p.layout == torch.strided and not p.is_contiguous():
            details.append(f"strides {p.stride()}")
        details.append("trainable" if info.trainable else "frozen")
        details += [f"optimizer {g.optimizer} group {g.number}" for g in info.groups]
        details += info.state_names or ()
        details += ["with one owner"] * info.needs_one_owner
        details += ["with max_norm"] * info.written_by_model
        lines.append(f"parameter '{info.name}' ({', '.join(details if info.shared else ())})")
    # Later on, each broadcast compares the buffers, which a pass may resize for a while.
    for name, buffer in shared_buffers(module).items() if is_first_plan else ():
        lines.append(f"buffer '{name}' (shape {tuple(buffer.shape)}, {buffer.dtype})")
    return lines


def require_trainable_and_alike(
    module: nn.Module,
    parameters: Sequence[ParameterInfo],
    device: torch.device,
    options: Options,
    ranks: Peers,
    is_first_plan: bool,
) -> None:
    """Collective: raises on every rank if any rank's model is unfit, or unlike rank 0's."""
    shards = bool(options.shard or options.overlap == "forward") and ranks.size > 1
    problem = next(_problems(module, parameters, device, shards), "")
    for rank, found in enumerate(ranks.all_gather_bytes(problem.encode())):
        if found:
            raise InputError((f"on rank {rank}, " if ranks.size > 1 else "") + found.decode())

    description = json.dumps(_describe(module, parameters, options, is_first_plan)).encode()
    if len(set(ranks.all_gather_bytes(hashlib.sha256(description).digest()))) == 1:
        return
    first, *others = map(json.loads, ranks.all_gather_bytes(description))
    for rank, other in enumerate(others, 1):
        for ours, theirs in zip_longest(first, other, fillvalue="nothing more"):
            if ours != theirs:
                raise InputError(
                    f"the ranks differ: rank 0 has {ours} where rank {rank} has {theirs}. Build "
                    "the same model and optimizer, and pass the same options, on every rank."
                )
