"""What a sharded gradient answers without a gather.

These are the operators of clipping by norm, of a GradScaler, of `zero_grad` and of autograd's
accumulation. Each takes the gradients in its list, and passes any other tensors back to torch.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fastdp import torch_compat
from fastdp.parallel.sharding.gradients import CONSUMED, GradientShards, GradientValue
from fastdp.parallel.sharding.tensor import SHORTCUTS, whole

aten = torch.ops.aten
_is_in_shards = attrgetter("is_in_shards")


def _by_shards(
    tensors: Sequence[Tensor], wanted: Callable[[GradientValue], bool]
) -> list[tuple[GradientShards | None, Sequence[int], list[GradientValue]]]:
    """Positions and values of each model's wanted gradients; under None, the other tensors.

    Empty if none is wanted.
    """
    values: list[Any] = list(map(getattr, tensors, repeat("whole_value"), repeat(None)))
    if isinstance(values[0], GradientValue) and values[0].shards.are_untouched(values):
        return [(values[0].shards, range(len(values)), values)]  # as in a steady step
    groups: dict[GradientShards | None, tuple[list[int], list[GradientValue]]] = defaultdict(
        lambda: ([], [])
    )
    for position, value in enumerate(values):
        is_wanted = isinstance(value, GradientValue) and wanted(value)
        positions, chosen = groups[value.shards if is_wanted else None]
        positions.append(position)
        chosen.append(value)
    return [(shards, *group) for shards, group in groups.items()] if any(groups) else []


def _norms(tensors: Sequence[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    is_served = ord == 2 and len(set(map(attrgetter("dtype"), tensors))) == 1
    groups = _by_shards(tensors, _is_in_shards) if is_served else []
    norms: dict[int, Tensor] = {}
    for shards, positions, values in groups:
        if shards:
            found = shards.norms(values).to(dtype or tensors[0].dtype).unbind()
            norms.update(zip(positions, found, strict=True))
    if len(norms) == len(tensors):
        return list(map(norms.__getitem__, range(len(tensors))))
    return [  # one at a time, so that only one is ever whole
        norms[i] if i in norms else torch.linalg.vector_norm(whole(tensor), ord, dtype=dtype)
        for i, tensor in enumerate(tensors)
    ]


def _norm(
    grad: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    return NotImplemented if dim or keepdim else _norms([grad], ord, dtype)[0].clone()


def _scale_all(tensors: Sequence[Tensor], factor: Tensor | float) -> Any:
    groups = _by_shards(tensors, lambda value: not value.error)
    if not groups or (isinstance(factor, Tensor) and factor.numel() != 1):
        return NotImplemented
    if isinstance(factor, Tensor):
        factor = whole(factor).reshape(())
    for shards, positions, values in groups:
        if shards:
            shards.scale(values, factor)
        else:
            torch_compat.foreach_mul_([tensors[i] for i in positions], factor)
    return None


def _divide_all(tensors: Sequence[Tensor], divisor: Tensor | float) -> Any:
    if isinstance(divisor, Tensor):
        return _scale_all(tensors, 1 / divisor.double()) if divisor.numel() == 1 else NotImplemented
    return _scale_all(tensors, 1 / divisor) if divisor else NotImplemented


def _zero_all(tensors: Sequence[Tensor]) -> Any:
    groups = _by_shards(tensors, lambda _: True)
    for shards, positions, values in groups:
        for position, value in zip(positions, values, strict=True):
            if not shards:
                tensors[position].zero_()
            elif value.error is CONSUMED:  # that marker serves in every step
                value.assign(torch.zeros_like(value.like, device=value.device))
            else:
                value.keep_whole(None)
    return None if groups else NotImplemented


def _for_one(for_all: Callable[..., Any]) -> Callable[..., Any]:
    def in_place(tensor: Tensor, *args: Any) -> Any:
        return NotImplemented if for_all([tensor], *args) is NotImplemented else tensor

    return in_place


def _check_and_unscale(tensors: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> Any:
    groups = _by_shards(tensors, _is_in_shards)
    for shards, positions, values in groups:
        if shards:
            found_inf.masked_fill_(~shards.norms(values).isfinite().all(), 1)
            shards.scale(values, inverse_scale.reshape(()))
        else:
            others = [tensors[i] for i in positions]
            torch_compat.check_finite_and_unscale_(others, found_inf, inverse_scale)
    return None if groups else NotImplemented


def _accumulate(grad: Tensor, other: Any, *, alpha: float = 1) -> Any:
    value = getattr(grad, "whole_value", None)
    if not isinstance(value, GradientValue) or not (info := value.info()):
        return NotImplemented
    is_autograds = torch_compat.accumulating_parameter() is info.parameter and alpha == 1
    if not (is_autograds and isinstance(other, Tensor) and other.layout == torch.strided):
        return NotImplemented
    value.accumulate(whole(other))
    return grad


def register() -> None:
    SHORTCUTS.update(
        {
            aten.add_.Tensor: _accumulate,
            aten.linalg_vector_norm.default: _norm,
            aten.mul_.Tensor: _for_one(_scale_all),
            aten.div_.Tensor: _for_one(_divide_all),
            aten.zero_.default: _for_one(_zero_all),
            **dict.fromkeys(torch_compat.FOREACH_NORM_OPS, _norms),
            **dict.fromkeys(torch_compat.FOREACH_MUL_OPS, _scale_all),
            **dict.fromkeys(torch_compat.FOREACH_DIV_OPS, _divide_all),
            **dict.fromkeys(torch_compat.FOREACH_ZERO_OPS, _zero_all),
            **dict.fromkeys(torch_compat.UNSCALE_OPS, _check_and_unscale),
        }
    )
