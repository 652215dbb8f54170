"""Ties one model, its optimizers and the engine together, and plans again when they change."""

import atexit
import functools
import os
import sys
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastdp import _C
from fastdp.errors import FastdpError, TrainingError
from fastdp.parallel.averaging.averager import Averager
from fastdp.parallel.buffers import BufferSync
from fastdp.parallel.cluster.ranks import Ranks
from fastdp.parallel.cluster.waiting import log
from fastdp.parallel.gradients.hooks import Hooks, in_backward
from fastdp.parallel.gradients.rounds import Rounds
from fastdp.parallel.gradients.sharded_grad import ShardedGrad
from fastdp.parallel.optim import updates
from fastdp.parallel.optim.optimizer import AdoptedOptimizer
from fastdp.parallel.options import Options
from fastdp.parallel.plan import survey
from fastdp.parallel.plan.backend import Backend
from fastdp.parallel.plan.heap import keep_freed_memory
from fastdp.parallel.plan.layout import Layout
from fastdp.tensors import is_dense, overwrite_through

_OVERLAPS = {"none": _C.Overlap.NONE, "reduce": _C.Overlap.REDUCE, "update": _C.Overlap.UPDATE}

_open: "weakref.WeakSet[Coordinator]" = weakref.WeakSet()


def is_fused(parameters: Iterable[Tensor]) -> bool:
    """Whether an open engine averages any of them."""
    taken = {id(slot.parameter) for other in _open for slot in other.layout.averaged}
    return any(id(parameter) in taken for parameter in parameters)


def _drain(device: _C.Device, process: int) -> None:
    """A GPU may still hold our last step, which the other ranks need in order to finish theirs."""
    if os.getpid() == process:
        try:
            device.finish()
        except FastdpError as error:
            log.error("the last step failed: %s", error)


@functools.cache
def _abandon_gpus_after_a_crash() -> None:
    """Registered after the finalizers, so it runs before them: the others may never come."""

    def abandon() -> None:
        for coordinator in _open if hasattr(sys, "last_value") else ():
            coordinator.layout.engine.fail("the script ended with an exception")

    atexit.register(abandon)


class Observer(Protocol):
    """Hears of each forward pass that records gradients."""

    def before_forward(self) -> None: ...
    def after_forward(self, output: Any) -> None: ...


