"""One optimizer's state, bound to the kernel.

An unsharded parameter's state is the usual tensors in `optimizer.state`. A sharded one's moves
into the transport's memory at its next step, and a placeholder takes its entry. So whatever the
script loads, resets or saves before that step is purely local.
"""

import warnings
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastdp import _C
from fastdp.errors import InputError, TrainingError
from fastdp.parallel.plan.layout import Layout, Slot
from fastdp.tensors import bytes_of, conformed, empty_as, flat

Entry = dict[str, Any]
# The addresses of the step count, the master and three states; 0 for what is not there.
Addresses = tuple[int, ...]

MASTER = "master"


class ShardedEntry:
    """Stands in `optimizer.state[p]`. Not a Mapping, so code that walks the state passes it by."""

    def __init__(self, state: "State", slot: Slot, step: Tensor, extras: Entry) -> None:
        self._state = state
        self.slot = slot
        self.step = step
        self.extras = extras  # keys that the rule does not use
        self.addresses = (step.data_ptr(), 0, 0, 0, 0)

    def _refuse(self, *_: Any) -> NoReturn:
        raise TrainingError(
            f"the optimizer state of '{self.slot.name}' is spread over the ranks. Use "
            "optimizer.state_dict() and load_state_dict(), or pass shard=False to fuse()."
        )

    __getitem__ = __setitem__ = __delitem__ = __contains__ = __iter__ = __len__ = _refuse
    get = items = keys = values = pop = update = setdefault = clear = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._state.export(self),)

    def __repr__(self) -> str:
        return f"<sharded optimizer state of '{self.slot.name}'>"


