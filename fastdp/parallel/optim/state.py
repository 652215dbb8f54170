"""One optimizer's state, bound to the kernel.

An unsharded parameter's state is the usual tensors in `optimizer.state`. A sharded one's moves into
the transport's memory at its next update.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastdp import _C
from fastdp.errors import InputError
from fastdp.parallel.optim.exports import Entry
from fastdp.parallel.optim.masters import warn_of_rounded_state
from fastdp.parallel.optim.placeholders import ShardedEntry, ShardedState
from fastdp.parallel.optim.shards import MASTER, StateShards, array_keys
from fastdp.parallel.plan.layout import Layout
from fastdp.parallel.plan.parameters import ParameterInfo
from fastdp.parallel.plan.watch import Addresses, Contents
from fastdp.tensors import conformed, empty_as

# The addresses of the step count, the master and three states; 0 for what is not there.
StateAddresses = tuple[int, ...]
# The names of a group's state, and its parameters.
Group = tuple[tuple[str, ...], Sequence[ParameterInfo]]


class State(ShardedState):
    def __init__(
        self,
        optimizer: Optimizer,
        saves_step: bool,
        layout: Layout,
        table: _C.ParameterTable,
        groups: Sequence[Group],
    ) -> None:
        super().__init__(optimizer, layout)
        self._saves_step = saves_step
        self._shards = StateShards(layout)
        self.groups = groups
        members = [(info.index, g) for g, (_, infos) in enumerate(groups) for info in infos]
        self.updates = _C.UpdateList(table, members)
        # By parameter index. For an unsharded one: its step count, and the tensors of its entry.
        self._steps: dict[int, Tensor] = {}
        self._tensors: dict[int, dict[str, Tensor]] = {}
        self._imports: dict[ParameterInfo, Entry] = {}
        self._watch: tuple[Contents, Addresses, list[Any]] | None = None

    # Updating

    def before_update(self) -> None:
        """Finds out what the script has done to the state."""
        self._shards.forget_fetched()
        self._note_script_changes()
        if self._watch:
            contents, addresses, containers = self._watch
            containers[0] = self._optimizer.state  # which load_state_dict() replaces
            if not contents.changed(containers) and not addresses.changed():
                return
        self._watch = None
        self.updates.forget_state()

    def bind(self, index: int, group: int) -> StateAddresses:
        """Creates the state if need be. Call `commit` before using the addresses."""
        self._watch = None
        info, names = self._layout.parameters[index], self.groups[group][0]
        if (entry := self._entry_to_import(info)) is not None:
            if not info.sharded:
                return self._bind_plain(info, names, entry)
            self._stage(info, names, entry)
        return self._placeholders[index].step.data_ptr(), 0, 0, 0, 0

    def commit(self) -> None:
        """Collective if any entry is to move into the shards."""
        layout, state = self._layout, self._optimizer.state
        imports, self._imports = self._imports, {}
        if imports:
            # Until all have come here, one of them may be reading our shards for a checkpoint.
            layout.engine.barrier(_C.Operation.LOAD_STATE, layout.stream())
        for info, entry in imports.items():
            keys = array_keys(layout, info, info.state_names or ())
            self._shards.write(info, {key: self._stored(info, entry, key) for key in keys})
            state[info.parameter] = self._placeholders[info.index]
        if self._watch is None:
            containers = [state, *(entry for entry in state.values() if isinstance(entry, dict))]
            tensors = [t for bound in self._tensors.values() for t in bound.values()]
            # A tensor can be given other `.data`, so it does not hold its own memory for us.
            self._held = [tensor.data for tensor in tensors]
            self._watch = Contents(containers), Addresses(tensors), containers

    def forget_if_unused(self, info: ParameterInfo) -> None:
        """Drops state that was created for an update which never came."""
        step = self._placeholders[info.index].step if info.sharded else self._steps[info.index]
        if step.item() == 0:
            self._optimizer.state.pop(info.parameter, None)
            self._placeholders.pop(info.index, None)

    def _step_of(self, entry: Entry, names: tuple[str, ...]) -> Tensor:
        """A rule without a "step" only needs to know whether its state has begun."""
        begun = any(entry.get(name) is not None for name in names)
        step = entry.get("step", 0) if self._saves_step else begun
        if isinstance(step, Tensor) and step.is_cpu and step.dtype == torch.float32:
            return step
        return torch.tensor(float(step), dtype=torch.float32, device="cpu")

    def _stored(self, info: ParameterInfo, entry: Entry, key: str) -> Tensor | None:
        """The entry's array in the kernel's form, or None if it has none yet."""
        array = entry.get(key)
        if array is None:
            return None
        if not isinstance(array, Tensor) or array.shape != info.weight.shape:
            raise InputError(
                f"the optimizer's {key} for parameter '{info.name}' is not a tensor of shape "
                f"{tuple(info.weight.shape)}. Load state that was saved from this model."
            )
        if key == MASTER and array.dtype != torch.float32:
            warn_of_rounded_state()
        return conformed(array, info.weight, self._layout.state_dtype(info))

    def _bind_plain(
        self, info: ParameterInfo, names: tuple[str, ...], entry: Entry
    ) -> StateAddresses:
        step = self._step_of(entry, names)
        if self._saves_step and step is not self._steps.get(info.index):
            step = step.clone()  # a loaded one may be shared by several entries
        self._steps[info.index] = step
        tensors = {"step": step} if self._saves_step else {}
        for key in array_keys(self._layout, info, names):
            array = self._stored(info, entry, key)
            if array is None:
                array = empty_as(info.weight, self._layout.state_dtype(info)).zero_()
            tensors[key] = array
        if tensors:
            entry.update(tensors)
            self._optimizer.state[info.parameter] = entry
        self._tensors[info.index] = tensors
        master = tensors[MASTER].data_ptr() if MASTER in tensors else 0
        states = [tensors[name].data_ptr() for name in names]
        return (step.data_ptr(), master, *states, 0, 0, 0)[:5]

    def _own_keys(self, info: ParameterInfo) -> tuple[str, ...]:
        keys = array_keys(self._layout, info, info.state_names or ())
        return ("step", *keys) if self._saves_step else keys

    def _stage(self, info: ParameterInfo, names: tuple[str, ...], entry: Entry) -> None:
        is_zero = not entry and info.index not in self._placeholders
        placeholder = self._new_placeholder(info, entry, self._step_of(entry, names).clone())
        if is_zero:  # as the shards still are
            self._optimizer.state[info.parameter] = placeholder
        else:
            self._imports[info] = entry

    # Showing sharded state to the script

    def _refill(self, placeholder: ShardedEntry, entry: Entry, device: Any = None) -> Entry:
        info, dtype = placeholder.info, self._layout.state_dtype(placeholder.info)
        if self._saves_step:
            step = entry.get("step")
            entry["step"] = step if isinstance(step, Tensor) else torch.zeros((), device="cpu")
            entry["step"].data.copy_(placeholder.step)
        arrays = {}
        with torch.inference_mode(False):
            for key in array_keys(self._layout, info, info.state_names or ()):
                array = self._stored(info, entry, key)
                arrays[key] = empty_as(info.weight, dtype, device) if array is None else array
        self._shards.read(info, arrays)
        entry.update(arrays | placeholder.extras)
        return entry

    def release(self) -> None:
        super().release()
        self._watch = None

    def export_all(self) -> None:
        super().export_all()
        self._shards.forget_fetched()
