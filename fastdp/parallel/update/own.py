"""An optimizer without a kernel runs its own `step`. With masters, it runs it on those.

Between the last hook before `step` and the first after it, each bf16 or fp16 Parameter then has the
contents of an fp32 tensor. It is the same object, so whatever the optimizer knows about it holds.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastdp import _C, torch_compat
from fastdp.parallel.update import masters
from fastdp.parallel.update.base import Settings, Update, optimizers_inside, parameters_of
from fastdp.parallel.update.masters import MASTER, Entry
from fastdp.parallel.update.rules import Group, comparable_settings, is_torchs_per_tensor
from fastdp.tensors import is_plain

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Swap(NamedTuple):
    parameter: Tensor
    weight: Tensor  # has the parameter's own contents meanwhile
    before: Tensor | None  # their value, if the optimizer might write to them through an alias


def why_no_masters(optimizer: Optimizer) -> str | None:
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "it is differentiable"
    # Such as ZeroRedundancyOptimizer, which sends the weights' own memory during its step.
    if optimizers_inside(optimizer):
        return "it wraps another optimizer"
    if callable(getattr(optimizer, "eval", None)):  # as the schedule-free optimizers have
        return "its eval() may mix its state into the weights outside step()"
    return None


class OwnUpdate(Update):
    def __init__(self, optimizer: Optimizer, master_weights: bool) -> None:
        super().__init__(optimizer, master_weights)
        self._is_known = is_torchs_per_tensor(optimizer)
        self._why_no_masters = why_no_masters(optimizer)
        # Otherwise the hooks do nothing that a compiled step would miss.
        self.needs_hooks = master_weights or self._holds_masters()
        self._depth = 0  # of the `step` call whose hooks count
        self._swaps: list[_Swap] = []
        self.replace("register_step_pre_hook", self._register_before_ours)

    def _register_before_ours(self, hook: Callable[..., Any]) -> Any:
        """The script's hooks must see the model as it is."""
        handle = type(self.optimizer).register_step_pre_hook(self.optimizer, hook)
        torch_compat.make_last_step_pre_hook(self.optimizer, self._handles[0])
        return handle

    def has_master(self, parameter: Tensor, entry: Entry) -> bool:
        return self._why_no_masters is None and super().has_master(parameter, entry)

    def limits(self) -> Iterator[str]:
        yield from self._limits_of_masters()
        if not optimizers_inside(self.optimizer):
            yield (
                f"{type(self.optimizer).__name__} runs its own step(), as under DDP. The fused "
                "update needs SGD, Adam, AdamW or a subclass that keeps their step(), without "
                "differentiable=True."
            )

    def _limits_of_masters(self) -> Iterator[str]:
        is_narrow = any(p.dtype in masters.NARROW_DTYPES for p in parameters_of(self.optimizer))
        if is_narrow and self.master_weights and self._why_no_masters:
            name = type(self.optimizer).__name__
            yield f"{name} gets no fp32 masters, because {self._why_no_masters}."

    def settings(self, groups: list[Group]) -> tuple[list[_C.Hyper], Settings]:
        return [], comparable_settings(groups)

    def _restore(self, parameter: Tensor, saved: Entry, loaded: Entry) -> None:
        self.needs_hooks |= MASTER in saved
        super()._restore(parameter, saved, loaded)

    # torch.compile traces these two.
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
        if self.needs_hooks or not torch.compiler.is_compiling():
            return self._enter(args, kwargs)
        return None

    def _after_step(self, *_: Any) -> None:
        if self.needs_hooks or not torch.compiler.is_compiling():
            self._leave()

    @torch_compat.never_compiled
    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        # The hooks run again if a subclass's `step` calls its parent's.
        depth = torch_compat.steps_in_progress()
        if self.is_stepping and depth > self._depth:
            return None
        self.abandon_step()
        self.thread = threading.get_ident()
        self.needs_hooks = self.needs_hooks or self._holds_masters()  # it may be loaded in place
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        ours = self._closure_for(closure) if callable(closure) else None
        self._begin()
        self.is_stepping, self._depth = True, depth
        if ours is None:
            return None
        if len(args) > 1:
            return (args[0], ours, *args[2:]), kwargs
        return args, kwargs | {"closure": ours}

    @torch_compat.never_compiled
    def _leave(self) -> None:
        if self.is_stepping and torch_compat.steps_in_progress() <= self._depth:
            self.is_stepping = False
            self._end()

    def _closure_for(self, closure: Callable[..., Any]) -> Callable[..., Any] | None:
        """What the optimizer gets in place of the script's closure, if anything."""
        if not self._with_masters():
            return None

        @torch_compat.never_compiled
        def on_the_real_weights(*args: Any, **kwargs: Any) -> Any:
            self._swap_back()  # L-BFGS changes the weights between the calls of its closure
            loss = closure(*args, **kwargs)
            self._swap_in_masters()
            self.is_stepping = True
            return loss

        return on_the_real_weights

    def _begin(self) -> None:
        self._swap_in_masters()

    def _end(self) -> None:
        self._swap_back()

    def abandon_step(self) -> None:
        self.is_stepping = False
        self._swap_back()

    def _with_masters(self) -> list[Tensor]:
        if not self.needs_hooks:
            return []
        state = self.optimizer.state
        return [
            p
            for p in dict.fromkeys(parameters_of(self.optimizer))
            if self.has_master(p, state.get(p, {}))
            and is_plain(p)
            and (p.requires_grad or p.grad is not None)
        ]

    def _swap_in_masters(self) -> None:
        for parameter in self._with_masters():
            grad = parameter.grad
            with torch.inference_mode(False), torch.no_grad():
                entry = self.optimizer.state.get(parameter, {})
                other = masters.take_master(entry, parameter.data).detach()
                before = None if self._is_known else parameter.data.clone()
                other.requires_grad_(parameter.requires_grad)
                if grad is not None:
                    with torch.set_grad_enabled(grad.requires_grad):  # as second-order rules need
                        other.grad = grad.float()
            # Unlike a change of `.data` to another dtype, this keeps every wrapper's hooks.
            torch_compat.swap_tensor_contents(parameter, other)
            self._swaps.append(_Swap(parameter, other, before))

    def _swap_back(self) -> None:
        while self._swaps:
            parameter, master, before = self._swaps.pop()
            torch_compat.swap_tensor_contents(parameter, master)
            with torch.inference_mode(False), torch.no_grad():
                self._take_result(parameter, master, before)

    def _take_result(self, parameter: Tensor, master: Tensor, before: Tensor | None) -> None:
        rounded, grad, state = master.to(parameter.dtype), parameter.grad, self.optimizer.state
        if before is not None:  # what the optimizer wrote through an alias of its own wins
            rounded = torch.where(parameter == before, rounded, parameter)
        parameter.data.copy_(rounded)
        if grad is not None or state.get(parameter):
            state[parameter][MASTER] = master.data
        # The script sees what became of the gradient.
        if master.grad is None or grad is None:
            parameter.grad = None if master.grad is None else master.grad.to(parameter.dtype)
        elif not self._is_known:
            grad.data.copy_(master.grad)
