"""Which values a SolverConfig may hold, and which of those are probably mistakes."""

import dataclasses
import numbers
import os
import types
import typing
import unicodedata
from typing import Any

from fastdp.errors import InputError
from fastdp.messages import did_you_mean, printable, quoted, warn
from fastdp.solver.config import forks
from fastdp.solver.config.fields import CHOICES, TRAIN_NET_FIELDS, SolverFields, Unset

_FLOAT32_MAX = 3.4028234663852886e38
_BELOW_ONE = ("momentum", "momentum2", "rms_decay")
_POSITIVE = ("delta", "iter_size", "average_loss", "test_iter")
_ANY_SIGN = ("gamma", "power", "clip_gradients", "random_seed")


class FieldError(InputError):
    """A bad value. The reader of a file uses `field` to add the line."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field

    def __str__(self) -> str:
        return ": ".join(self.args)


def check(config: SolverFields) -> None:
    """Raises FieldError for a bad value, and respells the good ones: "adam" becomes "Adam"."""
    for field in dataclasses.fields(config):
        name = field.name
        setattr(config, name, _checked(name, field.type, getattr(config, name)))
    _check_rule(config)
    _check_schedule(config)
    nets = [name for name in TRAIN_NET_FIELDS if getattr(config, name) is not None]
    if len(nets) > 1:
        raise FieldError(nets[1], f"{nets[0]} already gives the net. Remove one of the two.")


def check_trainable(config: SolverFields) -> None:
    """Also demands what a fragment of a solver file may lack, but training can't do without."""
    check(config)
    if config.lr_policy is None:
        raise InputError(
            f"{_prefix(config)}lr_policy is not set, and has no default. "
            'For a constant rate, add lr_policy: "fixed".'
        )


def warn_of_bad_defaults(config: SolverFields) -> None:
    """Warns of defaults that Caffe accepts in silence and that spoil a run."""

    def unset(name: str) -> bool:
        return isinstance(getattr(config, name), Unset)

    policy = config.lr_policy
    problems = []
    if config.type in ("Adam", "AdamW", "AdaDelta") and unset("momentum"):
        role = "rho" if config.type == "AdaDelta" else "beta1"
        problems.append(
            f"momentum is not set, so {config.type} runs with {role} = 0, not the usual 0.9. "
            "Add momentum: 0.9, or momentum: 0 if you mean it."
        )
    if policy in ("step", "multistep", "exp") and unset("gamma"):
        problems.append(
            f'gamma is not set, so lr_policy "{policy}" sends the rate to 0 at the first drop. '
            "Add gamma, the factor of each drop."
        )
    for name, policies in (("gamma", ("inv", "sigmoid")), ("power", ("inv", "poly"))):
        if policy in policies and unset(name):
            problems.append(f'{name} is not set, so lr_policy "{policy}" is constant. Add {name}.')
    if policy == "multistep" and not config.stepvalue:
        problems.append('lr_policy "multistep" has no stepvalue, so the rate never drops. Add one.')
    if policy not in (None, "multifixed") and unset("base_lr"):
        problems.append("base_lr is not set, so the rate is 0 and nothing is learned. Add base_lr.")
    if config.clip_gradients == 0:
        problems.append("clip_gradients: 0 erases every gradient. To turn clipping off, use -1.")
    for problem in problems:
        warn(_prefix(config) + problem)


def _prefix(config: SolverFields) -> str:
    return f"{printable(config._path)}: " if config._path else ""


def _checked(name: str, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.UnionType):
        first, second = typing.get_args(kind)
        if second is types.NoneType:
            return None if value is None else _checked(name, first, value)
        return _checked(name, second if isinstance(value, list | tuple) else first, value)
    if typing.get_origin(kind) is list:
        items = value if isinstance(value, list | tuple | range) else [value]
        return [_checked(name, typing.get_args(kind)[0], item) for item in items]
    if kind in (int, float):
        return _checked_number(name, kind, value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    kind = typing.get_origin(kind) or kind
    if not isinstance(value, kind):
        raise FieldError(name, f"expected a {kind.__name__}, got {value!r}.")
    return _checked_choice(name, value) if name in CHOICES else value


def _checked_number(name: str, kind: type, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise FieldError(name, f"expected a number, got {value!r}.")
    number = float(value)
    if not abs(number) <= _FLOAT32_MAX:
        raise FieldError(name, f"{value} is out of range. Use a finite number that fits float32.")
    if kind is int and not number.is_integer():
        raise FieldError(name, f"expected a whole number, got {value}.")
    if name in _BELOW_ONE and not 0 <= number < 1:
        raise FieldError(name, f"{value} is out of range. Use a value from 0 to below 1, like 0.9.")
    if name in _POSITIVE and number <= 0:
        raise FieldError(name, f"{value} is out of range. Use a value above 0.")
    if name not in _ANY_SIGN and number < 0:
        raise FieldError(name, f"{value} is out of range. Use 0 or more.")
    return typing.cast(float, value if isinstance(value, Unset) else kind(value))


def _checked_choice(name: str, value: str) -> str:
    choices, wanted = CHOICES[name], unicodedata.normalize("NFKC", value).strip().lower()
    for choice in choices:
        if choice.lower() == wanted:
            return choice
    if wanted in forks.REFUSED_CHOICES.get(name, ()):
        problem = f"{quoted(value)} comes from a fork of Caffe, and fastdp does not implement it."
    else:
        problem = f"unknown value {quoted(value)}.{did_you_mean(value, choices)}"
    raise FieldError(name, f"{problem} Use one of: {', '.join(choices)}.")


def _check_rule(config: SolverFields) -> None:
    if config.type in ("AdaGrad", "RMSProp") and config.momentum:
        raise FieldError("momentum", f"{config.type} has no momentum. Remove the field.")
    if config.type == "AdamW" and config.regularization_type == "L1":
        raise FieldError("regularization_type", 'AdamW has no L1 decay. Use type: "Adam".')
    if config.local_lr_auto and config.larc:
        raise FieldError("larc", "local_lr_auto already gives each tensor a rate. Remove one.")
    if config.local_lr_auto and config.type != "SGD":
        raise FieldError("local_lr_auto", f'LARS needs type: "SGD", not "{config.type}".')
    if config.larc and config.type == "AdamW":
        raise FieldError("larc", 'LARC has no rule for decoupled decay. Use type: "Adam".')


def _check_schedule(config: SolverFields) -> None:
    policy = config.lr_policy
    if policy == "step" and not config.stepsize:
        raise FieldError(
            "stepsize", 'lr_policy "step" needs a stepsize above 0: the iterations between drops.'
        )
    if policy in ("poly", "cosine") and not config.max_iter:
        raise FieldError("max_iter", f'lr_policy "{policy}" needs a max_iter above 0.')
    if policy in ("step", "exp", "inv", "multistep") and config.gamma < 0:
        raise FieldError("gamma", f'{config.gamma} is out of range for "{policy}". Use 0 or more.')
    if policy == "multifixed" and not 0 < len(config.stagelr) == len(config.stageiter):
        raise FieldError(
            "stagelr",
            f'lr_policy "multifixed" needs one stagelr for each stageiter, and at least one; got '
            f"{len(config.stagelr)} and {len(config.stageiter)}.",
        )
    if config.warmup_iter and config.rampup_interval:
        raise FieldError("rampup_interval", "warmup_iter already gives a warm-up. Remove one.")
