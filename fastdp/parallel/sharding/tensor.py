"""The tensor that stands for a sharded gradient in `.grad`, or for sharded state in an optimizer.

It has no memory, and is always current. A view of it is another such tensor. An operation that
reads it gathers a temporary copy, and one that writes to it then has each rank store its own piece.
"""

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fastdp import _C, torch_compat
from fastdp.errors import TrainingError
from fastdp.parallel.digest import digest
from fastdp.parallel.sharding import checkpoint
from fastdp.tensors import empty_as, fingerprints, flat


class Shards(abc.ABC):
    """What concerns all the sharded values of one kind in one model."""

    engine: _C.Engine

    def __init__(self, device: torch.device) -> None:
        self.stream = torch_compat.stream_getter(device)
        # Whole copies whose memory the script has been given, with their fingerprints.
        self.lent: dict[ShardedValue, tuple[Tensor, int]] = {}

    def before_change(self) -> None:
        self.forget_copies()

    def forget_copies(self) -> None:
        while self.lent:
            value, (copy, fingerprint) = self.lent.popitem()
            if fingerprints([copy], copy.device) != [fingerprint]:
                raise TrainingError(
                    f"{value.name} is sharded, so data_ptr() and the like gave a copy of it, and "
                    "something has written to that copy. Write with torch's operations, such as "
                    "copy_(), or pass shard=False."
                )

    @contextlib.contextmanager
    def writing(self, subject: object) -> Iterator[None]:
        """Collective: no rank reads a piece meanwhile, and all have the same `subject`."""
        self.before_change()
        self.engine.barrier(_C.Operation.WRITE, self.stream(), digest(subject))
        yield
        self.engine.barrier(_C.Operation.WRITE, self.stream(), digest(subject))


class ShardedValue(abc.ABC):
    """What a ShardedTensor and its views share."""

    def __init__(self, shards: Shards, name: str, like: Tensor, device: torch.device) -> None:
        """`like` has the value's shape, strides and dtype."""
        self.shards, self.name, self.like, self.device = shards, name, like, device

    def __deepcopy__(self, memo: Any) -> None:
        """`async_save` copies a tensor's attributes onto a plain one, which stands for nothing."""
        return None

    @property
    @abc.abstractmethod
    def is_in_shards(self) -> bool:
        """False if some or all of it is in memory of this rank's own."""

    @abc.abstractmethod
    def read(self, device: torch.device | None = None) -> Tensor:
        """All of it: a new copy, unless it is not sharded at all."""

    @abc.abstractmethod
    def own_piece(self) -> tuple[int, Tensor]:
        """Where this rank's elements begin in memory order, and a vector that takes writes."""

    def blocks(self) -> list[checkpoint.Block] | None:
        """This rank's share of a distributed checkpoint, or None if that is all of it."""
        return None

    def write(self, tensor: Tensor) -> None:
        """Collective. `tensor` has the value's form."""
        with self.shards.writing((self.name, fingerprints([tensor], tensor.device))):
            start, piece = self.own_piece()
            piece.copy_(flat(tensor)[start : start + len(piece)])

    def assign(self, tensor: Tensor) -> None:
        """For `.data = tensor`."""
        self.write(empty_as(self.like, device=self.device).copy_(tensor))

    def lend(self) -> Tensor:
        """A whole tensor that stays until the value changes."""
        if self not in self.shards.lent:
            copy = self.read()
            self.shards.lent[self] = copy, fingerprints([copy], copy.device)[0]
        return self.shards.lent[self][0]


