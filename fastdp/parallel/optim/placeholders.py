"""How the script sees optimizer state that is spread over the ranks.

A placeholder takes a sharded parameter's entry in `optimizer.state`. When the script looks at that
entry, or calls `state_dict()`, a plain copy takes the placeholder's place again. So there is one
rule for loading, resetting and editing: a plain entry is the state, and the next update hands it
to its owners if it has changed.
"""

import weakref
from abc import ABC, abstractmethod
from typing import Any

import torch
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

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.state.whole_copy(self, "cpu"),)

    def __repr__(self) -> str:
        return f"<sharded optimizer state of '{self.info.name}'>"


def _on_plain_entry(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self.state.look_at(self.info), name)(
        *args, **kwargs
    )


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

    def whole_copy(self, placeholder: ShardedEntry, device: torch.device | str) -> Entry:
        """The entry as torch.optim would have it."""
        return self._refill(placeholder, {}, device)

    def _export(self, placeholder: ShardedEntry, entry: Entry, follows: bool) -> None:
        info = placeholder.info
        self._exports[info.index] = Export(entry, self._own_keys(info), follows)
        if entry:
            self._optimizer.state[info.parameter] = entry
        else:  # as for SGD without momentum
            del self._optimizer.state[info.parameter], self._exports[info.index]
            del self._placeholders[info.index]

    def look_at(self, info: ParameterInfo) -> Entry:
        """The plain entry, for `optimizer.state[p][...]`."""
        entry = self._optimizer.state[info.parameter]
        if isinstance(entry, ShardedEntry):
            entry.state._export(entry, entry.state.whole_copy(entry, info.weight.device), True)
        return self._optimizer.state[info.parameter]  # type: ignore[no-any-return]

    def export_all(self) -> None:
        """Makes every entry plain, on the CPU."""
        sharded = [e for e in self._optimizer.state.values() if isinstance(e, ShardedEntry)]
        sharded.sort(key=lambda e: (self._layout.placements[e.info.index].bucket, e.info.index))
        for placeholder in sharded:
            self._export(placeholder, self.whole_copy(placeholder, "cpu"), follows=False)

    def forget_exports(self) -> None:
        """After a load, which every rank takes in even if it equals what this one has saved."""
        self._exports.clear()

    def _take_back_exports(self) -> None:
        state = self._optimizer.state
        while self._exports:
            index, export = self._exports.popitem()
            placeholder = self._placeholders[index]
            parameter = placeholder.info.parameter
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
        self._followers = dict(sorted(self._followers.items()))

    def release(self) -> None:
        """Makes every entry plain for good."""
        self.export_all()
        # They refer back to us, which would keep the shards' memory until a garbage collection.
        self._placeholders.clear()
