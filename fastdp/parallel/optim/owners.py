"""shard="all": the state of an optimizer that runs its own `step`, split by whole tensor.

Each parameter's entry is kept by its owner, outside `optimizer.state`. There every rank, the owner
included, has a placeholder. So the script cannot change an entry while another rank reads it.
"""

import io
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastdp import _C, torch_compat
from fastdp.parallel.optim.exports import Entry
from fastdp.parallel.optim.placeholders import ShardedEntry, ShardedState
from fastdp.parallel.optim.shards import require_intact
from fastdp.parallel.plan.layout import Layout
from fastdp.parallel.plan.parameters import ParameterInfo
from fastdp.tensors import empty_as, tensors_in


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    return torch_compat.tree_map_only(Tensor, function, value)


def _copy_on(device: Any, entry: Entry, step_too: bool = False) -> Entry:
    """As torch loads state: a step count stays on the CPU, unless the optimizer wants it there."""
    with torch.inference_mode(False):
        return {
            key: _map_tensors(lambda t, to=to: t.detach().to(to, copy=True), value)  # type: ignore[misc]
            for key, value in entry.items()
            for to in ["cpu" if key == "step" and not step_too else device]
        }


class _Entries:
    """This rank's entries, as the server's thread reads them for a rank that has taken n steps.

    Our next step cannot begin without that rank. But a GPU's host does not wait for that: it goes
    on, and changes the part of the state that is on the host. So that part is copied after each
    step, and kept until the GPU has got through the next.
    """

    def __init__(self, device: torch.device) -> None:
        self.by_index: dict[int, Entry] = {}
        self.steps = 0
        self._device = device
        self._after_step: dict[int, dict[int, Entry]] = {}
        self._step_ends: deque[tuple[int, torch.cuda.Event]] = deque()

    def step_ended(self) -> None:
        self.steps += 1
        if self._device.type != "cuda":
            self._after_step = {self.steps: self.by_index}
            return
        copied = _map_tensors(lambda t: t.clone() if t.is_cpu else t, self.by_index)
        self._after_step[self.steps] = copied
        self._step_ends.append((self.steps, torch.cuda.current_stream(self._device).record_event()))
        while self._step_ends and self._step_ends[0][1].query():
            self._after_step.pop(self._step_ends.popleft()[0] - 1, None)

    def read(self, index: int, steps: int) -> Entry:
        return _copy_on("cpu", self._after_step[steps][index])


