"""Saving and loading, for either kind of sharded update."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastdp.parallel.sharding.model import ShardedModel
from fastdp.parallel.update.base import Update
from fastdp.parallel.update.masters import Entry
from fastdp.parallel.update.rules import Group


class ShardedSaving(Update):
    """Loaded tensors stay as they are in the file, until a step takes this rank's share of them."""

    # It lives for as long as the optimizer does.
    model: ShardedModel
    # The keys of those tensors, by parameter.
    _as_loaded: dict[Tensor, list[str]]

    def attach(self, model: ShardedModel) -> None:
        self.model, self._as_loaded = model, {}
        # The same on every rank, once the plan allows for this optimizer.
        self.number = 0

    def consolidate_state_dict(self, to: int | None = None) -> None:
        """Call on every rank. Rank `to` can then save with no help, until the next step."""
        self.model.consolidate(self.optimizer, to)

    def _before_save(self, optimizer: Optimizer) -> None:
        super()._before_save(optimizer)
        self.model.state.require_readable()

    def _before_load(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Hides the tensors from torch, which would put all of each on the device."""
        super()._before_load(optimizer, state_dict)
        entries, nothing = dict(state_dict["state"]), torch.empty(0, device="cpu")
        self._as_loaded = {}
        for key, parameter, entry in self._saved_entries(state_dict):
            if self.model.shards(parameter):
                keys = [k for k, item in entry.items() if k != "step" and torch.is_tensor(item)]
                entries[key], self._as_loaded[parameter] = (
                    entry | dict.fromkeys(keys, nothing),
                    keys,
                )
        return state_dict | {"state": entries}

    def _restore(self, parameter: Tensor, saved: Entry, loaded: Entry) -> None:
        hidden = {key: saved[key] for key in self._as_loaded.get(parameter, ())}
        super()._restore(parameter, saved | {key: loaded[key] for key in hidden}, loaded)
        loaded.update(hidden)

    def finish_loading(self, parameter: Tensor) -> None:
        """For a parameter that this rank will step whole: does what torch would have done."""
        entry = self.optimizer.state.get(parameter, {})
        dtype = None if self.has_master(parameter, entry) else parameter.dtype
        for key in self._as_loaded.pop(parameter, ()):
            if torch.is_tensor(entry.get(key)):
                entry[key] = entry[key].to(parameter.device, dtype)

    def _convert_for_torch(self, group: Group, parameter: Tensor) -> None:
        self.finish_loading(parameter)
        super()._convert_for_torch(group, parameter)
