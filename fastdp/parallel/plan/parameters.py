"""Lists a model's parameters, and what each of them needs from the plan."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fastdp import _C, torch_compat
from fastdp.errors import InputError
from fastdp.tensors import NATIVE_DTYPES, conformed, is_dense, is_plain


@dataclass(frozen=True)
class OptimizerGroup:
    """One parameter group of one optimizer."""

    optimizer: int
    number: int
    parameters: Sequence[Tensor]
    # What the kernel keeps for each element. None if the optimizer runs its own `step`.
    state_names: tuple[str, ...] | None
    # The work of that `step` for one tensor, if each tensor is to have one owner.
    cost: Callable[[Tensor], float] | None = None


@dataclass(eq=False)
class ParameterInfo:
    """One parameter, however many names it has."""

    index: int
    name: str
    parameter: Tensor
    # False for one that DDP would leave alone: ignored by name, or only in an optimizer.
    shared: bool
    trainable: bool
    groups: list[OptimizerGroup] = field(default_factory=list)
    # The forward pass writes to it, so its replicas drift apart, just as they do under DDP.
    written_by_model: bool = False
    sharded: bool = False  # set by the plan

    def __post_init__(self) -> None:
        # The weight's memory as last seen. Holding it keeps its address from being reused, so a
        # parameter whose address is unchanged has not been converted or moved.
        is_lazy = isinstance(self.parameter, nn.UninitializedParameter)  # which will be refused
        self.weight = self.parameter if is_lazy else self.parameter.data

    @property
    def averaged(self) -> bool:
        return self.shared and self.trainable

    @property
    def state_names(self) -> tuple[str, ...] | None:
        """None unless exactly one optimizer updates it, and does so in the kernel."""
        return self.groups[0].state_names if len(self.groups) == 1 else None

    @property
    def can_be_sharded(self) -> bool:
        splits = self.state_names is not None or self.needs_one_owner
        return self.averaged and splits and not self.written_by_model

    @property
    def needs_one_owner(self) -> bool:
        return len(self.groups) == 1 and self.groups[0].cost is not None

    @property
    def is_addressable(self) -> bool:
        """Whether a kernel can read it as one run of memory."""
        return is_plain(self.weight) and is_dense(self.weight)

    def spec(self) -> _C.ParameterSpec:
        if self.averaged:
            role = _C.Role.SHARDED if self.sharded else _C.Role.REPLICATED
        else:
            role = _C.Role.WATCHED if self.shared and self.is_addressable else _C.Role.LOCAL
        if not self.is_addressable:
            return _C.ParameterSpec(self.name, 0, _C.DType.BYTE, role, 0)
        dtype = NATIVE_DTYPES.get(self.weight.dtype, _C.DType.BYTE)
        count = self.weight.nbytes if dtype == _C.DType.BYTE else self.weight.numel()
        states = len(self.state_names or ())
        optimizer, cost = -1, 0.0
        if self.sharded and (cost_of := self.groups[0].cost):
            optimizer, cost = self.groups[0].optimizer, cost_of(self.weight)
        compared = not self.written_by_model
        return _C.ParameterSpec(self.name, count, dtype, role, states, compared, optimizer, cost)

    def fits(self, tensor: Tensor) -> bool:
        """Whether a kernel may treat the tensor's memory as it does the weight's."""
        weight = self.weight
        return (
            tensor.layout is torch.strided
            and (tensor.dtype, tensor.device) == (weight.dtype, weight.device)
            and (tensor.shape, tensor.stride()) == (weight.shape, weight.stride())
        )

    def conform(self, gradient: Tensor) -> Tensor:
        """The gradient, or a copy of it, with its elements in the weight's order."""
        weight = self.weight
        if gradient.layout != torch.strided:
            raise InputError(
                f"parameter '{self.name}' has a sparse gradient, which fastdp does not support. "
                "Use sparse=False."
            )
        if gradient.shape != weight.shape or gradient.dtype != weight.dtype:
            raise InputError(
                f"parameter '{self.name}' is {weight.dtype} {tuple(weight.shape)}, but its "
                f"gradient is {gradient.dtype} {tuple(gradient.shape)}. They must match; convert "
                "or resize the model before the forward pass, and leave grad_dtype alone."
            )
        return conformed(gradient.detach(), weight)


def shared_parameters(module: nn.Module) -> dict[str, Tensor]:
    ignored = torch_compat.names_ddp_ignores(module)
    return {name: p for name, p in module.named_parameters() if name not in ignored}


def shared_buffers(module: nn.Module) -> dict[str, Tensor]:
    ignored = torch_compat.names_ddp_ignores(module)
    return {name: buffer for name, buffer in module.named_buffers() if name not in ignored}


def list_parameters(
    module: nn.Module, groups: Sequence[OptimizerGroup], were_trainable: Collection[int]
) -> list[ParameterInfo]:
    """The model's parameters, followed by those that only an optimizer has.

    Those whose ids are in `were_trainable` stay trainable, so that freezing one and unfreezing it
    again needs no new plan.
    """
    shared = shared_parameters(module)
    found: dict[int, ParameterInfo] = {}
    for name, p in module.named_parameters():
        trainable = p.requires_grad or id(p) in were_trainable
        found[id(p)] = ParameterInfo(len(found), name, p, name in shared, trainable)
    for group in groups:
        for position, tensor in enumerate(group.parameters):
            if id(tensor) not in found:
                name = f"param_groups[{group.number}]['params'][{position}]"
                info = ParameterInfo(len(found), name, tensor, False, tensor.requires_grad)
                found[id(tensor)] = info
            found[id(tensor)].groups.append(group)
    for child in module.modules():
        renormalises = isinstance(child, nn.Embedding | nn.EmbeddingBag) and child.max_norm
        if renormalises and id(child.weight) in found:
            found[id(child.weight)].written_by_model = True
    return list(found.values())
