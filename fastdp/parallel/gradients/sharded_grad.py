"""The tensor that stands in `.grad` for a sharded gradient.

2-norms, scaling, zeroing, autograd's accumulation and GradScaler's check are answered from the
shards. Any other operation gathers the whole gradient and then runs on that.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fastdp import torch_compat
from fastdp.parallel.gradients.shards import CONSUMED, GradientShards, ShardedValue
from fastdp.tensors import empty_as

aten = torch.ops.aten

# Methods that reach for the memory without going through the dispatcher.
_READ_MEMORY = (
    *("data_ptr", "untyped_storage", "storage", "numpy", "tolist", "__array__", "__dlpack__"),
    *("__repr__", "__format__", "__reduce_ex__", "__deepcopy__"),
)


class ShardedGrad(Tensor):
    sharded_value: ShardedValue
    # An alias holds its original, so the original's reference count tells if any is in use.
    original: "ShardedGrad | None"

    __torch_function__ = torch_compat.NO_TORCH_FUNCTION  # type: ignore[assignment]

    @staticmethod
    def make(value: ShardedValue, original: "ShardedGrad | None" = None) -> "ShardedGrad":
        weight = value.info.weight
        grad: ShardedGrad = torch_compat.make_wrapper_subclass(
            ShardedGrad, weight.shape, weight.stride(), dtype=weight.dtype, device=weight.device
        )
        grad.sharded_value, grad.original = value, original
        return grad

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, data: Tensor) -> None:
        value = self.sharded_value
        if isinstance(data, ShardedGrad) and data.sharded_value is value:  # from `p.grad.data *= 2`
            return
        # Module.to() comes here with another dtype or device, which this tensor cannot take on.
        _overwrite(value, whole(data).detach())

    @classmethod
    @torch_compat.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        shortcut = _SHORTCUTS.get(op)
        result = shortcut(*args, **kwargs) if shortcut else NotImplemented
        return _run_on_whole(op, args, kwargs) if result is NotImplemented else result


def whole(tensor: Tensor) -> Tensor:
    return tensor.sharded_value.gathered() if isinstance(tensor, ShardedGrad) else tensor


def is_consumed(grad: Tensor | None) -> bool:
    return type(grad) is ShardedGrad and grad.sharded_value.error is CONSUMED


def _overwrite(value: ShardedValue, tensor: Tensor) -> None:
    """If this is the parameter's current gradient, the plain tensor takes its place."""
    if value.error is not CONSUMED:  # that marker serves in every step
        value.assign(tensor)
    parameter = value.info.parameter
    if isinstance(parameter.grad, ShardedGrad) and parameter.grad.sharded_value is value:
        parameter.grad = tensor


def _on_whole(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.sharded_value.gathered(), name)(
        *args, **kwargs
    )


for _name in _READ_MEMORY:
    setattr(ShardedGrad, _name, _on_whole(_name))
# Without this, clipping would dispatch once per tensor.
torch_compat.allow_in_foreach(ShardedGrad)


def _run_on_whole(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    whole_args, whole_kwargs = torch_compat.tree_map_only(ShardedGrad, whole, (args, kwargs))
    result = op(*whole_args, **whole_kwargs)
    for grad in torch_compat.tree_leaves(torch_compat.written_arguments(op, args, kwargs)):
        if isinstance(grad, ShardedGrad):
            grad.sharded_value.edited = True
            if result is grad.sharded_value.whole:
                result = grad
    return result


def _by_shards(
    tensors: Sequence[Tensor], wanted: Callable[[ShardedValue], bool]
) -> list[tuple[GradientShards | None, Sequence[int], list[ShardedValue]]]:
    """Positions and values of each model's wanted gradients; under None, the others."""
    values: list[Any] = list(map(getattr, tensors, repeat("sharded_value"), repeat(None)))
    if values and values[0] and values[0].shards.are_untouched(values):  # as in a steady step
        return [(values[0].shards, range(len(values)), values)]
    groups: dict[GradientShards | None, tuple[list[int], list[ShardedValue]]] = defaultdict(
        lambda: ([], [])
    )
    for position, value in enumerate(values):
        positions, chosen = groups[value.shards if value and wanted(value) else None]
        positions.append(position)
        chosen.append(value)
    return [(shards, positions, chosen) for shards, (positions, chosen) in groups.items()]


def _norms(tensors: Sequence[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    if ord != 2 or len(set(map(attrgetter("dtype"), tensors))) > 1:
        return NotImplemented
    norms: dict[int, Tensor] = {}
    for shards, positions, values in _by_shards(tensors, ShardedValue.is_in_shards):
        if shards:
            found = shards.norms(values).to(dtype or tensors[0].dtype).unbind()
        else:
            found = torch_compat.foreach_norm([whole(tensors[i]) for i in positions], 2, dtype)
        norms.update(zip(positions, found, strict=True))
    return list(map(norms.__getitem__, range(len(tensors))))


def _norm(
    grad: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    norms = NotImplemented if dim or keepdim else _norms([grad], ord, dtype)
    return norms if norms is NotImplemented else norms[0].clone()


def _scale_all(tensors: Sequence[Tensor], factor: Tensor | float) -> Any:
    if isinstance(factor, Tensor):
        if factor.numel() != 1:
            return NotImplemented
        factor = whole(factor).reshape(())
    for shards, positions, values in _by_shards(tensors, lambda value: not value.error):
        if shards:
            shards.scale(values, factor)
        else:
            torch_compat.foreach_mul_([whole(tensors[i]) for i in positions], factor)
    return None


def _divide_all(tensors: Sequence[Tensor], divisor: Tensor | float) -> Any:
    if isinstance(divisor, Tensor):
        return _scale_all(tensors, 1 / divisor.double()) if divisor.numel() == 1 else NotImplemented
    return _scale_all(tensors, 1 / divisor) if divisor else NotImplemented


def _zero_all(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if not isinstance(tensor, ShardedGrad):
            tensor.zero_()
            continue
        value = tensor.sharded_value
        # A plain tensor, because autograd adds to that much faster.
        _overwrite(value, (empty_as(tensor) if value.whole is None else value.whole).zero_())


def _for_one(for_all: Callable[..., Any]) -> Callable[..., Any]:
    def in_place(tensor: Tensor, *args: Any) -> Any:
        return NotImplemented if for_all([tensor], *args) is NotImplemented else tensor

    return in_place


def _check_and_unscale(tensors: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for shards, positions, values in _by_shards(tensors, ShardedValue.is_in_shards):
        if shards:
            found_inf.masked_fill_(~shards.norms(values).isfinite().all(), 1)
            shards.scale(values, inverse_scale.reshape(()))
        else:
            others = [whole(tensors[i]) for i in positions]
            torch_compat.check_finite_and_unscale_(others, found_inf, inverse_scale)


def _accumulate(grad: Tensor, other: Any, *, alpha: float = 1) -> Any:
    if (
        not isinstance(grad, ShardedGrad)
        or torch_compat.accumulating_parameter() is not grad.sharded_value.info.parameter
        or alpha != 1
        or not isinstance(other, Tensor)
        or other.layout != torch.strided
    ):
        return NotImplemented
    grad.sharded_value.accumulate(whole(other))
    return grad


def _alias(grad: ShardedGrad) -> ShardedGrad:
    return ShardedGrad.make(grad.sharded_value, grad if grad.original is None else grad.original)


_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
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
