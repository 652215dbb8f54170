"""Adopts an optimizer in place: the same object, with the kernel behind its `step`.

Nothing replaces `step`, because schedulers and frameworks keep the one that they found. A step hook
passes it a closure instead. That runs the script's own closure and then the kernel, and hides the
parameter groups until `step` returns, so torch's loop over them has nothing left to do.
An optimizer without a kernel runs its own `step`, between the hooks of own_step.py.
"""

import weakref
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastdp import _C, torch_compat
from fastdp.errors import TrainingError
from fastdp.parallel.gradients.reducer import Reducer
from fastdp.parallel.optim import masters
from fastdp.parallel.optim.own_step import OwnStep
from fastdp.parallel.optim.owners import OwnedState
from fastdp.parallel.optim.placeholders import ShardedEntry, ShardedState
from fastdp.parallel.optim.rules import comparable_settings, cost_of_a_tensor, rule_for
from fastdp.parallel.optim.shards import MASTER, require_intact
from fastdp.parallel.optim.state import State
from fastdp.parallel.options import Options
from fastdp.parallel.plan.parameters import OptimizerGroup, ParameterInfo
from fastdp.parallel.plan.watch import Contents

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_adopted: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def is_adopted(optimizer: Optimizer) -> bool:
    return optimizer in _adopted


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class AdoptedOptimizer:
    def __init__(self, number: int, optimizer: Optimizer, options: Options) -> None:
        self.number = number
        self.optimizer = optimizer
        self.rule = rule_for(optimizer)
        self.state: State | None = None  # only if there is a rule
        self.own_step = None if self.rule else OwnStep(optimizer, options.master_weights)
        self.cost = None if self.rule else cost_of_a_tensor(optimizer)
        self.has_masters = self.own_step.has_masters if self.own_step else options.master_weights
        self.in_other_optimizers: list[ParameterInfo] = []
        self.handles: list[Any] = []
        self._cost_if_split = self.cost if options.shard == "all" else None
        self._depth: int | None = None  # of the `step` call whose hooks drive `own_step`
        self._replaced: dict[str, Any] = {}
        self._hidden_groups: list[dict[str, Any]] | None = None
        self._loading: dict[str, Any] = {}

    @property
    def owned(self) -> OwnedState | None:
        return self.own_step.owned if self.own_step else None

    @property
    def _any_state(self) -> ShardedState | None:
        return self.state or self.owned

    def groups(self) -> list[OptimizerGroup]:
        lists = zip(self._parameter_lists(), self._state_names(), strict=True)
        cost = self._cost_if_split
        return [OptimizerGroup(self.number, g, *group, cost) for g, group in enumerate(lists)]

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
        if self.owned:
            return [_C.Hyper(rule=_C.Rule.OWN_STEP)]
        return (
            [rule.hyperparameters(group) for group in self.optimizer.param_groups] if rule else []
        )

    def settings(self) -> list[tuple[str, int]]:
        """What the ranks compare in place of hyperparameters, if there is no rule."""
        return [] if self.rule else comparable_settings(self.optimizer.param_groups)

    def use(self, reducer: Reducer, restore_hooks: Callable[[], None]) -> None:
        """Collective: moves to a new plan."""
        layout = self._layout = reducer.layout
        self._planned_parameters = Contents(self._parameter_lists())
        self._planned_names = self._state_names()
        groups = [
            (group.state_names or (), [layout.by_id[id(p)] for p in group.parameters])
            for group in self.groups()
        ]
        self.infos = [infos for _, infos in groups]  # by group
        infos = list(chain.from_iterable(self.infos))
        self.in_other_optimizers = [i for i in infos if i.averaged and len(i.groups) > 1]
        if self.own_step:
            split, owned = [info for info in infos if info.sharded], None
            if split:
                owned = OwnedState(self.optimizer, self.number, layout, reducer.table, split)
            self.own_step.use(layout, infos, owned, restore_hooks)
        elif self.rule:
            self.state = State(self.optimizer, self.rule.saves_step, layout, reducer.table, groups)
            if (factors := self.rule.rate_factors(self.optimizer)) is not None:
                self.state.updates.use_rates(factors.data_ptr())

    def install(self, step: Callable[["AdoptedOptimizer"], None]) -> None:
        optimizer, self._step = self.optimizer, step
        _adopted.add(optimizer)
        if not hasattr(type(optimizer), "consolidate_state_dict"):
            self.replace("consolidate_state_dict", self.consolidate_state_dict)
        before, after = self._before_own_step, self._after_own_step
        if self.rule:
            before, after = self._before_step, self._show_groups
            self.replace(torch_compat.HANDLES_GRAD_SCALER, False)
        self.handles = [
            optimizer.register_step_pre_hook(before),
            torch_compat.prepend_step_post_hook(optimizer, after),
            optimizer.register_state_dict_pre_hook(self._before_save),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load, prepend=True),
        ]
        if self.own_step:  # the script's hooks must see the model as it is
            self.replace("register_step_pre_hook", self._register_before_ours)

    def _register_before_ours(self, hook: Callable[..., Any]) -> Any:
        handle = type(self.optimizer).register_step_pre_hook(self.optimizer, hook)
        torch_compat.make_last_step_pre_hook(self.optimizer, self.handles[0])
        return handle

    def replace(self, name: str, value: Any) -> None:
        """Sets an attribute of the optimizer until `uninstall`."""
        self._replaced.setdefault(name, vars(self.optimizer).get(name))
        setattr(self.optimizer, name, value)

    @torch_compat.never_compiled
    def _before_step(
        self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        self._show_groups()  # in case Ctrl-C cut the last step short
        closure = closure_in(args, kwargs)

        def closure_then_step() -> Any:
            loss = closure() if closure else None
            self._after_closure()
            return loss

        return _with_closure(args, kwargs, closure_then_step)

    @torch_compat.never_compiled
    def _after_closure(self) -> None:
        with torch.no_grad():
            if self._unscale():
                self._step(self)
        self._hidden_groups, self.optimizer.param_groups = self.optimizer.param_groups, []

    @torch_compat.never_compiled
    def _show_groups(self, *_: Any) -> None:
        if self._hidden_groups is not None:
            self.optimizer.param_groups, self._hidden_groups = self._hidden_groups, None

    @torch_compat.never_compiled
    def _before_own_step(
        self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        own = self.own_step
        assert own is not None
        # The hooks run again if a subclass's `step` calls its parent's.
        depth = torch_compat.steps_in_progress()
        if self._depth is not None and depth > self._depth:
            return None
        self.abandon_step()
        closure, arguments = closure_in(args, kwargs), None
        if closure is None:
            self._step(self)
        elif self._cost_if_split:  # the owners need the gradients first
            with torch.enable_grad():
                arguments = _with_closure(args, kwargs, _only_once(closure()))
            self._step(self)
        else:
            arguments = _with_closure(args, kwargs, lambda: self._outside_own_step(closure))
        if own.is_needed:
            self._depth = depth
            own.begin()
        return arguments

    @torch_compat.never_compiled
    def _outside_own_step(self, closure: Callable[[], Any]) -> Any:
        """L-BFGS changes the weights between the calls of its closure."""
        assert self.own_step is not None
        depth, self._depth = self._depth, None
        self.own_step.end()
        loss = closure()
        with torch.no_grad():
            self._step(self)
        self._depth = depth
        if depth is not None:
            self.own_step.begin()
        return loss

    @torch_compat.never_compiled
    def _after_own_step(self, *_: Any) -> None:
        if self._depth is not None and torch_compat.steps_in_progress() <= self._depth:
            assert self.own_step is not None
            self._depth = None
            self.own_step.end()

    def abandon_step(self) -> None:
        """Gives the parameters back, if an exception has cut the optimizer's own `step` short."""
        if self.own_step:
            self._depth = None
            self.own_step.abandon()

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
        state = self.owned or (None if layout.one_sided else self.state)
        if state and layout.sharded:
            state.export_all()
            if layout.backend.device.type == "cuda":
                # The script's next CUDA call might hold up the copies that others are waiting for.
                layout.engine.barrier(_C.Operation.SAVE_STATE, layout.stream())

    def _before_save(self, _: Optimizer) -> None:
        if state := self._any_state:
            require_intact(self._layout)
            state.export_all()

    def _before_load(self, _: Optimizer, state_dict: dict[str, Any]) -> None:
        self._loading = state_dict

    def _after_load(self, optimizer: Optimizer) -> None:
        """Undoes torch's rounding of the state to the dtype of bf16 and fp16 parameters."""
        if state := self._any_state:
            state.forget_exports()
        saved, self._loading = self._loading, {}
        if not self.has_masters:
            return
        keys = chain.from_iterable(group["params"] for group in saved["param_groups"])
        for key, parameter in zip(keys, parameters_of(optimizer), strict=True):
            if parameter.dtype not in masters.NARROW_DTYPES:
                continue
            for name, value in saved["state"].get(key, {}).items():
                entry = optimizer.state[parameter]
                if name != "step" and name in entry:
                    entry[name] = masters.unrounded(value, entry[name], parameter.device)

    def release_state(self) -> None:
        """Makes every entry plain."""
        self.abandon_step()
        if state := self._any_state:
            state.release()

    def uninstall(self, keeps_methods: bool = False) -> None:
        optimizer = self.optimizer
        self._show_groups()
        _adopted.discard(optimizer)
        del self._step  # or the plan's memory would wait for a garbage collection
        for parameter, entry in list(optimizer.state.items()):
            if isinstance(entry, ShardedEntry):  # only after a failure, in which it was lost
                del optimizer.state[parameter]
        for handle in self.handles:
            handle.remove()
        for name, original in self._replaced.items():
            vars(optimizer).pop(name, None)
            if original is not None:
                setattr(optimizer, name, original)
        if keeps_methods and "consolidate_state_dict" in self._replaced:
            optimizer.consolidate_state_dict = _nothing  # type: ignore[attr-defined]


def closure_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    return closure if callable(closure) else None


def _with_closure(args: tuple[Any, ...], kwargs: dict[str, Any], closure: Any) -> Arguments:
    if len(args) > 1:
        return (args[0], closure, *args[2:]), kwargs
    return args, kwargs | {"closure": closure}


def _only_once(loss: Any) -> Callable[[], Any]:
    losses = [loss]

    def closure() -> Any:
        if not losses:
            raise TrainingError(
                "the optimizer called its closure twice in one step, so it cannot be split by "
                "tensor. Remove fastdp_per_tensor from it."
            )
        return losses.pop()

    return closure


def _nothing() -> None:
    """The state of an optimizer that another has replaced is whole already."""


def convert_state_for_torch(optimizer: Optimizer) -> None:
    """Gives the kernel's state the types and devices that torch's own `step` needs."""
    for group in optimizer.param_groups:
        step_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            entry = optimizer.state.get(parameter, {})
            for name, value in entry.items():
                if not isinstance(value, Tensor):
                    continue
                if name == "step":
                    entry[name] = value.to(parameter.device) if step_on_device else value
                elif value.is_floating_point():
                    dtype = torch.float32 if name == MASTER else parameter.dtype
                    entry[name] = value.to(parameter.device, dtype)
