"""Which optimizers the kernel can stand in for or can be split by tensor, and their settings."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.optim import Optimizer

from fastdp import _C, torch_compat
from fastdp.parallel.digest import digest

Group = dict[str, Any]


@dataclass(frozen=True)
class Rule:
    hyperparameters: Callable[[Group], _C.Hyper]
    # The keys in `optimizer.state[p]` of the kernel's arrays, in the kernel's order.
    state_names: Callable[[Group], tuple[str, ...]]
    # Whether `optimizer.state[p]` has a "step".
    saves_step: bool
    # An fp32 vector on the device, if any, with a factor on the rate of each parameter in turn.
    rate_factors: Callable[[Optimizer], Tensor | None] = lambda _: None


_RULES: dict[type[Optimizer], Rule] = {}


def register(optimizer_class: type[Optimizer], rule: Rule) -> None:
    """Its `step` must call torch_compat.LIST_GROUP for each group, and update what that lists."""
    _RULES[optimizer_class] = rule


def _same_maths_as(optimizer: Optimizer, classes: Collection[type]) -> type | None:
    """That one of `classes` whose `step` it runs unchanged, if any."""
    own_class = type(optimizer)
    base = next((ancestor for ancestor in own_class.__mro__ if ancestor in classes), None)
    if base is None or any(group.get("differentiable") for group in optimizer.param_groups):
        return None
    for name in ("step", torch_compat.LIST_GROUP):
        ours, theirs = (getattr(cls, name, None) for cls in (own_class, base))
        if torch_compat.without_step_hooks(ours) is not torch_compat.without_step_hooks(theirs):
            return None
    return None if torch_compat.LIST_GROUP in vars(optimizer) else base


def rule_for(optimizer: Optimizer) -> Rule | None:
    """None if the optimizer's own `step` has to run, as for a subclass that changes the maths."""
    base = _same_maths_as(optimizer, _RULES)
    return _RULES[base] if base else None


# An optimizer with this attribute set vouches that each tensor's update depends on it alone.
VOUCHER = "fastdp_per_tensor"
_PER_TENSOR = {
    getattr(torch.optim, name)
    for name in (
        *("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD"),
        *("Muon", "NAdam", "RAdam", "RMSprop", "Rprop"),
    )
}


def is_torchs_per_tensor(optimizer: Optimizer) -> bool:
    return _same_maths_as(optimizer, _PER_TENSOR) is not None


def _newton_schulz_cost(matrix: Tensor) -> float:
    return matrix.numel() * min(matrix.shape, default=1)


def cost_of_a_tensor(optimizer: Optimizer) -> Callable[[Tensor], float] | None:
    """How the work of its `step` grows with a tensor. None unless it is known to be per tensor."""
    # Not inherited, since a subclass may change the maths.
    vouched = vars(optimizer).get(VOUCHER, vars(type(optimizer)).get(VOUCHER))
    if not (is_torchs_per_tensor(optimizer) if vouched is None else vouched):
        return None
    return _newton_schulz_cost if isinstance(optimizer, torch.optim.Muon) else Tensor.numel


def _comparable(value: Any) -> Any:
    """Numbers as floats, so that 1 equals 1.0. None for what need not be alike on every rank."""
    if isinstance(value, Tensor | numpy.ndarray):
        return _comparable(value.tolist())
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    return float(value) + 0.0 if isinstance(value, Real) else None


def comparable_settings(groups: Sequence[Group]) -> list[tuple[str, int]]:
    """The name of each setting, and a hash of its numbers in all the groups."""
    names = sorted({str(name) for group in groups for name in group} - {"params", "param_names"})
    values = ([_comparable(group.get(name)) for group in groups] for name in names)
    return [(n, digest(v)) for n, v in zip(names, values, strict=True)]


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
