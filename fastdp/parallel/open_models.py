"""The fused models of this process, and the process-wide hooks that serve them."""

import atexit
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fastdp import _C, torch_compat
from fastdp.errors import FastdpError
from fastdp.parallel.optim.optimizer import closure_in, is_adopted
from fastdp.parallel.peers import Peers, log
from fastdp.parallel.plan.layout import Layout


class OpenModel(Protocol):
    ranks: Peers

    @property
    def layout(self) -> Layout: ...
    def consider(self, optimizer: Optimizer, has_closure: bool) -> None: ...


# In the order of their making, which is the same on every rank.
_open: "weakref.WeakValueDictionary[int, OpenModel]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(model: OpenModel) -> Callable[[], object]:
    """Returns the function that takes it off the list again."""
    number = next(_numbers)
    _open[number] = model
    _watch_optimizers()
    backend = model.layout.backend
    finalizer = weakref.finalize(model, _unregister, number, backend.native_device, os.getpid())
    if backend.device.type == "cuda":
        _abandon_gpus_after_a_crash()
    return finalizer


def _unregister(number: int, device: _C.Device, process: int) -> None:
    _open.pop(number, None)
    # A GPU may still hold our last step, which the other ranks need in order to finish theirs.
    if os.getpid() == process:
        try:
            device.finish()
        except FastdpError as error:
            log.error("the last step failed: %s", error)


def is_open(model: OpenModel) -> bool:
    return model in _open.values()


def is_fused(parameters: Iterable[Tensor]) -> bool:
    """Whether an open model averages any of them."""
    taken = {id(info.parameter) for model in _open.values() for info in model.layout.averaged}
    return any(id(parameter) in taken for parameter in parameters)


def shares_its_group(model: OpenModel) -> bool:
    others = (other for other in _open.values() if other is not model)
    return any(other.ranks.group is model.ranks.group for other in others)


@functools.cache
def _watch_optimizers() -> None:
    def before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        # torch.compile traces this hook, and must find nothing to do for other optimizers.
        if not torch.compiler.is_compiling() and not is_adopted(optimizer):
            _offer_to_models(optimizer, closure_in(args, kwargs) is not None)

    register_optimizer_step_pre_hook(before_any_step)


@torch_compat.never_compiled
def _offer_to_models(optimizer: Optimizer, has_closure: bool) -> None:
    """The hooks that adoption adds to the optimizer still run in this very step."""
    for model in list(_open.values()):
        if not is_adopted(optimizer):
            model.consider(optimizer, has_closure)


@functools.cache
def _abandon_gpus_after_a_crash() -> None:
    """Registered after the finalizers, so it runs before them: the others may never come."""

    def abandon() -> None:
        for model in _open.values() if hasattr(sys, "last_value") else ():
            model.layout.engine.fail("the script ended with an exception")

    atexit.register(abandon)
