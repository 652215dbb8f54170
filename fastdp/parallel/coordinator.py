"""What happens around one model's forward pass, backward pass and optimizer step."""

import dataclasses
import warnings
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastdp import _C, torch_compat
from fastdp.errors import FastdpError, TrainingError
from fastdp.parallel import open_models
from fastdp.parallel.averaging.allreduce import Allreduce
from fastdp.parallel.averaging.averager import Averager
from fastdp.parallel.buffers import BufferSync
from fastdp.parallel.gradients.hooks import BackwardHooks
from fastdp.parallel.gradients.reducer import Reducer
from fastdp.parallel.gradients.sharded_grad import ShardedGrad, whole
from fastdp.parallel.optim.optimizer import AdoptedOptimizer
from fastdp.parallel.optim.step import EarlyUpdate, broken_promise, run_step
from fastdp.parallel.options import Options
from fastdp.parallel.peers import Peers
from fastdp.parallel.plan.backend import Backend
from fastdp.parallel.plan.heap import keep_freed_memory
from fastdp.parallel.plan.layout import Layout
from fastdp.parallel.plan.parameters import ParameterInfo, shared_buffers, shared_parameters
from fastdp.parallel.plan.replicas import ReplicaCheck
from fastdp.parallel.planner import Planner

# Enough that accumulation before the first step seldom looks like a script without an optimizer.
_PASSES_BEFORE_NO_OPTIMIZER = 64


class Observer(Protocol):
    """Hears of each forward pass that records gradients."""

    def before_forward(self) -> None: ...
    def after_forward(self, output: Any) -> None: ...


