"""Makes one parameter's optimizer state the same on every rank, though not all may have any."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp.errors import InputError
from fastdp.parallel.update.masters import MASTER, Entry
from fastdp.tensors import empty_as


class Form(NamedTuple):
    """Enough to build a tensor on a rank that lacks it."""

    shape: list[int]
    dtype: str
    on_cpu: bool
    value: float | None  # of a counter, which is copied; None for what is averaged


# By key: a Form, or a plain value.
Description = dict[str, Any]


def _form_of(tensor: Tensor, value: float | None) -> Form:
    return Form([*tensor.shape], str(tensor.dtype).removeprefix("torch."), tensor.is_cpu, value)


def from_json(description: Description) -> Description:
    return {key: Form(*v) if isinstance(v, list) else v for key, v in description.items()}


def describe(entry: Entry, name: str) -> Description:
    """Empty until this rank has updated the parameter. The master counts as its weight."""
    if float(entry.get("step", 1)) == 0:
        return {}
    description: Description = {}
    for key, value in entry.items():
        if value is None or key == MASTER:
            continue
        dense = isinstance(value, Tensor) and value.layout == torch.strided
        if dense and value.is_floating_point() and key != "step":
            description[key] = _form_of(value, None)
        elif dense and value.numel() == 1:
            description[key] = _form_of(value, value.item())
        elif isinstance(value, bool | str):
            description[key] = value
        elif isinstance(value, Real):
            description[key] = int(value) if isinstance(value, Integral) else float(value)
        else:
            raise InputError(
                f"the optimizer's {key!r} for parameter '{name}' is a {type(value).__name__} that "
                'cannot be averaged. Pass state="keep" or state="reset" to Averaging.'
            )
    return description


def _steps(description: Description) -> float:
    step = description.get("step", 0)
    return float(step.value or 0) if isinstance(step, Form) else float(step)


def _is_array(value: Any) -> bool:
    return isinstance(value, Form) and value.value is None


def align(
    entry: Entry, parameter: Tensor, name: str, descriptions: Sequence[Description], rank: int
) -> list[tuple[Tensor, int]]:
    """Gives `entry` every rank's keys, and the counters of the rank that has taken most steps.

    Returns the arrays to average, in one order on all ranks, each with the number of ranks that had
    it. On the others it is zero.
    """
    merged: Description = {}
    for description in sorted(descriptions, key=_steps):
        merged |= description
    arrays = []
    for key, form in merged.items():
        holders = [description[key] for description in descriptions if key in description]
        if len({(_is_array(held), *getattr(held, "shape", ())) for held in holders}) > 1:
            raise InputError(
                f"the optimizer's {key!r} for parameter '{name}' has different shapes on different "
                'ranks. Load the same state on every rank, or pass state="keep" to Averaging.'
            )
        if not isinstance(form, Form):
            entry[key] = form
            continue
        if not isinstance(descriptions[rank].get(key), Form):
            entry[key] = _zeros(form, parameter)
        if form.value is None:
            arrays.append((entry[key], len(holders)))
        else:
            entry[key].fill_(form.value)
    return arrays


def _zeros(form: Form, parameter: Tensor) -> Tensor:
    device, dtype = "cpu" if form.on_cpu else parameter.device, getattr(torch, form.dtype)
    if form.shape == [*parameter.shape]:
        return empty_as(parameter, dtype, device).zero_()
    return torch.zeros(form.shape, dtype=dtype, device=device)
