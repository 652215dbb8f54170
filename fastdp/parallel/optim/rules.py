"""Which optimizers the kernel can stand in for, and how it reads their parameter groups."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from fastdp import _C

Group = dict[str, Any]


@dataclass(frozen=True)
class Rule:
    hyperparameters: Callable[[Group], _C.Hyper]
    # The keys in `optimizer.state[p]` of the kernel's arrays, in the kernel's order.
    state_names: Callable[[Group], tuple[str, ...]]
    # Whether `optimizer.state[p]` has a "step".
    saves_step: bool


_RULES: dict[type[Optimizer], Rule] = {}


def register(optimizer_class: type[Optimizer], rule: Rule) -> None:
    """For exactly that class: a subclass may change the maths."""
    _RULES[optimizer_class] = rule


def rule_for(optimizer: Optimizer) -> Rule | None:
    """None if the optimizer's own `step` has to run."""
    patched = vars(optimizer).get("step")
    # Schedulers wrap `step` only to note the call. Any other wrapper may do anything.
    while hasattr(patched, "_wrapped_by_lr_sched") and patched is not type(optimizer).step:
        patched = getattr(patched, "__wrapped__", object())
    if patched not in (None, type(optimizer).step):
        return None
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return None
    return _RULES.get(type(optimizer))


def common_hyperparameters(group: Group) -> _C.Hyper:
    """The settings that can be compared across ranks for an optimizer that has no rule."""
    numbers: dict[str, Any] = {
        name: float(group[name])
        for name in ("lr", "weight_decay", "momentum", "eps")
        if isinstance(group.get(name), int | float)
    }
    return _C.Hyper(**numbers)


def _sgd(group: Group) -> _C.Hyper:
    return _C.Hyper(
        rule=_C.Rule.SGD,
        lr=float(group["lr"]),
        weight_decay=float(group["weight_decay"]),
        momentum=float(group["momentum"]),
        dampening=float(group["dampening"]),
        nesterov=bool(group["nesterov"]),
        maximize=bool(group["maximize"]),
    )


def _adam(group: Group) -> _C.Hyper:
    return _C.Hyper(
        rule=_C.Rule.ADAM,
        lr=float(group["lr"]),
        weight_decay=float(group["weight_decay"]),
        momentum=float(group["betas"][0]),
        momentum2=float(group["betas"][1]),
        eps=float(group["eps"]),
        maximize=bool(group["maximize"]),
        amsgrad=bool(group["amsgrad"]),
        decoupled=bool(group["decoupled_weight_decay"]),
    )


def _sgd_states(group: Group) -> tuple[str, ...]:
    return ("momentum_buffer",) if group["momentum"] != 0 else ()


def _adam_states(group: Group) -> tuple[str, ...]:
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]


register(torch.optim.SGD, Rule(_sgd, _sgd_states, saves_step=False))
register(torch.optim.Adam, Rule(_adam, _adam_states, saves_step=True))
register(torch.optim.AdamW, Rule(_adam, _adam_states, saves_step=True))