class Coordinator:
    observer: Observer | None = None
    averager: Averager | None = None

    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        device: torch.device,
        options: Options,
        ranks: Peers,
    ) -> None:
        """Collective."""
        self.module = module
        self.options = options
        self.ranks = ranks
        self.steps = self.fused_steps = self._reductions = 0
        # Inside join(), once a rank has run out of inputs: steps are local, and nothing is sharded.
        self.is_uneven = False
        self.gradient_scale = 1.0
        # The optimizers that took their first step then, and for each of them in turn what brings
        # the ranks' states together, once it steps on all of them.
        self.first_stepped_in_join: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.before_adoption: list[Callable[[Optimizer], None]] = []
        # A static graph may give a weight two gradients in a pass, as it may under DDP.
        self._may_repeat_gradients = options.static_graph
        self._hooks = BackwardHooks(self)
        self._replicas = ReplicaCheck(device)
        self._early: EarlyUpdate | None = None
        self._side_layout: Layout | None = None
        self._exact_allreduce: Allreduce | None = None

        hookable = list(filter(torch_compat.has_step_hooks, optimizers))
        self.planner = planner = Planner(module, hookable, device, options, ranks, self._hooks)
        self.backend = planner.backend
        if options.averaging:
            self.averager = Averager(module, device, options, ranks)
        if options.init_sync:
            buffers = shared_buffers(module) if options.init_sync_buffers else {}
            planner.broadcast([*shared_parameters(module).values(), *buffers.values()])
        planner.weights.before_update()  # moves them into the transport's memory
        self.buffers = None
        if options.forward_sync_buffers and self.backend.ranks.size > 1:
            self.buffers = BufferSync(module, device, ranks.rank)
            planner.on_new_structure = self.buffers.find_buffers
        for adopted in planner.optimizers:
            self._install(adopted)
        self._unregister = open_models.register(self)
        if device.type == "cpu" and self.backend.ranks.size > 1:
            keep_freed_memory()
        (self.averager or self).backend.announce()
        planner.announce_limits()
        for optimizer in optimizers:
            if optimizer not in hookable:
                planner.notices.wrapper(optimizer)

    @property
    def layout(self) -> Layout:
        return self.planner.layout

    @property
    def reducer(self) -> Reducer:
        return self.planner.reducer

    @property
    def optimizers(self) -> list[AdoptedOptimizer]:
        return self.planner.optimizers

    @property
    def overlap(self) -> str:
        return self.options.overlap or ("reduce" if self.sends_during_backward else "none")

    @property
    def sends_during_backward(self) -> bool:
        if self.options.overlap not in (None, "forward"):
            return self.options.overlap != "none"
        if self._may_repeat_gradients:
            return False
        # Two streams of collectives in one backward pass could interleave differently by rank.
        return not (self.planner.has_sync_batch_norm or open_models.shares_its_group(self))

    def consider(self, optimizer: Optimizer, has_closure: bool) -> None:
        """Adopts an optimizer that is about to step, if it is this model's."""
        if not self.planner.would_adopt(optimizer, has_closure):
            return
        if self.is_uneven:
            self.first_stepped_in_join.add(optimizer)
            return
        self.require_idle()
        if self._early:
            self._early.require_stepped("another optimizer came between backward() and step()")
        if self.before_adoption:
            self.before_adoption.pop()(optimizer)
        if adopted := self.planner.adopt(optimizer):
            self._install(adopted)

    def compress(self, compress: str | None) -> None:
        """Collective: changes that option."""
        options = dataclasses.replace(self.options, compress=compress)
        if options == self.options:
            return
        self.require_idle()
        if self._early:
            self._early.require_stepped("a comm hook came between backward() and step()")
        self.planner.replan_with(options)
        self.options = options

    def _install(self, adopted: AdoptedOptimizer) -> None:
        adopted.install(self.step)
        if self.averager:
            self.averager.install(adopted)

    def require_idle(self) -> None:
        engine = self.layout.engine
        if engine.in_backward:
            engine.fail(
                "an earlier backward() was interrupted after its gradients had begun to leave. "
                "Call close() and fuse() again on every rank."
            )
        engine.check()

    def _refresh(self, optimizers: Sequence[AdoptedOptimizer]) -> None:
        self.require_idle()
        self._hooks.reset()
        self.backend.follow_torch_threads()
        self.planner.refresh(optimizers, self.is_uneven)

    def before_forward(self, synchronise: bool, is_compiled: bool) -> None:
        """Communicates only for a pass that trains, so that one rank may evaluate alone."""
        if torch_compat.in_backward():  # the whole model is under activation checkpointing
            return
        for adopted in self.optimizers:
            adopted.abandon_step()
        self.backend.native_device.check()  # a GPU may have failed since the last call
        if self.planner.pending and (is_compiled or self.planner.has_compiled_part):
            self.planner.notices.compiled_forward_waits()
            self.planner.wait_for_weights()
        with_gradients = torch.is_grad_enabled()
        if with_gradients:
            if self.observer:
                self.observer.before_forward()
            self._refresh(self.optimizers if self.options.overlap == "update" else ())
        if self.buffers and self.buffers.is_enabled and with_gradients and self.module.training:
            self.buffers.before_training(self._buffer_layout(), synchronise)
        else:
            self.align_buffers()

    def _buffer_layout(self) -> Layout:
        """Buffers are needed at once, so they must not queue behind weights that are pending."""
        if self.planner.pending is None or not (self.buffers and self.buffers.has_any()):
            return self.layout
        if self._side_layout is None:
            backend = Backend(self.ranks, self.backend.device, self.options, "buffers")
            self._side_layout = Layout([], backend, may_shard=False)
        return self._side_layout

    def align_buffers(self) -> None:
        """Local: takes rank 0's buffers as of the last backward pass."""
        if self.buffers:
            self.buffers.before_evaluation()

    def after_forward(self, output: Any, synchronise: bool) -> None:
        # First, so that its hooks on the output, and the callbacks they queue, run before ours.
        if self.observer and not torch_compat.in_backward():
            self.observer.after_forward(output)
        self.expect_backward(output, synchronise)

    def expect_backward(self, output: Any, synchronise: bool) -> None:
        self._hooks.after_forward(output, synchronise, self.planner.weights.any_trainable())

    def begin_reduction(self) -> None:
        self.planner.wait_for_weights()
        if self.options.overlap != "update" or self.is_uneven:
            overlap = _C.Overlap.REDUCE if self.sends_during_backward else _C.Overlap.NONE
            self.reducer.begin(overlap, _C.Step())
            return
        if self._early:
            self._early.require_stepped(
                "a second backward() came before optimizer.step(). Accumulate under no_sync()"
            )
        weights = self.planner.weights
        if moved := weights.moved():
            raise broken_promise(f"'{moved[0].name}' has moved since the forward pass")
        weights.before_update()
        self._early = EarlyUpdate(self.optimizers, self.reducer)
        self.reducer.begin(_C.Overlap.UPDATE, self._early.step)

    def finish_reduction(self) -> None:
        self.reducer.finish(self.buffers.take_snapshot() if self.buffers else None)
        self._hooks.reduction_ended()
        if self._early and self._early.reduction_ended():
            self.planner.weights.after_update()
        if self.gradient_scale != 1:
            grads = (info.parameter.grad for info in self.layout.averaged)
            torch_compat.foreach_mul_([g.data for g in grads if g is not None], self.gradient_scale)
        if self._may_repeat_gradients and not self._reductions:
            self._may_repeat_gradients = self.layout.engine.had_second_gradient
        self._reductions += 1
        if self._reductions == _PASSES_BEFORE_NO_OPTIMIZER and not self.optimizers:
            self.planner.notices.no_optimizer(self._reductions)

    def average_now(self) -> None:
        """A reduction outside backward, of whatever is in `.grad`."""
        self.planner.wait_for_weights()
        self.reducer.begin(_C.Overlap.NONE, _C.Step())
        self.finish_reduction()

    def step(self, adopted: AdoptedOptimizer) -> None:
        if torch_compat.in_backward() and self.layout.engine.in_backward:
            raise TrainingError(
                "optimizer.step() was called during backward(). Call it afterwards; "
                'overlap="update" is the way to update during backward.'
            )
        self.planner.wait_for_weights()
        self._refresh(self.optimizers)
        was_early = self._early is not None and self._early.confirm(adopted)
        self._average_what_is_local()
        replicas = None if self.is_uneven else self._replicas
        planner = self.planner
        run_step(adopted, self.reducer, planner.weights, replicas, was_early, planner.pending)
        self.steps += 1
        self.fused_steps += adopted.rule is not None

    def weight_norms(self, parameters: Sequence[Tensor]) -> Tensor:
        """Collective, once between backward() and step()."""
        self._refresh(self.optimizers)
        self._average_what_is_local()
        self.planner.weights.before_update()
        return self.reducer.shards.weight_norms([self.layout.by_id[id(p)] for p in parameters])

    def _average_what_is_local(self) -> None:
        if self._hooks.unreduced and self.backend.ranks.size > 1 and self._has_gradients():
            self.planner.notices.not_averaged()
            self.average_now()
            self.align_buffers()  # no forward pass may come through the wrapper to do it
        elif assigned := self.reducer.assigned():
            if self.options.compress:
                self._average_uncompressed(assigned)
            else:
                self.average_now()

    def _average_uncompressed(self, infos: Sequence[ParameterInfo]) -> None:
        """A second reduction would round every gradient again, and fp16 loses unscaled ones."""
        which = zlib.crc32(repr([info.index for info in infos]).encode())
        self.layout.engine.barrier(_C.Operation.ASSIGNED, self.layout.stream(), which)
        operands = []
        for info in infos:
            assert info.parameter.grad is not None
            info.parameter.grad = grad = whole(info.parameter.grad)
            operands.append((grad.data, info.weight))
        self._exact_allreduce = self._exact_allreduce or Allreduce(self.backend)
        self._exact_allreduce.average(operands, "assigned gradients")
        self.reducer.take_as_averaged()

    def _has_gradients(self) -> bool:
        return any(info.parameter.grad is not None for info in self.layout.averaged)

    def end_period(self) -> None:
        """Collective under averaging, and else nothing."""
        if self.averager:
            self._refresh(self.optimizers)
            self.averager.average(self.optimizers)

    def close(self) -> None:
        """Collective unless the transport is one-sided or nothing is sharded or averaged."""
        if self.layout.engine.in_backward:  # releases the other ranks, and a GPU's gradients
            self.layout.engine.fail("the model was closed after a backward() that was interrupted")
        try:
            if self.averager and any(self.averager.steps.values()):
                self.end_period()
            self.planner.release()
        except FastdpError as error:
            warnings.warn(f"close() could not recover everything: {error}", stacklevel=3)
            for info in self.layout.averaged:
                if isinstance(info.parameter.grad, ShardedGrad):
                    info.parameter.grad = None
        self.planner.close()
        self._unregister()
