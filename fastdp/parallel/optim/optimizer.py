"""Adopts an optimizer in place: the same object, with the kernel behind its `step`."""

import functools
from collections.abc import Callable
from itertools import chain
from types import MethodType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastdp import _C
from fastdp.parallel.optim.rules import common_hyperparameters, rule_for
from fastdp.parallel.optim.state import MASTER, ShardedEntry, State
from fastdp.parallel.plan.layout import Layout

Closure = Callable[[], Any]


class Stepper(Protocol):
    def step(self, adopted: "AdoptedOptimizer") -> None: ...


class AdoptedOptimizer:
    state: State  # only if there is a rule

    def __init__(self, number: int, optimizer: Optimizer, master_weights: bool) -> None:
        self.number = number
        self.optimizer = optimizer
        self.rule = rule_for(optimizer)
        self._master_weights = master_weights
        self.handles: list[Any] = []
        self._replaced: dict[str, Any] = {}
        self._loading: dict[str, Any] = {}

    def _grouping(self) -> list[tuple[tuple[str, ...], list[int]]]:
        return [
            (self.rule.state_names(group) if self.rule else (), list(map(id, group["params"])))
            for group in self.optimizer.param_groups
        ]

    def is_planned(self) -> bool:
        """False after a change, such as a new group, that needs a new plan."""
        return self._grouping() == self._planned

    def hyperparameters(self) -> list[_C.Hyper]:
        read = self.rule.hyperparameters if self.rule else common_hyperparameters
        return [read(group) for group in self.optimizer.param_groups]

    def use(self, layout: Layout) -> None:
        self._planned = self._grouping()
        # What the kernel updates: for each group, the names of its states, and its parameters.
        self.groups = [
            (names, [layout.slot_of[i] for i in ids]) for names, ids in self._planned if self.rule
        ]
        if self.rule:
            self.state = State(self.optimizer, self.rule.saves_step, layout)

    def install(self, stepper: Stepper) -> None:
        optimizer = self.optimizer
        self.replace("consolidate_state_dict", self.consolidate_state_dict)
        if self.rule is None:
            hook = functools.partial(self._before_own_step, stepper)
            self.handles = [optimizer.register_step_pre_hook(hook)]
            return
        self.replace("step", self._fused_step(stepper))
        # With this set, GradScaler would leave unscaling and skipping to torch's fused kernel.
        self.replace("_step_supports_amp_scaling", False)
        self.handles = [
            optimizer.register_state_dict_post_hook(self._after_save, prepend=True),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load, prepend=True),
        ]

    def replace(self, name: str, value: Any) -> None:
        """Sets an attribute of the optimizer until `uninstall`."""
        self._replaced.setdefault(name, vars(self.optimizer).get(name))
        setattr(self.optimizer, name, value)

    def _fused_step(self, stepper: Stepper) -> MethodType:
        def step(optimizer: Any, closure: Closure | None = None) -> Any:
            optimizer._opt_called = True  # what a scheduler's wrapper around `step` would note
            loss = None
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            stepper.step(self)
            return loss

        hooked = torch.compiler.disable(Optimizer.profile_hook_step(step))
        hooked._wrapped_by_lr_sched = True  # so no scheduler wraps it, or warns that it is not
        return MethodType(hooked, self.optimizer)

    @torch._disable_dynamo
    def _before_own_step(
        self, stepper: Stepper, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            stepper.step(self)
            return None

        def closure_then_check() -> Any:
            loss = closure()
            stepper.step(self)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_check, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_then_check}

    def consolidate_state_dict(self) -> None:
        """Call on every rank to let any of them call `state_dict()` before the next step."""
        if self.rule:
            self.state.consolidate()

    def _after_save(self, _: Optimizer, state_dict: dict[str, Any]) -> None:
        self.state.require_intact()
        self.state.fill_in(state_dict["state"])

    def _before_load(self, _: Optimizer, state_dict: dict[str, Any]) -> None:
        self._loading = state_dict

    def _after_load(self, optimizer: Optimizer) -> None:
        """Undoes torch's rounding of the state to the dtype of bf16 and fp16 parameters."""
        saved, self._loading = self._loading, {}
        if not self._master_weights:
            return
        keys = chain.from_iterable(group["params"] for group in saved["param_groups"])
        parameters = chain.from_iterable(group["params"] for group in optimizer.param_groups)
        for key, parameter in zip(keys, parameters, strict=True):
            for name, value in saved["state"].get(key, {}).items():
                precise = isinstance(value, Tensor) and value.dtype == torch.float32
                if precise and name != "step" and parameter.dtype != torch.float32:
                    optimizer.state[parameter][name] = value.to(parameter.device, copy=True)

    def release_state(self) -> None:
        """Makes every entry plain. Collective unless the transport is one-sided."""
        if self.rule:
            self.state.consolidate()
            self.state.fill_in(self.optimizer.state)
            self.state.drop_placeholders()

    def uninstall(self) -> None:
        """Leaves the optimizer as torch's own `step` needs it."""
        optimizer = self.optimizer
        for handle in self.handles:
            handle.remove()
        for name, original in self._replaced.items():
            vars(optimizer).pop(name, None)
            if original is not None:
                setattr(optimizer, name, original)
        if self.rule is None:
            return
        if self._replaced["step"] is None:  # a scheduler made since then expects its mark
            optimizer.step = _marked_for_schedulers(optimizer)  # type: ignore[method-assign]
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


def _marked_for_schedulers(optimizer: Optimizer) -> MethodType:
    own_step = type(optimizer).step

    @functools.wraps(own_step)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._opt_called = True
        return own_step(self, *args, **kwargs)

    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    return MethodType(step, optimizer)