class ShardedTensor(Tensor):
    sharded_value: ShardedValue
    # The same, but None for a view that has another shape or only some of the elements.
    whole_value: ShardedValue | None
    # A view holds its original, so the original's reference count tells if any is in use.
    original: "ShardedTensor | None"

    __torch_function__ = torch_compat.NO_TORCH_FUNCTION  # type: ignore[assignment]

    @staticmethod
    def of(value: ShardedValue, view: Tensor | None = None) -> "ShardedTensor":
        like = value.like if view is None else view
        form = like.shape, like.stride(), like.storage_offset()
        with torch.inference_mode(False):
            tensor: ShardedTensor = torch_compat.make_wrapper_subclass(
                ShardedTensor, *form, dtype=like.dtype, device=value.device
            )
        # Compiled code would otherwise read from a null pointer.
        if torch_compat.make_reads_raise:
            torch_compat.make_reads_raise(
                tensor, f"{value.name} is sharded, and has no memory. Pass this call its clone()."
            )
        whole = value.like
        is_whole = form == (whole.shape, whole.stride(), 0) and like.dtype == whole.dtype
        tensor.sharded_value, tensor.whole_value = value, value if is_whole else None
        tensor.original = None
        return tensor

    def in_place_of(self, array: Tensor | None) -> Tensor:
        """Turns the tensor that this was cut from into this one, if torch allows it.

        torch would go on updating that very tensor, so a checkpoint that the script has loaded and
        keeps both follows training and costs no memory.
        """
        form = attrgetter("dtype", "device", "shape")
        if type(array) is Tensor and form(array) == form(self) and not array.requires_grad:
            with contextlib.suppress(RuntimeError):  # it has a view or a weak reference
                torch.utils.swap_tensors(array, self)
                return array
        return self

    def within(self, whole: Tensor) -> Tensor:
        """This view, of a tensor that holds the whole value."""
        if self.whole_value:
            return whole
        offset = whole.storage_offset() * whole.itemsize // self.itemsize + self.storage_offset()
        view = torch.empty(0, dtype=self.dtype, device=whole.device)
        return view.set_(whole.untyped_storage(), offset, self.shape, self.stride())

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, data: Tensor) -> None:
        if self.whole_value is None:
            raise TrainingError(f"a view of {self.sharded_value.name} cannot be given other .data.")
        if getattr(data, "whole_value", None) is not self.whole_value:  # as in `x.data *= 2`
            self.whole_value.assign(whole(data).detach())

    @classmethod
    @torch_compat.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        shortcut = SHORTCUTS.get(op)
        if shortcut and (result := shortcut(*args, **kwargs)) is not NotImplemented:
            return result
        if op.is_view and isinstance(args[0], ShardedTensor):
            # In inference mode `to`, `reshape` and the like arrive here, and they may copy.
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            return _view(op, args, kwargs)
        if torch.Tag.inplace_view in op.tags:
            raise TrainingError(f"a sharded tensor cannot change its shape, as {op} would.")
        if _edit_pieces(op, args, kwargs):
            return args[0] if isinstance(args[0], Tensor) else None
        return _run_on_whole(op, args, kwargs)

    # These reach for the memory without going through the dispatcher.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.within(self.sharded_value.read(torch.device("cpu"))).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(whole(self))

    def __format__(self, format_spec: str) -> str:
        return format(whole(self), format_spec)

    def tolist(self) -> Any:
        return whole(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not self.sharded_value.is_in_shards:
            return self._lent().numpy(force=force)
        array = whole(self).numpy(force=force)
        array.flags.writeable = False
        return array

    def _lent(self) -> Tensor:
        return self.within(self.sharded_value.lend())

    def data_ptr(self) -> int:
        return self._lent().data_ptr()

    def untyped_storage(self) -> Any:
        return self._lent().untyped_storage()

    def storage(self) -> Any:
        return self._lent().storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._lent().__dlpack__(*args, **kwargs)

    # With these, torch.distributed.checkpoint saves and loads each rank's piece.

    def _blocks(self) -> list[checkpoint.Block]:
        if self.whole_value and (blocks := self.whole_value.blocks()) is not None:
            return blocks
        return [checkpoint.Block(torch.Size([0] * self.dim()), self._lent())]

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        return checkpoint.write_items(name, self.shape, self._blocks())

    def __create_chunk_list__(self) -> list[Any]:
        self.sharded_value.shards.before_change()
        return [block.metadata() for block in self._blocks()]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return next(block.tensor for block in self._blocks() if block.offsets == index.offset)


# Operators that some kind of value can answer from its shards. Each may return NotImplemented.
SHORTCUTS: dict[Any, Callable[..., Any]] = {}
# Without this, clipping would dispatch once per tensor.
torch_compat.allow_in_foreach(ShardedTensor)


def whole(tensor: Tensor) -> Tensor:
    if isinstance(tensor, ShardedTensor):
        return tensor.within(tensor.sharded_value.read())
    return tensor


def _view(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    base, value = args[0], args[0].sharded_value

    def lazy(form: Tensor | None) -> ShardedTensor:
        view = ShardedTensor.of(value, form)
        view.original = base if base.original is None else base.original
        return view

    if base.whole_value and op in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
        return lazy(None)
    forms = op(base.within(value.like), *args[1:], **kwargs)
    return torch_compat.tree_map_only(Tensor, lazy, forms)


def _edit_pieces(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """For such as `clamp_` and `zero_`, which need no gather. False if it is not one of those."""
    written = torch_compat.written_arguments(op, args, kwargs)
    if len(written) != 1 or written[0] is not args[0] or not torch_compat.is_elementwise(op):
        return False
    targets = [args[0]] if isinstance(args[0], Tensor) else args[0]
    values: list[Any] = [getattr(target, "whole_value", None) for target in targets]
    others = torch_compat.tree_leaves((args[1:], kwargs))
    if not all(
        value and value.is_in_shards and value.shards is values[0].shards for value in values
    ) or any(isinstance(o, Tensor) and (o.dim() or type(o) is not Tensor) for o in others):
        return False
    numbers = [other.item() if isinstance(other, Tensor) else other for other in others]
    with values[0].shards.writing((str(op), numbers, [value.name for value in values])):
        pieces = [value.own_piece()[1] for value in values]
        op(pieces[0] if isinstance(args[0], Tensor) else pieces, *args[1:], **kwargs)
    return True


def _run_on_whole(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    wholes: dict[ShardedValue, Tensor] = {}
    lazy_by_id: dict[int, tuple[ShardedTensor, Tensor]] = {}

    def gathered(tensor: ShardedTensor) -> Tensor:
        value = tensor.sharded_value
        if value not in wholes:
            wholes[value] = value.read()
        plain = tensor.within(wholes[value])
        lazy_by_id[id(plain)] = tensor, plain
        return plain

    plain_args, plain_kwargs = torch_compat.tree_map_only(ShardedTensor, gathered, (args, kwargs))
    if op.namespace == "aten":
        result = op(*plain_args, **plain_kwargs)
        targets = torch_compat.tree_leaves(torch_compat.written_arguments(op, args, kwargs))
        written = [t.sharded_value for t in targets if isinstance(t, ShardedTensor)]
    else:  # such as torch.distributed's, which do not declare what they write
        before = _fingerprints(wholes)
        result = op(*plain_args, **plain_kwargs)
        torch_compat.wait_for_collectives_in(result)
        changes = zip(wholes, before, _fingerprints(wholes), strict=True)
        written = [value for value, old, new in changes if old != new or not value.is_in_shards]
    for value in dict.fromkeys(written):
        value.write(wholes[value])
    return torch_compat.tree_map_only(Tensor, lambda t: lazy_by_id.get(id(t), (t,))[0], result)


def _fingerprints(wholes: dict[ShardedValue, Tensor]) -> Sequence[list[int]]:
    return [fingerprints([tensor], tensor.device) for tensor in wholes.values()]
