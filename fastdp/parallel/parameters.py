"""Lists a model's parameters, and what each of them needs from the plan."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastdp import _C, torch_compat
from fastdp.errors import InputError
from fastdp.tensors import NATIVE_DTYPES, conformed, empty_as, is_dense, is_plain, lines_up


@dataclass(eq=False)
class ParameterInfo:
    """One parameter, however many names it has, as it was when the plan was made."""

    index: int
    name: str
    parameter: Tensor
    trainable: bool
    # The forward pass writes to it, so its replicas drift apart, just as they do under DDP.
    written_by_model: bool = False

    def __post_init__(self) -> None:
        parameter = self.parameter
        self.device = parameter.device
        self.is_plain = is_plain(parameter)
        self.is_dense = self.is_plain and is_dense(parameter)
        # The form that autograd gives its gradient. It has no memory.
        self.like = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        if self.is_dense:
            self.like = empty_as(parameter, device="meta")

    def spec(
        self, role: _C.Role | None = None, optimizer: int = -1, cost: float = 0
    ) -> _C.ParameterSpec:
        if role is None:
            unaveraged = _C.Role.WATCHED if self.is_dense else _C.Role.LOCAL
            role = _C.Role.REPLICATED if self.trainable else unaveraged
        dtype = NATIVE_DTYPES.get(self.like.dtype, _C.DType.BYTE)
        count = self.like.nbytes if dtype == _C.DType.BYTE else self.like.numel()
        compared = not self.written_by_model
        return _C.ParameterSpec(self.name, count, dtype, role, compared, optimizer, cost)

    def has_same_form(self) -> bool:
        """False once the script has converted, moved or resized it."""
        p, like = self.parameter, self.like
        is_alike = (p.dtype, p.device, p.shape) == (like.dtype, self.device, like.shape)
        return is_alike and (not self.is_dense or lines_up(p, like))

    def empty(self, dtype: torch.dtype | None = None) -> Tensor:
        return empty_as(self.like, dtype, self.device)

    def conform(self, gradient: Tensor) -> Tensor:
        """The gradient, or a copy of it, with its elements in the plan's order."""
        like = self.like
        if gradient.shape != like.shape or gradient.dtype != like.dtype:
            raise InputError(
                f"parameter '{self.name}' is {like.dtype} {tuple(like.shape)}, but its "
                f"gradient is {gradient.dtype} {tuple(gradient.shape)}. They must match; convert "
                "or resize the model before the forward pass, and leave grad_dtype alone."
            )
        return conformed(gradient.detach(), like, device=self.device)


def shared_parameters(module: nn.Module) -> dict[str, Tensor]:
    ignored = torch_compat.names_ddp_ignores(module)
    return {name: p for name, p in module.named_parameters() if name not in ignored}


def shared_buffers(module: nn.Module) -> dict[str, Tensor]:
    ignored = torch_compat.names_ddp_ignores(module)
    return {name: buffer for name, buffer in module.named_buffers() if name not in ignored}


def list_parameters(module: nn.Module, were_trainable: Collection[int] = ()) -> list[ParameterInfo]:
    """Those that DDP is not told to ignore.

    Those whose ids are in `were_trainable` stay trainable, so that freezing one and unfreezing it
    again needs no new plan.
    """
    tables = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    renormalised = {id(table.weight) for table in tables if table.max_norm}
    return [
        ParameterInfo(i, name, p, p.requires_grad or id(p) in were_trainable, id(p) in renormalised)
        for i, (name, p) in enumerate(shared_parameters(module).items())
    ]