class Coordinator:
    observer: Observer | None = None
    averager: Averager | None = None
    layout: Layout
    rounds: Rounds

    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        device: torch.device,
        options: Options,
        ranks: Ranks,
    ) -> None:
        """Collective."""
        self.module = module
        self.options = options
        self.ranks = ranks
        self.optimizers = [
            AdoptedOptimizer(number, optimizer, options.master_weights)
            for number, optimizer in enumerate(optimizers)
        ]
        self.steps = 0
        self._hooks = Hooks(self)
        self._early: updates.EarlyUpdate | None = None
        self._warned_of_bypass = False

        members = self._survey(device, was_trainable=set())
        if options.averaging:
            self.averager = Averager(module, self.optimizers, device, options, ranks)
        self.backend = Backend(ranks.alone() if self.averager else ranks, device, options)
        self._plan(members, new=[m.parameter for m in members if m.shared])
        self.layout.weights.before_update()  # moves them in
        self._broadcast(survey.shared_buffers(module).values())
        syncs_buffers = options.forward_sync_buffers and self.backend.ranks.size > 1
        self._buffers = BufferSync(ranks.rank) if syncs_buffers else None
        for adopted in self.optimizers:
            adopted.install(self)
        if self.averager:
            self.averager.install()
        _open.add(self)
        self._drain = weakref.finalize(self, _drain, self.backend.native_device, os.getpid())
        if device.type == "cuda":
            _abandon_gpus_after_a_crash()
        elif self.backend.ranks.size > 1:
            keep_freed_memory()
        (self.averager or self).backend.announce()
        self._warn_of_limits(members)

    def _survey(self, device: torch.device, was_trainable: set[int]) -> list[survey.Member]:
        optimizers = [(adopted.optimizer, adopted.rule) for adopted in self.optimizers]
        members = survey.list_members(self.module, optimizers, lambda p: id(p) in was_trainable)
        survey.require_fit(self.module, members, device, self.options, self.ranks)
        return members

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        if self.ranks.size > 1:
            overwrite_through(tensors, self.ranks.broadcast)

    def _plan(self, members: list[survey.Member], new: list[Tensor]) -> None:
        with torch.inference_mode(False):
            for member in members:
                if member.trainable and not is_dense(member.parameter):
                    member.parameter.data = member.parameter.data.contiguous()
            self.layout = Layout(members, self.backend)
            self._broadcast(new)
            self.rounds = Rounds(self.layout)
        self._structure = survey.Structure(self.module)
        self._in_model = {id(p) for p in self.module.parameters()}
        self._attach_hooks()
        for adopted in self.optimizers:
            adopted.use(self.layout)

    def _attach_hooks(self) -> None:
        # A single rank has nothing to do during backward, unless it is to update there.
        if self.backend.ranks.size > 1 or self.options.overlap == "update":
            self._hooks.attach(self.layout)

    def _warn_of_limits(self, members: list[survey.Member]) -> None:
        if self.ranks.rank != 0 or self.ranks.size == 1:
            return
        in_solver = all(hasattr(a.optimizer, "consolidated_by_solver") for a in self.optimizers)
        if self.layout.sharded and not self.layout.one_sided and not in_solver:
            log.warning(
                "optimizer state is sharded: call optimizer.consolidate_state_dict() on every "
                "rank before optimizer.state_dict()"
            )
        if outside := [m.name for m in members if id(m.parameter) not in self._in_model]:
            log.warning(
                "the optimizer's %s is not in the model, so each rank trains its own, as under DDP",
                outside[0],
            )

    def _has_gradients(self) -> bool:
        return any(slot.parameter.grad is not None for slot in self.layout.averaged)

    def require_no_round(self) -> None:
        if self.rounds.active:
            self.layout.engine.fail(
                "an earlier backward() was interrupted after its gradients had begun to leave. "
                "Call close() and fuse() again on every rank."
            )
        self.layout.engine.check()

    def _refresh(self, optimizers: Sequence[AdoptedOptimizer]) -> None:
        """Catches up with changes to the model and to `optimizers`. A new plan is collective."""
        self.require_no_round()
        self._hooks.reset()
        self.backend.follow_torch_threads()
        moved = self.layout.weights.moved()
        if (
            not self._has_same_parameters()
            or self.layout.has_thawed()
            or not all(slot.fits(slot.parameter) for slot in moved)
            or not all(adopted.is_planned() for adopted in optimizers)
        ):
            self._replan()
        elif moved:
            self.layout.weights.follow(moved)
            self._attach_hooks()  # a change of dtype or device, even undone, drops them

    def _has_same_parameters(self) -> bool:
        if not self._structure.changed():
            return True
        current = {id(p) for p in self.module.parameters()}
        if current == self._in_model:
            self._structure = survey.Structure(self.module)
            return True
        for adopted in self.optimizers:
            for group in adopted.optimizer.param_groups:
                for p in group["params"]:
                    if id(p) in self._in_model and id(p) not in current:
                        raise TrainingError(
                            f"parameter '{self.layout.slot_of[id(p)].name}' was replaced or "
                            "removed after fuse(), but the optimizer still has the old one. "
                            "Change weights in place (load_state_dict without assign=True), or "
                            "close(), build a new optimizer and fuse() again. Do not add FSDP."
                        )
        return False

    def _replan(self) -> None:
        old = self.layout
        members = self._survey(self.backend.device, {id(s.parameter) for s in old.averaged})
        self._release()
        new = [m.parameter for m in members if m.shared and id(m.parameter) not in old.slot_of]
        self._plan(members, new)

    def _release(self) -> None:
        """Takes state and gradients out of the transport's memory."""
        for adopted in self.optimizers:
            adopted.release_state()
        self.rounds.release_gradients()

    def before_forward(self, synchronise: bool) -> None:
        """Communicates only for a pass that trains, so that one rank may evaluate alone."""
        if in_backward():  # the whole model is under activation checkpointing
            return
        self.backend.native_device.check()  # a GPU may have failed since the last call
        with_gradients = torch.is_grad_enabled()
        if with_gradients:
            if self.observer:
                self.observer.before_forward()
            self._refresh(self.optimizers if self.options.overlap == "update" else ())
            self.rounds.note_held_gradients()
        if self._buffers and with_gradients and self.module.training:
            self._buffers.before_training(self._structure.buffers(), self.layout, synchronise)
        else:
            self.align_buffers()

    def align_buffers(self) -> None:
        """Local: takes rank 0's buffers as of the last backward pass."""
        if self._buffers:
            self._buffers.before_evaluation()

    def after_forward(self, output: Any, synchronise: bool) -> None:
        # First, so that its hooks on the output, and the callbacks they queue, run before ours.
        if self.observer and not in_backward():
            self.observer.after_forward(output)
        self._hooks.after_forward(output, synchronise)

    @property
    def overlap(self) -> str:
        if self.options.overlap:
            return self.options.overlap
        # Two streams of collectives in one backward pass could interleave differently by rank.
        rivals = any(other is not self and other.ranks.group is self.ranks.group for other in _open)
        return "none" if rivals or self._structure.has_sync_batch_norm else "reduce"

    def begin_round(self) -> None:
        if self.options.overlap != "update":
            self.rounds.begin(_OVERLAPS[self.overlap])
            return
        if self._early:
            self._early.require_stepped()
        if moved := self.layout.weights.moved():
            raise updates.broken_promise(f"'{moved[0].name}' has moved since the forward pass")
        self.layout.weights.before_update()
        self._early = updates.EarlyUpdate(self.optimizers)
        self.rounds.begin(_C.Overlap.UPDATE, self._early.step, self._early.parameters)

    def finish_round(self) -> None:
        self.rounds.finish()
        self._hooks.round_ended()
        if self._early:
            self.layout.weights.after_update()
            self._early.round_ended()
        if self._buffers:
            self._buffers.after_backward(self._structure.buffers(), self.layout)

    def step(self, adopted: AdoptedOptimizer) -> None:
        if in_backward() and self.rounds.active:
            raise TrainingError(
                "optimizer.step() was called during backward(). Call it afterwards; "
                'overlap="update" is the way to update during backward.'
            )
        self._refresh(self.optimizers)
        if self._hooks.unreduced and self._has_gradients():
            self._warn_of_bypass()
            self._average_now()
            self.align_buffers()  # no forward pass may come through the wrapper to do it
        elif self.rounds.has_assigned_gradients():
            self._average_now()
        done = self._early is not None and self._early.confirm(adopted)
        updates.run_step(adopted, self.rounds, skip_averaged=done)
        self.steps += 1

    def end_period(self) -> None:
        """Collective under averaging, and else nothing."""
        if self.averager:
            self._refresh(self.optimizers)
            self.averager.average(self.optimizers)

    def _average_now(self) -> None:
        self.begin_round()
        self.finish_round()

    def _warn_of_bypass(self) -> None:
        if not self._warned_of_bypass and self.backend.ranks.size > 1:
            self._warned_of_bypass = True
            warnings.warn(
                "gradients had not been averaged before optimizer.step(), so it did that itself. "
                "Anything that read or clipped .grad saw this rank's alone. Call the model that "
                "fuse() returned, and run the last forward pass of a step outside no_sync().",
                stacklevel=1,
            )

    def close(self) -> None:
        """Collective unless the transport is one-sided or nothing is sharded or averaged."""
        if self.rounds.active:  # releases the other ranks, and the gradients lent to a GPU
            self.layout.engine.fail("the model was closed after a backward() that was interrupted")
        try:
            if self.averager and any(self.averager.steps):
                self.end_period()
            self._release()
        except FastdpError as error:
            warnings.warn(f"close() could not recover everything: {error}", stacklevel=3)
            for slot in self.layout.averaged:
                if isinstance(slot.parameter.grad, ShardedGrad):
                    slot.parameter.grad = None
        self._hooks.detach()
        self.layout.weights.release()
        for adopted in self.optimizers:
            adopted.uninstall()
        _open.discard(self)
        self._drain()
