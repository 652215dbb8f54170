"""How the script sees optimizer state that is spread over the ranks.

A placeholder takes a sharded parameter's entry in `optimizer.state`. When the script looks at that
entry, or calls `state_dict()`, a plain copy takes the placeholder's place again. So there is one
rule for loading, resetting and editing: a plain entry is the state, and the next update hands it
to its owners if it has changed.
"""

import sys
import weakref
from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fastdp.parallel.optim.exports import Entry, Export, OutdatedCopies
from fastdp.parallel.plan.layout import Layout
from fastdp.parallel.plan.parameters import ParameterInfo

_DICT_METHODS = (
    *("__getitem__", "__setitem__", "__delitem__", "__contains__", "__iter__", "__len__"),
    *("get", "items", "keys", "values", "pop", "update", "setdefault", "clear", "copy"),
)


class ShardedEntry:
    """Stands in `optimizer.state[p]`. Not a Mapping, so code that walks the state passes it by."""

    def __init__(
        self, state: "ShardedState", info: ParameterInfo, step: Tensor, extras: Entry
    ) -> None:
        self.state = state
        self.info = info
        self.step = step
        self.extras = extras  # keys that the kernel does not use
        # What a script that has kept this object finds in it, once the shards hold something else.
        self.detached: Entry | None = None

    def as_dict(self) -> Entry:
        return self.state.look_at(self) if self.detached is None else self.detached

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.state.current_copy(self) if self.detached is None else self.detached,)

    def __repr__(self) -> str:
        return f"<sharded optimizer state of '{self.info.name}'>"


def _on_plain_entry(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self.as_dict(), name)(*args, **kwargs)


for _name in _DICT_METHODS:
    setattr(ShardedEntry, _name, _on_plain_entry(_name))


class ShardedState(ABC):
    def __init__(self, optimizer: Optimizer, layout: Layout) -> None:
        self._optimizer = weakref.proxy(optimizer)
        self._layout = layout
        # By parameter index.
        self._placeholders: dict[int, ShardedEntry] = {}
        self._exports: dict[int, Export] = {}
        self._followers: dict[int, Entry] = {}
        self._outdated = OutdatedCopies()

    @abstractmethod
    def _own_keys(self, info: ParameterInfo) -> tuple[str, ...] | None:
        """The keys of an entry that are sharded. None stands for all."""

    @abstractmethod
    def _refill(self, placeholder: ShardedEntry, entry: Entry, device: Any = None) -> Entry:
        """Reads the state into `entry`: in place, where its tensors allow that."""

    def _note_script_changes(self) -> None:
        self._outdated.warn_of_writes()
        if self._exports:
            self._take_back_exports()

    def after_update(self) -> None:
        """Brings the entries that the script has kept up to date."""
        followers, self._followers = self._followers, {}
        for index, entry in followers.items():
            placeholder = self._optimizer.state.get(self._layout.parameters[index].parameter)
            if isinstance(placeholder, ShardedEntry):
                self._export(placeholder, self._refill(placeholder, entry), follows=True)

    def _extras(self, info: ParameterInfo, entry: Entry) -> Entry:
        own = self._own_keys(info)
        return {key: value for key, value in entry.items() if own is not None and key not in own}

    def _entry_to_import(self, info: ParameterInfo) -> Entry | None:
        """The plain entry that is to replace the sharded state. None if there is no such."""
        entry: Any = self._optimizer.state.get(info.parameter, {})
        if isinstance(entry, ShardedEntry):
            if entry is self._placeholders.get(info.index) and entry.detached is None:
                return None
            entry = entry.as_dict()
        if info.index in self._placeholders:
            self._detach_if_kept(info.index)
        return entry  # type: ignore[no-any-return]

    def _detach_if_kept(self, index: int) -> None:
        placeholder = self._placeholders[index]
        # The list's reference, the name and the argument.
        if placeholder.detached is None and sys.getrefcount(placeholder) > 3:
            placeholder.detached = self._refill(placeholder, {}, placeholder.info.weight.device)

    def _new_placeholder(self, info: ParameterInfo, entry: Entry, step: Tensor) -> ShardedEntry:
        """For an imported `entry`. If that came from a placeholder, the same one goes on."""
        placeholder = self._placeholders.get(info.index)
        if placeholder is None or placeholder.detached is not entry:
            placeholder = self._placeholders[info.index] = ShardedEntry(self, info, step, {})
        placeholder.step, placeholder.detached = step, None
        placeholder.extras = self._extras(info, entry)
        return placeholder

    def current_copy(self, placeholder: ShardedEntry) -> Entry:
        """The entry as torch.optim would have it."""
        export = self._exports.get(placeholder.info.index)
        return export.entry if export else self._refill(placeholder, {}, "cpu")

    def _export(self, placeholder: ShardedEntry, entry: Entry, follows: bool) -> Entry:
        info, state = placeholder.info, self._optimizer.state
        if state.get(info.parameter) is placeholder:
            state[info.parameter] = entry
        if entry:
            self._exports[info.index] = Export(entry, self._own_keys(info), follows)
        else:  # as for SGD without momentum
            self._placeholders.pop(info.index).detached = entry
        return entry

    def look_at(self, placeholder: ShardedEntry) -> Entry:
        """The plain entry, for `optimizer.state[p][...]`."""
        if export := self._exports.get(placeholder.info.index):
            return export.entry
        entry = self._refill(placeholder, {}, placeholder.info.weight.device)
        return self._export(placeholder, entry, follows=True)

    def export_all(self) -> None:
        """Makes every entry plain, on the CPU."""
        state = self._optimizer.state
        found = [item for item in state.items() if isinstance(item[1], ShardedEntry)]
        unread = [
            entry
            for _, entry in found
            if entry.state is self and entry.detached is None
            if entry.info.index not in self._exports
        ]
        unread.sort(key=lambda e: (self._layout.placements[e.info.index].bucket, e.info.index))
        for placeholder in dict.fromkeys(unread):
            self._export(placeholder, self.current_copy(placeholder), follows=False)
        for parameter, placeholder in found:
            state[parameter] = placeholder.as_dict()
            if not state[parameter]:
                del state[parameter]

    def forget_exports(self) -> None:
        """After a load, which every rank takes in even if it equals what this one has saved."""
        while self._exports:
            index, export = self._exports.popitem()
            self._placeholders[index].detached = export.entry

    def _take_back_exports(self) -> None:
        state = self._optimizer.state
        while self._exports:
            index, export = self._exports.popitem()
            placeholder = self._placeholders[index]
            parameter = placeholder.info.parameter
            if state.get(parameter) is placeholder:  # the script has put it back
                state[parameter] = export.entry
            is_ours = state.get(parameter) is export.entry
            if export.is_unchanged_in(state.get(parameter)):
                placeholder.extras = self._extras(placeholder.info, state[parameter])
                state[parameter] = placeholder
                if not export.follows:
                    self._outdated.add({key: export.entry.get(key) for key in export.keys})
                    continue
            elif is_ours and export.follows:  # out of the count of references, for a moment
                state[parameter] = None
            if is_ours and export.follows and export.is_referenced():
                self._followers[index] = export.entry
            if is_ours and state[parameter] is None:
                state[parameter] = export.entry
            if state.get(parameter) is not placeholder:
                placeholder.detached = export.entry
        self._followers = dict(sorted(self._followers.items()))

    def release(self) -> None:
        """Makes every entry plain for good."""
        self.export_all()
        self.forget_exports()
        for index in self._placeholders:
            self._detach_if_kept(index)
        # They refer back to us, which would keep the shards' memory until a garbage collection.
        self._placeholders.clear()
