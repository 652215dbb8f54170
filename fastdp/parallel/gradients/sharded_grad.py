"""The tensor that stands in `.grad` for a sharded gradient.

2-norms, scaling, zeroing, autograd's accumulation and GradScaler's check are answered from the
shards. Any other operation gathers the whole gradient and then runs on that.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves, tree_map_only

from fastdp.parallel.gradients.shards import CONSUMED, Cell, Shards
from fastdp.tensors import empty_as

aten = torch.ops.aten

# Methods that reach for the memory without going through the dispatcher.
_READ_MEMORY = (
    *("data_ptr", "untyped_storage", "storage", "numpy", "tolist", "__array__", "__dlpack__"),
    *("__repr__", "__format__", "__reduce_ex__", "__deepcopy__"),
)


class ShardedGrad(Tensor):
    cell: Cell
    # An alias holds its original, so the original's reference count tells if any is in use.
    original: "ShardedGrad | None"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def make(cell: Cell, original: "ShardedGrad | None" = None) -> "ShardedGrad":
        weight = cell.slot.home
        grad: ShardedGrad = Tensor._make_wrapper_subclass(
            ShardedGrad, weight.shape, weight.stride(), dtype=weight.dtype, device=weight.device
        )
        grad.cell, grad.original = cell, original
        return grad

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        cell = self.cell
        if isinstance(value, ShardedGrad) and value.cell is cell:  # from `p.grad.data *= 2`
            return
        cell.assign(whole(value).detach())
        # Module.to() comes here with another dtype or device, which this tensor cannot take on.
        _make_plain(cell)

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        shortcut = _SHORTCUTS.get(op)
        result = shortcut(*args, **kwargs) if shortcut else NotImplemented
        return _run_on_whole(op, args, kwargs) if result is NotImplemented else result


def whole(tensor: Tensor) -> Tensor:
    return tensor.cell.value() if isinstance(tensor, ShardedGrad) else tensor


def is_consumed(grad: Tensor | None) -> bool:
    return type(grad) is ShardedGrad and grad.cell.refusal is CONSUMED and grad.cell.whole is None


def _make_plain(cell: Cell) -> None:
    parameter = cell.slot.parameter
    if isinstance(parameter.grad, ShardedGrad) and parameter.grad.cell is cell:
        parameter.grad = cell.whole


def _on_whole(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.cell.value(), name)(*args, **kwargs)


for _name in _READ_MEMORY:
    setattr(ShardedGrad, _name, _on_whole(_name))
# Without this, clipping would dispatch once per tensor.
_foreach_utils._foreach_supported_types.append(ShardedGrad)


def _run_on_whole(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    whole_args, whole_kwargs = tree_map_only(ShardedGrad, whole, (args, kwargs))
    result = op(*whole_args, **whole_kwargs)
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info is None or not argument.alias_info.is_write:
            continue
        given = args[position] if position < len(args) else kwargs.get(argument.name)
        for grad in tree_leaves(given):
            if isinstance(grad, ShardedGrad):
                grad.cell.edited = True
                if result is grad.cell.whole:
                    result = grad
    return result


def _by_shards(
    tensors: Sequence[Tensor], wanted: Callable[[Cell], bool]
) -> Iterator[tuple[Shards | None, list[int], list[Cell]]]:
    """Positions and cells of each engine's wanted gradients; under None, the other positions."""
    groups: dict[Shards | None, tuple[list[int], list[Cell]]] = defaultdict(lambda: ([], []))
    for position, tensor in enumerate(tensors):
        if isinstance(tensor, ShardedGrad) and wanted(tensor.cell):
            positions, cells = groups[tensor.cell.shards]
            cells.append(tensor.cell)
        else:
            positions = groups[None][0]
        positions.append(position)
    return ((shards, positions, cells) for shards, (positions, cells) in groups.items())


def _norms(tensors: Sequence[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    if ord != 2 or len({tensor.dtype for tensor in tensors}) > 1:
        return NotImplemented
    norms: dict[int, Tensor] = {}
    for shards, positions, cells in _by_shards(tensors, Cell.is_in_shards):
        if shards:
            found = shards.norms(cells).to(dtype or tensors[0].dtype).unbind()
        else:
            found = torch._foreach_norm([whole(tensors[i]) for i in positions], 2, dtype)
        norms.update(zip(positions, found, strict=True))
    return [norms[position] for position in range(len(tensors))]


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
    for shards, positions, cells in _by_shards(tensors, lambda cell: not cell.refusal):
        if shards:
            shards.scale(cells, factor)
        else:
            torch._foreach_mul_([whole(tensors[i]) for i in positions], factor)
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
        cell = tensor.cell
        cell.assign((empty_as(tensor) if cell.whole is None else cell.whole).zero_())
        _make_plain(cell)  # which autograd adds to much faster


def _for_one(for_all: Callable[..., Any]) -> Callable[..., Any]:
    def in_place(tensor: Tensor, *args: Any) -> Any:
        return NotImplemented if for_all([tensor], *args) is NotImplemented else tensor

    return in_place


def _check_and_unscale(tensors: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for shards, positions, cells in _by_shards(tensors, Cell.is_in_shards):
        if shards:
            found_inf.masked_fill_(~shards.norms(cells).isfinite().all(), 1)
            shards.scale(cells, inverse_scale.reshape(()))
        else:
            others = [whole(tensors[i]) for i in positions]
            torch._amp_foreach_non_finite_check_and_unscale_(others, found_inf, inverse_scale)


def _accumulate(grad: Tensor, other: Any, *, alpha: float = 1) -> Any:
    node = torch._C._current_autograd_node()
    if (
        not isinstance(grad, ShardedGrad)
        or getattr(node, "variable", None) is not grad.cell.slot.parameter
        or alpha != 1
        or not isinstance(other, Tensor)
        or other.layout != torch.strided
    ):
        return NotImplemented
    grad.cell.accumulate(whole(other))
    return grad


def _alias(grad: ShardedGrad) -> ShardedGrad:
    return ShardedGrad.make(grad.cell, grad if grad.original is None else grad.original)


_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.add_.Tensor: _accumulate,
    aten.linalg_vector_norm.default: _norm,
    aten._foreach_norm.Scalar: _norms,
    aten.mul_.Tensor: _for_one(_scale_all),
    aten._foreach_mul_.Tensor: _scale_all,
    aten._foreach_mul_.Scalar: _scale_all,
    aten.div_.Tensor: _for_one(_divide_all),
    aten._foreach_div_.Tensor: _divide_all,
    aten._foreach_div_.Scalar: _divide_all,
    aten.zero_.default: _for_one(_zero_all),
    aten._foreach_zero_.default: _zero_all,
    aten._amp_foreach_non_finite_check_and_unscale_.default: _check_and_unscale,
}