class State:
    def __init__(self, optimizer: Optimizer, saves_step: bool, layout: Layout) -> None:
        self._optimizer = optimizer
        self._saves_step = saves_step
        self._layout = layout
        # By parameter index: (names, keys, their addresses, the kernel's addresses, tensors). The
        # tensors are held so that an unchanged address proves an unchanged tensor.
        self._bound: dict[int, tuple[Any, ...]] = {}
        self._placeholders: dict[int, ShardedEntry] = {}
        self._imports: list[tuple[Slot, Entry]] = []
        self._consolidated: dict[int, Entry] = {}

    def addresses(self, slot: Slot, names: tuple[str, ...]) -> Addresses:
        """Creates the state if need be. Call `commit` before using the addresses."""
        entry: Any = self._optimizer.state.get(slot.parameter)
        if slot.sharded:
            placeholder = self._placeholders.get(slot.index)
            if placeholder is not None and placeholder is entry:
                return placeholder.addresses
            return self._stage(slot, names, entry or {}).addresses
        bound = self._bound.get(slot.index)
        if bound and bound[0] == names:
            try:
                if [entry[key].data_ptr() for key in bound[1]] == bound[2]:
                    return bound[3]  # type: ignore[no-any-return]
            except (AttributeError, KeyError, TypeError):
                pass  # the script has replaced or removed something
        return self._bind(slot, names, {} if entry is None else entry)

    def _array_keys(self, slot: Slot, names: tuple[str, ...]) -> tuple[str, ...]:
        return (MASTER, *names) if self._layout.has_master(slot) else names

    def _step_of(self, entry: Entry, names: tuple[str, ...]) -> Tensor:
        """A rule without a "step" only needs to know whether its state has begun."""
        begun = any(entry.get(name) is not None for name in names)
        step = float(entry.get("step", 0) if self._saves_step else begun)
        return torch.tensor(step, dtype=torch.float32, device="cpu")

    def _stored(self, slot: Slot, entry: Entry, key: str) -> Tensor | None:
        """The entry's array in the kernel's form, or None if it has none yet."""
        array = entry.get(key)
        if array is None:
            return None
        if not isinstance(array, Tensor) or array.shape != slot.home.shape:
            raise InputError(
                f"the optimizer's {key} for parameter '{slot.name}' is not a tensor of shape "
                f"{tuple(slot.home.shape)}. Load state that was saved from this model."
            )
        if key == MASTER and array.dtype != torch.float32:
            warnings.warn(
                "torch rounded the fp32 optimizer state to the weights' dtype when it was loaded. "
                "Call optimizer.load_state_dict() after fuse() to keep it whole.",
                stacklevel=1,
            )
        return conformed(array, slot.home, self._layout.state_dtype(slot))

    def _bind(self, slot: Slot, names: tuple[str, ...], entry: Entry) -> Addresses:
        step = self._step_of(entry, names)
        tensors = {"step": step} if self._saves_step else {}
        for key in self._array_keys(slot, names):
            array = self._stored(slot, entry, key)
            if array is None:
                array = empty_as(slot.home, self._layout.state_dtype(slot)).zero_()
            tensors[key] = array
        if tensors:
            entry.update(tensors)
            self._optimizer.state[slot.parameter] = entry
        found = {key: tensor.data_ptr() for key, tensor in tensors.items()}
        states = [found[name] for name in names]
        addresses = (step.data_ptr(), found.get(MASTER, 0), *states, 0, 0, 0)[:5]
        held = [step, *(tensor.data for tensor in tensors.values())]
        self._bound[slot.index] = names, tuple(found), list(found.values()), addresses, held
        return addresses

    def _stage(self, slot: Slot, names: tuple[str, ...], entry: Entry) -> ShardedEntry:
        keys = self._array_keys(slot, names)
        if entry or slot.index in self._placeholders:  # else the memory is still zero
            self._imports.append((slot, entry))
        own = {*keys, "step"} if self._saves_step else set(keys)
        extras = {key: value for key, value in entry.items() if key not in own}
        placeholder = ShardedEntry(self, slot, self._step_of(entry, names), extras)
        self._placeholders[slot.index] = placeholder
        if not self._imports or self._imports[-1][0] is not slot:
            self._optimizer.state[slot.parameter] = placeholder  # type: ignore[assignment]
        return placeholder

    def commit(self) -> None:
        """Collective: moves staged state into the shards. A step is about to change them."""
        self._consolidated = {}
        imports, self._imports = self._imports, []
        if not imports:
            return
        layout = self._layout
        assert layout.transport is not None
        # Until all have come here, one of them may be reading our shards for a checkpoint.
        layout.engine.meet(_C.Operation.LOAD_STATE, layout.stream())
        arena = bytes_of(layout.transport.state)
        for slot, entry in imports:
            bucket = layout.buckets[layout.placements[slot.index].bucket]
            planes = self._planes(slot, arena[bucket.state_offset :])
            for key, plane in planes.items():
                array = self._stored(slot, entry, key)
                for piece in layout.placements[slot.index].pieces:
                    if piece.owner == layout.ranks.rank:
                        part = plane.narrow(0, piece.in_shard, piece.count)
                        if array is None:
                            part.zero_()
                        else:
                            part.copy_(flat(array).narrow(0, piece.in_parameter, piece.count))
            self._optimizer.state[slot.parameter] = self._placeholders[slot.index]  # type: ignore[assignment]

    def forget_if_unused(self, slot: Slot) -> None:
        """Drops state that was created for an update which never came."""
        index = slot.index
        step = self._placeholders[index].step if slot.sharded else self._bound[index][4][0]
        if step.item() == 0:
            self._optimizer.state.pop(slot.parameter, None)
            self._placeholders.pop(index, None)

    def _planes(self, slot: Slot, bucket_state: Tensor) -> dict[str, Tensor]:
        """One owner's arrays for the slot's bucket, from bytes that start with them."""
        size = self._layout.buckets[self._layout.placements[slot.index].bucket].plane_bytes
        dtype = self._layout.state_dtype(slot)
        keys = self._array_keys(slot, slot.state_names or ())
        return {
            key: bucket_state[k * size : (k + 1) * size].view(dtype) for k, key in enumerate(keys)
        }

    def _assemble(self, placeholder: ShardedEntry, bucket_states: list[Tensor]) -> Entry:
        slot = placeholder.slot
        entry: Entry = {"step": placeholder.step.clone()} if self._saves_step else {}
        for key in self._array_keys(slot, slot.state_names or ()):
            entry[key] = empty_as(slot.home, self._layout.state_dtype(slot), "cpu")
        for piece in self._layout.placements[slot.index].pieces:
            for key, plane in self._planes(slot, bucket_states[piece.owner]).items():
                part = flat(entry[key]).narrow(0, piece.in_parameter, piece.count)
                part.copy_(plane.narrow(0, piece.in_shard, piece.count))
        return entry | placeholder.extras

    def require_intact(self) -> None:
        if not self._layout.engine.intact:
            raise TrainingError(
                "an update was interrupted, so the optimizer state is a mix of two steps. Save "
                "between steps, and after an error resume from the last checkpoint."
            )

    def export(self, placeholder: ShardedEntry) -> Entry:
        """The entry as torch.optim would have it, on the CPU."""
        layout, index = self._layout, placeholder.slot.index
        if layout.one_sided:
            assert layout.transport is not None
            self.require_intact()
            offset = layout.buckets[layout.placements[index].bucket].state_offset
            arenas = (bytes_of(layout.transport.state_of(r)) for r in range(layout.ranks.size))
            return self._assemble(placeholder, [arena[offset:] for arena in arenas])
        if index not in self._consolidated:
            raise TrainingError(
                "the optimizer's state is spread over the ranks. Call "
                "optimizer.consolidate_state_dict() on every rank, after this step and before "
                "state_dict(); or pass shard=False to fuse()."
            )
        return dict(self._consolidated[index])

    def consolidate(self) -> None:
        """Collective, where `export` needs it."""
        layout = self._layout
        if layout.one_sided or layout.transport is None or not self._placeholders:
            return
        layout.engine.meet(_C.Operation.SAVE_STATE, layout.stream())
        for bucket in layout.buckets:
            ours = [self._placeholders[i] for i in bucket.parameters if i in self._placeholders]
            states = [torch.empty(0)] * layout.ranks.size
            if ours and (size := bucket.planes * bucket.plane_bytes):
                shard = layout.transport.state.slice(bucket.state_offset, size)
                states = layout.ranks.all_gather(bytes_of(shard))
            for placeholder in ours:
                self._consolidated[placeholder.slot.index] = self._assemble(placeholder, states)

    def drop_placeholders(self) -> None:
        """They refer back to us, which would keep the shards' memory until a garbage collection."""
        self._placeholders.clear()

    def fill_in(self, entries: dict[Any, Any]) -> None:
        """Replaces the placeholders among `entries` with what they stand for."""
        for key, entry in list(entries.items()):
            if isinstance(entry, ShardedEntry):
                entries[key] = self.export(entry)
                if not entries[key]:
                    del entries[key]
