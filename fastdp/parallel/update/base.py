"""What fastdp adds to an optimizer that it adopts: the same object, with hooks around its `step`.

Nothing replaces `step`, because schedulers and frameworks keep the one that they found. All that an
update knows of the parameters is in `optimizer.state`, so one can take another's place at any time.
"""

import weakref
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fastdp import _C, torch_compat
from fastdp.errors import TrainingError
from fastdp.parallel.update import masters
from fastdp.parallel.update.device_settings import known_to_host
from fastdp.parallel.update.masters import MASTER, Entry
from fastdp.parallel.update.rules import Group

_UPDATE = "_fastdp_update"
Settings = list[tuple[str, int]]


def update_of(optimizer: Optimizer) -> "Update | None":
    update: Update | None = vars(optimizer).get(_UPDATE)
    # A wrapper may have copied the attributes of the optimizer that it holds.
    return update if update and update.belongs_to(optimizer) else None


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizers_inside(optimizer: Optimizer) -> list[Optimizer]:
    attributes = torch_compat.tree_leaves(list(vars(optimizer).values()))
    return [value for value in attributes if isinstance(value, Optimizer)]


class Update:
    """The optimizer owns this, and frees it, with its state, when the script drops it."""

    # About the latest step.
    is_stepping = was_fused = False
    why_not_fused: str | None = None
    thread: int | None = None  # if it may have left something to `abandon_step`

    def __init__(self, optimizer: Optimizer, master_weights: bool) -> None:
        """Whatever `master_weights` says, a parameter whose state has a master keeps it."""
        self._optimizer = weakref.ref(optimizer)
        self.master_weights = master_weights
        self._replaced: dict[str, Any] = {}
        self._loading: dict[str, Any] = {}
        self._handles = [
            optimizer.register_step_pre_hook(self._before_step),
            torch_compat.prepend_step_post_hook(optimizer, self._after_step),
            optimizer.register_state_dict_pre_hook(self._before_save),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load, prepend=True),
        ]
        self.replace(_UPDATE, self)
        if not hasattr(type(optimizer), "consolidate_state_dict"):
            self.replace("consolidate_state_dict", self.consolidate_state_dict)

    @property
    def optimizer(self) -> Optimizer:
        if (optimizer := self._optimizer()) is None:
            raise TrainingError("this method's optimizer has been freed. Keep a reference to it.")
        return optimizer

    def belongs_to(self, optimizer: Optimizer) -> bool:
        return self._optimizer() is optimizer

    def replace(self, name: str, value: Any) -> None:
        """Sets an attribute of the optimizer until `uninstall`."""
        self._replaced.setdefault(name, vars(self.optimizer).get(name))
        vars(self.optimizer)[name] = value

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def _after_step(self, *_: Any) -> None:
        raise NotImplementedError

    def abandon_step(self) -> None:
        """Cleans up after a `step` that has raised, and so has not run its last hooks."""

    def limits(self) -> Iterator[str]:
        """What the user is told that this optimizer does not get."""
        yield from ()

    def settings(self, groups: list[Group]) -> tuple[list[_C.Hyper], Settings]:
        """What the ranks compare of these groups."""
        raise NotImplementedError

    def summary(self, shared: Collection[int]) -> tuple[list[_C.Hyper], Settings, int]:
        """The settings and the step count that concern the parameters with these ids."""
        groups, count = [], 0
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if id(parameter) in shared:
                    groups.append(known_to_host(group))
                    count += _steps_in(self.optimizer.state.get(parameter))
                    break
        return *self.settings(groups), count

    def has_master(self, parameter: Tensor, entry: Entry) -> bool:
        return parameter.dtype in masters.NARROW_DTYPES and (self.master_weights or MASTER in entry)

    def _holds_masters(self) -> bool:
        entries = self.optimizer.state.values()
        return any(isinstance(entry, dict) and MASTER in entry for entry in entries)

    # Saving and loading

    def consolidate_state_dict(self, to: int | None = None) -> None:
        """As ZeroRedundancyOptimizer's. Without sharding, every rank has all the state already."""

    def _before_save(self, _: Optimizer) -> None:
        masters.watch_distributed_checkpoints()

    def _before_load(self, _: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any] | None:
        self._loading = state_dict
        return None

    def _saved_entries(self, saved: dict[str, Any]) -> Iterator[tuple[Any, Tensor, Entry]]:
        """Each with its key, and the parameter that it is for."""
        keys = chain.from_iterable(group["params"] for group in saved["param_groups"])
        for key, parameter in zip(keys, parameters_of(self.optimizer), strict=False):
            if isinstance(entry := saved["state"].get(key), dict):
                yield key, parameter, entry

    def _after_load(self, optimizer: Optimizer) -> None:
        saved, self._loading = self._loading, {}
        for _, parameter, entry in self._saved_entries(saved):
            self._restore(parameter, entry, optimizer.state[parameter])

    def _restore(self, parameter: Tensor, saved: Entry, loaded: Entry) -> None:
        """Undoes torch's rounding of the state to the dtype of a bf16 or fp16 parameter."""
        if self.has_master(parameter, saved):
            for name in (saved.keys() & loaded.keys()) - {"step"}:
                loaded[name] = masters.unrounded(saved[name], loaded[name], parameter.device)

    def remove(self) -> None:
        """Leaves the state as it is, for another update."""
        self.abandon_step()
        for handle in self._handles:
            handle.remove()
        attributes = vars(self.optimizer)
        for name, original in self._replaced.items():
            attributes.pop(name, None)
            if original is not None:
                attributes[name] = original

    def uninstall(self) -> None:
        """Also gives the state the types and devices that torch's own `step` needs."""
        self.remove()
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                self._convert_for_torch(group, parameter)

    def _convert_for_torch(self, group: Group, parameter: Tensor) -> None:
        if isinstance(entry := self.optimizer.state.get(parameter), dict):
            masters.narrow_state(entry, parameter)


def _steps_in(entry: Any) -> int:
    """0 for a count that could not be read without waiting."""
    step = entry.get("step") if isinstance(entry, dict) else None
    is_at_hand = type(step) is Tensor and step.is_cpu and step.numel() == 1
    return abs(int(step)) if is_at_hand or isinstance(step, int) else 0  # type: ignore[arg-type]
