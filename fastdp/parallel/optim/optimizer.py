"""Adopts an optimizer in place: the same object, with the kernel behind its `step`.

Nothing replaces `step`, because schedulers and frameworks keep the one that they found. A step hook
passes it a closure instead. That runs the script's own closure and then the kernel, and hides the
parameter groups until `step` returns, so torch's loop over them has nothing left to do.
"""

import weakref
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastdp import _C, torch_compat
from fastdp.parallel.gradients.reducer import Reducer
from fastdp.parallel.optim.rules import comparable_settings, rule_for
from fastdp.parallel.optim.shards import MASTER, require_intact
from fastdp.parallel.optim.state import ShardedEntry, State
from fastdp.parallel.plan.parameters import OptimizerGroup, ParameterInfo
from fastdp.parallel.plan.watch import Contents

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_adopted: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def is_adopted(optimizer: Optimizer) -> bool:
    return optimizer in _adopted


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class AdoptedOptimizer:
    def __init__(self, number: int, optimizer: Optimizer, master_weights: bool) -> None:
        self.number = number
        self.optimizer = optimizer
        self.rule = rule_for(optimizer)
        self.state: State | None = None  # only if there is a rule
        self.in_other_optimizers: list[ParameterInfo] = []
        self.handles: list[Any] = []
        self._master_weights = master_weights
        self._replaced: dict[str, Any] = {}
        self._hidden_groups: list[dict[str, Any]] | None = None
        self._loading: dict[str, Any] = {}

    def groups(self) -> list[OptimizerGroup]:
        lists = zip(self._parameter_lists(), self._state_names(), strict=True)
        return [OptimizerGroup(self.number, g, *group) for g, group in enumerate(lists)]

    def _parameter_lists(self) -> list[Any]:
        return [group["params"] for group in self.optimizer.param_groups]

    def _state_names(self) -> list[tuple[str, ...] | None]:
        rule = self.rule
        return [rule.state_names(group) if rule else None for group in self.optimizer.param_groups]

    def is_planned(self) -> bool:
        """False after a change, such as a new group, that needs a new plan."""
        same_parameters = not self._planned_parameters.changed(self._parameter_lists())
        return same_parameters and self._state_names() == self._planned_names

    def hyperparameters(self) -> list[_C.Hyper]:
        rule = self.rule
        return (
            [rule.hyperparameters(group) for group in self.optimizer.param_groups] if rule else []
        )

    def settings(self) -> list[tuple[str, int]]:
        """What the ranks compare in place of hyperparameters, if there is no rule."""
        return [] if self.rule else comparable_settings(self.optimizer.param_groups)

    def use(self, reducer: Reducer) -> None:
        """Moves to a new plan."""
        layout = self._layout = reducer.layout
        self._planned_parameters = Contents(self._parameter_lists())
        self._planned_names = self._state_names()
        groups = [
            (group.state_names or (), [layout.by_id[id(p)] for p in group.parameters])
            for group in self.groups()
        ]
        infos = chain.from_iterable(infos for _, infos in groups)
        self.in_other_optimizers = [i for i in infos if i.averaged and len(i.groups) > 1]
        if self.rule:
            self.state = State(self.optimizer, self.rule.saves_step, layout, reducer.table, groups)

    def install(self, step: Callable[["AdoptedOptimizer"], None]) -> None:
        optimizer, self._step = self.optimizer, step
        _adopted.add(optimizer)
        if not hasattr(type(optimizer), "consolidate_state_dict"):
            self.replace("consolidate_state_dict", self.consolidate_state_dict)
        self.handles = [optimizer.register_step_pre_hook(self._before_step)]
        if self.rule is None:
            return
        self.replace(torch_compat.HANDLES_GRAD_SCALER, False)
        self.handles += [
            torch_compat.prepend_step_post_hook(optimizer, self._show_groups),
            optimizer.register_state_dict_pre_hook(self._before_save),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load, prepend=True),
        ]

    def replace(self, name: str, value: Any) -> None:
        """Sets an attribute of the optimizer until `uninstall`."""
        self._replaced.setdefault(name, vars(self.optimizer).get(name))
        setattr(self.optimizer, name, value)

    @torch_compat.never_compiled
    def _before_step(
        self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        self._show_groups()  # in case Ctrl-C cut the last step short
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if self.rule is None and not callable(closure):
            self._step(self)
            return None

        def closure_then_step() -> Any:
            loss = closure() if closure else None
            self._after_closure()
            return loss

        if len(args) > 1:
            return (args[0], closure_then_step, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_then_step}

    @torch_compat.never_compiled
    def _after_closure(self) -> None:
        with torch.no_grad():
            if self.rule is None or self._unscale():
                self._step(self)
        if self.rule:
            self._hidden_groups, self.optimizer.param_groups = self.optimizer.param_groups, []

    @torch_compat.never_compiled
    def _show_groups(self, *_: Any) -> None:
        if self._hidden_groups is not None:
            self.optimizer.param_groups, self._hidden_groups = self._hidden_groups, None

    def _unscale(self) -> bool:
        """False if the step must be skipped.

        A GradScaler leaves this to a `fused=True` optimizer that it met before it was adopted.
        """
        found_inf, scale = map(vars(self.optimizer).get, ("found_inf", "grad_scale"))
        if found_inf is not None and found_inf.item():
            return False
        if scale is not None:
            for parameter in parameters_of(self.optimizer):
                if parameter.grad is not None:
                    parameter.grad.div_(scale.to(parameter.device))
        return True

    def consolidate_state_dict(self) -> None:
        """Call on every rank, to make `state_dict()` local on each until the next step."""
        layout = self._layout
        if self.state and layout.sharded and not layout.one_sided:
            self.state.export_all()
            if layout.backend.device.type == "cuda":
                # The script's next CUDA call might hold up the copies that others are waiting for.
                layout.engine.barrier(_C.Operation.SAVE_STATE, layout.stream())

    def _before_save(self, _: Optimizer) -> None:
        assert self.state is not None
        require_intact(self._layout)
        self.state.export_all()

    def _before_load(self, _: Optimizer, state_dict: dict[str, Any]) -> None:
        self._loading = state_dict

    def _after_load(self, optimizer: Optimizer) -> None:
        """Undoes torch's rounding of the state to the dtype of bf16 and fp16 parameters."""
        assert self.state is not None
        self.state.forget_exports()
        saved, self._loading = self._loading, {}
        if not self._master_weights:
            return
        keys = chain.from_iterable(group["params"] for group in saved["param_groups"])
        for key, parameter in zip(keys, parameters_of(optimizer), strict=True):
            for name, value in saved["state"].get(key, {}).items():
                precise = isinstance(value, Tensor) and value.dtype == torch.float32
                if precise and name != "step" and parameter.dtype != torch.float32:
                    optimizer.state[parameter][name] = value.to(parameter.device, copy=True)

    def release_state(self) -> None:
        """Makes every entry plain."""
        if self.state:
            self.state.release()

    def uninstall(self, keeps_methods: bool = False) -> None:
        optimizer = self.optimizer
        self._show_groups()
        _adopted.discard(optimizer)
        del self._step  # or the plan's memory would wait for a garbage collection
        for handle in self.handles:
            handle.remove()
        for name, original in self._replaced.items():
            vars(optimizer).pop(name, None)
            if original is not None:
                setattr(optimizer, name, original)
        if keeps_methods and "consolidate_state_dict" in self._replaced:
            optimizer.consolidate_state_dict = _nothing  # type: ignore[attr-defined]


def _nothing() -> None:
    """The state of an optimizer that another has replaced is whole already."""


def convert_state_for_torch(optimizer: Optimizer) -> None:
    """Gives the kernel's state the types and devices that torch's own `step` needs."""
    for group in optimizer.param_groups:
        step_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            entry = optimizer.state.get(parameter, {})
            if isinstance(entry, ShardedEntry):  # lost in a failure
                del optimizer.state[parameter]
                continue
            for name, value in entry.items():
                if not isinstance(value, Tensor):
                    continue
                if name == "step":
                    entry[name] = value.to(parameter.device) if step_on_device else value
                elif value.is_floating_point():
                    dtype = torch.float32 if name == MASTER else parameter.dtype
                    entry[name] = value.to(parameter.device, dtype)