class OwnedState(ShardedState):
    def __init__(
        self,
        optimizer: Optimizer,
        number: int,
        layout: Layout,
        table: _C.ParameterTable,
        infos: Sequence[ParameterInfo],
    ) -> None:
        """Collective."""
        super().__init__(optimizer, layout)
        self.infos = infos
        self._updates = _C.UpdateList(table, [(info.index, 0) for info in infos])
        self._entries = _Entries(layout.backend.device)
        self._name = f"entries of optimizer {number}"
        if server := layout.start_server():
            server.offer(self._name, self._entries.read)
        self._uncounted = torch.zeros((), device="cpu", dtype=torch.float32)
        # The memory from which each of our new weights goes to the replicas.
        self.new_weights: dict[ParameterInfo, Tensor] = {}
        # In this step: our parameters' averaged gradients, and the plain entries of anyone's.
        self._gradients: dict[ParameterInfo, Tensor] = {}
        self._imports: dict[ParameterInfo, Entry] = {}
        self._sends_weights = False

    def _owner(self, info: ParameterInfo) -> int:
        return self._layout.placements[info.index].owner

    def held_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_in(self._entries.by_index))

    # Updating

    def add_updates(
        self, step: _C.Step, irregular: set[int], resolve: Callable[[int], int]
    ) -> list[Tensor]:
        """Changes no state, since the ranks have yet to agree on the step."""
        self._note_script_changes()
        self._gradients, self._imports = {}, {}
        self._updates.forget_state()
        with torch.inference_mode(False):
            updated = self._updates.add_updates(step, False, irregular, resolve, self._bind)
        self._sends_weights = bool(updated)
        loaded = [info.index for info, entry in self._imports.items() if entry]
        setting = "the state that was loaded or edited", zlib.crc32(repr(loaded).encode())
        step.settings = [setting, *step.settings]
        return updated

    def _bind(self, index: int, _: int) -> tuple[int, ...]:
        info = self._layout.parameters[index]
        if (entry := self._entry_to_import(info)) is not None:
            self._imports[info] = entry
        if self._owner(info) != self._layout.ranks.rank:
            return self._uncounted.data_ptr(), 0, 0, 0, 0
        if info not in self.new_weights:
            self.new_weights[info] = empty_as(info.weight)
        # New in each step, because the optimizer may keep it.
        gradient = self._gradients[info] = empty_as(info.weight)
        weight = self.new_weights[info]
        return self._uncounted.data_ptr(), 0, gradient.data_ptr(), weight.data_ptr(), 0

    def _placed(self, info: ParameterInfo, entry: Entry) -> Entry:
        group = self._optimizer.param_groups[info.groups[0].number]
        return _copy_on(info.weight.device, entry, group.get("fused") or group.get("capturable"))

    def begin_step(self) -> dict[ParameterInfo, Tensor]:
        """Puts our entries into `optimizer.state`. Returns the gradients of our parameters."""
        state, entries = self._optimizer.state, self._entries.by_index
        imports, self._imports = self._imports, {}
        for info, entry in imports.items():
            if info in self._gradients:
                entries[info.index] = self._placed(info, entry)
            state[info.parameter] = self._new_placeholder(info, entry, self._uncounted)
        for info in self._gradients:
            state[info.parameter] = entries[info.index]
        return self._gradients

    def end_step(self) -> None:
        state, entries = self._optimizer.state, self._entries.by_index
        for info in self._gradients:
            entries[info.index] = state.get(info.parameter, {})
            state[info.parameter] = self._placeholders[info.index]
        self._gradients = {}
        if self._sends_weights:  # or else no rank could tell that this step has ended here
            self._entries.step_ended()

    # Showing the state to the script

    def _own_keys(self, info: ParameterInfo) -> None:
        return None

    def _fetch(self, info: ParameterInfo) -> Entry:
        """Collective only if no server could start."""
        layout, owner, steps = self._layout, self._owner(info), self._entries.steps
        require_intact(layout)
        if layout.server:
            return layout.server.fetch(owner, self._name, info.index, steps)  # type: ignore[no-any-return]
        layout.engine.barrier(_C.Operation.SAVE_STATE, layout.stream(), info.index)
        ours = self._entries.read(info.index, steps) if owner == layout.ranks.rank else {}
        torch.save(ours, file := io.BytesIO())
        data = layout.ranks.all_gather_bytes(file.getvalue())[owner]
        return torch.load(io.BytesIO(data), weights_only=True)  # type: ignore[no-any-return]

    def _refill(self, placeholder: ShardedEntry, entry: Entry, device: Any = None) -> Entry:
        fetched = self._fetch(placeholder.info)
        device = torch.device(device or placeholder.info.weight.device)
        for key in entry.keys() - fetched.keys():
            del entry[key]
        for key, value in (fetched if device.type == "cpu" else _copy_on(device, fetched)).items():
            old = entry.get(key)
            are_tensors = isinstance(old, Tensor) and isinstance(value, Tensor)
            if are_tensors and (old.shape, old.dtype) == (value.shape, value.dtype):  # type: ignore[union-attr]
                old.data.copy_(value)  # type: ignore[union-attr]
            else:
                entry[key] = value
        return entry

    def release(self) -> None:
        """Also moves the copies to where the optimizer's `step` needs them."""
        super().release()
        if self._layout.backend.device.type == "cpu":
            return
        for info in self.infos:
            if entry := self._optimizer.state.get(info.parameter):
                entry.update(self._placed(info, entry))
