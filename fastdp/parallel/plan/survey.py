"""Looks a model and its optimizers over: what each parameter needs, and whether the ranks match."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain, pairwise, zip_longest

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fastdp.errors import InputError
from fastdp.parallel.cluster.ranks import Ranks
from fastdp.parallel.optim.rules import Rule
from fastdp.parallel.options import Options
from fastdp.tensors import NATIVE_DTYPES, is_dense


@dataclass(eq=False)
class Member:
    """One parameter, however many names it has."""

    name: str
    parameter: Tensor
    # False for one that DDP would leave alone: ignored by name, or only in an optimizer.
    shared: bool
    trainable: bool
    # (optimizer, group) for each place where it is optimized.
    groups: list[tuple[int, int]] = field(default_factory=list)
    # What its rule keeps per element. None unless exactly one optimizer, with a rule, updates it.
    state_names: tuple[str, ...] | None = None


def ignored_names(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def shared_parameters(module: nn.Module) -> dict[str, Tensor]:
    ignored = ignored_names(module)
    return {name: p for name, p in module.named_parameters() if name not in ignored}


def shared_buffers(module: nn.Module) -> dict[str, Tensor]:
    ignored = ignored_names(module)
    return {name: buffer for name, buffer in module.named_buffers() if name not in ignored}


def list_members(
    module: nn.Module,
    optimizers: Sequence[tuple[Optimizer, Rule | None]],
    was_trainable: Callable[[Tensor], bool],
) -> list[Member]:
    """A parameter that is frozen again stays trainable, so that toggling it needs no new plan."""
    ignored = ignored_names(module)
    members = {
        id(p): Member(name, p, name not in ignored, p.requires_grad or was_trainable(p))
        for name, p in module.named_parameters()
    }
    for o, (optimizer, rule) in enumerate(optimizers):
        for g, group in enumerate(optimizer.param_groups):
            for i, p in enumerate(group["params"]):
                name = f"param_groups[{g}]['params'][{i}]"
                member = members.setdefault(id(p), Member(name, p, False, p.requires_grad))
                member.groups.append((o, g))
                alone = len(member.groups) == 1
                member.state_names = rule.state_names(group) if rule and alone else None
    return list(members.values())


def _module_problems(module: nn.Module) -> Iterator[str]:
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
        sparse = isinstance(child, nn.Embedding | nn.EmbeddingBag) and child.sparse
        if sparse and child.weight.requires_grad:
            weight = f"{name}.weight".lstrip(".")
            yield f"parameter '{weight}' gets sparse gradients. Build it with sparse=False."


def _parameter_problem(member: Member, device: torch.device) -> str | None:
    p = member.parameter
    if isinstance(p, nn.UninitializedParameter):
        return "is not initialised. Run one forward pass before fuse()."
    if p.device != device or device.type not in ("cpu", "cuda"):
        return (
            f"is on {p.device}, but each rank needs all its parameters on one CPU or CUDA device. "
            "Call model.to(device) before fuse()."
        )
    if not member.trainable:
        return None
    if type(p).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"is a {type(p).__name__}. Pass a model with plain parameters, without FSDP."
    if p.layout != torch.strided:
        return "is sparse. Make it dense, or freeze it."
    if p.dtype not in NATIVE_DTYPES:
        return f"is {p.dtype}. Convert it to float32, bfloat16 or float16, or freeze it."
    optimizers = [optimizer for optimizer, _ in member.groups]
    if len(set(optimizers)) < len(optimizers):
        return "is listed twice in one optimizer. List it once."
    return None


def _overlap_problems(members: Sequence[Member], buffers: dict[str, Tensor]) -> Iterator[str]:
    named = [(m.name, m.parameter, m.trainable) for m in members]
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


def _problems(module: nn.Module, members: Sequence[Member], device: torch.device) -> Iterator[str]:
    yield from _module_problems(module)
    for member in members:
        if problem := _parameter_problem(member, device):
            yield f"parameter '{member.name}' {problem}"
    optimized = [member for member in members if member.groups]
    if optimized and not any(member.shared for member in optimized):
        yield (
            "none of the optimizer's parameters is in the model. Build the optimizer from "
            "model.parameters(), after anything that replaces them."
        )
    yield from _overlap_problems(members, shared_buffers(module))


def _describe(module: nn.Module, members: Sequence[Member], options: Options) -> list[str]:
    lines = [f"{name}={value!r}" for name, value in asdict(options).items()]
    for member in members:
        p = member.parameter
        details = [f"shape {tuple(p.shape)}", str(p.dtype), p.device.type]
        if p.layout == torch.strided and not p.is_contiguous():
            details.append(f"strides {p.stride()}")
        details.append("trainable" if member.trainable else "frozen")
        details += [f"optimizer {o} group {g}" for o, g in member.groups]
        details += member.state_names or ()
        lines.append(f"parameter '{member.name}' ({', '.join(details if member.shared else ())})")
    for name, buffer in shared_buffers(module).items():
        lines.append(f"buffer '{name}' (shape {tuple(buffer.shape)}, {buffer.dtype})")
    return lines


def require_fit(
    module: nn.Module,
    members: Sequence[Member],
    device: torch.device,
    options: Options,
    ranks: Ranks,
) -> None:
    """Collective: raises on every rank if any rank's model is unfit, or unlike rank 0's."""
    problem = next(_problems(module, members, device), "")
    for rank, found in enumerate(ranks.all_gather_bytes(problem.encode())):
        if found:
            raise InputError((f"on rank {rank}, " if ranks.size > 1 else "") + found.decode())

    description = json.dumps(_describe(module, members, options)).encode()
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


class Structure:
    """Tells cheaply whether any submodule or parameter has been added, removed or replaced."""

    def __init__(self, module: nn.Module) -> None:
        modules = dict(module.named_modules())
        self._views: list[Iterable[object]] = [
            table.values() for m in modules.values() for table in (m._parameters, m._modules)
        ]
        # Held, so that no new object can get the id of an old one.
        self._contents = list(chain.from_iterable(self._views))
        self._ids = list(map(id, self._contents))
        self._buffer_tables = [(f"{name}." * bool(name), m._buffers) for name, m in modules.items()]
        self._ignored = ignored_names(module)
        self.has_sync_batch_norm = any(isinstance(m, nn.SyncBatchNorm) for m in modules.values())

    def changed(self) -> bool:
        return list(map(id, chain.from_iterable(self._views))) != self._ids

    def buffers(self) -> list[Tensor]:
        """Looked up each time, because modules often assign new tensors to their buffers."""
        return [
            buffer
            for prefix, table in self._buffer_tables
            for name, buffer in table.items()
            if buffer is not None and prefix + name not in self._ignored
        ]
