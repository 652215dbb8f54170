"""The fused models of this process, and the process-wide hooks that find their optimizers.

The hooks stay once they are set, since a model may be collected while torch is running them. With
no model open they do nothing.
"""

import atexit
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fastdp import _C, torch_compat
from fastdp.errors import FastdpError
from fastdp.parallel import heap
from fastdp.parallel.peers import log
from fastdp.parallel.update.adoption import keep_masters

Coordinator = Any  # that class imports this module

# In the order of their making, which is the same on every rank.
_open: weakref.WeakValueDictionary[int, Coordinator] = weakref.WeakValueDictionary()
_numbers = itertools.count()
# Those that must see a step even if the script compiles it. The others leave such a step to torch.
_watching_compiled_steps: list[int] = []
# Whatever is in here says that a model will be wrapped, so its optimizer may be loading already.
awaited: set[object] = set()


def register(model: Coordinator) -> Callable[[], object]:
    """Returns the function that takes it off the list again."""
    number = next(_numbers)
    _open[number] = model
    if model.must_see_steps:
        _watching_compiled_steps.append(number)
    watch_optimizers()
    backend = model.backend
    if backend.device.type == "cpu" and model.plan:
        heap.keep_freed_memory()
    finalizer = weakref.finalize(model, _unregister, number, backend.native_device, os.getpid())
    if backend.device.type == "cuda":
        _abandon_gpus_after_a_crash()
    return finalizer


def _unregister(number: int, device: _C.Device, process: int) -> None:
    _open.pop(number, None)
    if number in _watching_compiled_steps:
        _watching_compiled_steps.remove(number)
    if not all_open():
        heap.stop_keeping_freed_memory()
    # A GPU may still hold our last step, which the other ranks need in order to finish theirs.
    if os.getpid() == process:
        try:
            device.finish()
        except FastdpError as error:
            log.error("the last step failed: %s", error)


def all_open() -> list[Coordinator]:
    return list(_open.values())


@functools.cache
def watch_optimizers() -> None:
    # torch.compile traces these two.
    def before_any_step(optimizer: Optimizer, *_: Any) -> None:
        if _watching_compiled_steps or not torch.compiler.is_compiling():
            _before_step(optimizer)
        else:
            _note_compiled_step()

    def after_any_step(optimizer: Optimizer, *_: Any) -> None:
        if _watching_compiled_steps or not torch.compiler.is_compiling():
            _after_step(optimizer)

    register_optimizer_step_pre_hook(before_any_step)
    register_optimizer_step_post_hook(after_any_step)

    # torch has no hook for every optimizer's loading, and most are loaded before they first step.
    load = Optimizer.load_state_dict

    @functools.wraps(load)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        for model in all_open():
            model.before_load(self)
        if _open or awaited:
            keep_masters(self, state_dict)
        load(self, state_dict)

    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]


@torch_compat.called_while_compiling
def _note_compiled_step() -> None:
    for model in all_open():
        model.note_compiled_step()


@torch_compat.never_compiled
def _before_step(optimizer: Optimizer) -> None:
    """The hooks that adoption adds to the optimizer still run in this very step."""
    for model in all_open():
        model.before_step(optimizer)


@torch_compat.never_compiled
def _after_step(optimizer: Optimizer) -> None:
    for model in all_open():
        model.after_step(optimizer)


@functools.cache
def _abandon_gpus_after_a_crash() -> None:
    """Registered after the finalizers, so it runs before them: the others may never come."""

    def abandon() -> None:
        for model in all_open() if hasattr(sys, "last_value") else ():
            if model.plan:
                model.plan.engine.fail("the script ended with an exception")

    atexit.register(abandon)
