"""Keeps a model's plan in step with the model and its optimizers."""

import itertools
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from fastdp import _C, torch_compat
from fastdp.errors import InputError, TrainingError
from fastdp.parallel.gradients.hooks import BackwardHooks
from fastdp.parallel.gradients.reducer import Reducer
from fastdp.parallel.notices import Notices
from fastdp.parallel.optim.masters import narrow_state, optimizers_inside
from fastdp.parallel.optim.optimizer import (
    AdoptedOptimizer,
    convert_state_for_torch,
    is_adopted,
    parameters_of,
)
from fastdp.parallel.optim.pending import PendingWeights
from fastdp.parallel.optim.shards import offer_shards
from fastdp.parallel.options import Options
from fastdp.parallel.peers import Peers
from fastdp.parallel.plan.backend import Backend
from fastdp.parallel.plan.broadcast import overwrite_through
from fastdp.parallel.plan.layout import Layout
from fastdp.parallel.plan.parameters import ParameterInfo, list_parameters, shared_parameters
from fastdp.parallel.plan.validation import require_trainable_and_alike
from fastdp.parallel.plan.watch import watch_structure
from fastdp.parallel.plan.weights import Weights
from fastdp.tensors import is_dense


class Planner:
    """Making a plan is collective."""

    layout: Layout
    weights: Weights
    reducer: Reducer
    pending: PendingWeights | None

    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        device: torch.device,
        options: Options,
        ranks: Peers,
        hooks: BackwardHooks,
    ) -> None:
        self.module = module
        self.options = options
        self.ranks = ranks
        self.notices = Notices(ranks.rank)
        self.on_new_structure: Callable[[], None] = lambda: None
        self._device = device
        self._hooks = hooks
        self._numbers = itertools.count()
        self._may_shard = True
        self.optimizers = [self._wrap(optimizer) for optimizer in optimizers]
        # Optimizers that a newer one took over from, and those that are to be left alone.
        self._replaced: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._declined: weakref.WeakSet[Optimizer] = weakref.WeakSet()

        parameters = self._validated(self.optimizers, is_first_plan=True)
        # Under averaging, the engine that trains is that of a single rank.
        self.backend = Backend(ranks.alone() if options.averaging else ranks, device, options)
        self._plan(parameters)

    def _wrap(self, optimizer: Optimizer) -> AdoptedOptimizer:
        return AdoptedOptimizer(next(self._numbers), optimizer, self.options)

    def _validated(
        self, optimizers: Sequence[AdoptedOptimizer], is_first_plan: bool = False
    ) -> list[ParameterInfo]:
        trainable = set() if is_first_plan else {id(i.parameter) for i in self.layout.averaged}
        groups = [group for adopted in optimizers for group in adopted.groups()]
        parameters = list_parameters(self.module, groups, trainable)
        require_trainable_and_alike(
            self.module, parameters, self._device, self.options, self.ranks, is_first_plan
        )
        return parameters

    def _plan(self, parameters: list[ParameterInfo]) -> None:
        with torch.inference_mode(False):
            for info in parameters:
                if info.trainable and not is_dense(info.parameter):
                    info.parameter.data = info.parameter.data.contiguous()
                info.weight = info.parameter.data
            self.layout = Layout(parameters, self.backend, self._may_shard)
            offer_shards(self.layout)
            self.weights = Weights(self.layout)
            self.reducer = Reducer(self.layout, self._hooks.on_first_gradient)
        # In a CPU's shared memory the update itself writes every replica, so no gather is left.
        defers = self.options.overlap == "forward" and not self.backend.in_shared_memory
        self.pending = None
        if defers and self.layout.sharded:
            self.pending = PendingWeights(
                self.layout, self.reducer.table, self.weights, self.notices.step_waits_for
            )
            self.reducer.shards.before_scaling = self.pending.wait_for_all
        self._note_structure()
        self._attach_hooks()
        for adopted in self.optimizers:
            adopted.use(self.reducer, self._hooks.restore)

    def _note_structure(self) -> None:
        self._structure = watch_structure(self.module)
        self._in_model = {id(p) for p in self.module.parameters()}
        modules = list(self.module.modules())
        self.has_sync_batch_norm = any(isinstance(m, nn.SyncBatchNorm) for m in modules)
        self.has_compiled_part = any(map(torch_compat.is_compiled, modules))
        self.on_new_structure()

    def _attach_hooks(self) -> None:
        # A single rank has nothing to do during backward, unless it is to update there.
        if self.backend.ranks.size > 1 or self.options.overlap == "update":
            self._hooks.attach(self.reducer)

    def announce_limits(self) -> None:
        for adopted in self.optimizers:
            if adopted.own_step:
                self.notices.own_step(adopted, self.options, self.backend.ranks.size)
        if self.ranks.size == 1:
            return
        outside = (i for i in self.layout.parameters if id(i.parameter) not in self._in_model)
        if first := next(outside, None):
            self.notices.outside_model(first.name, first.parameter)

    def refresh(self, optimizers: Sequence[AdoptedOptimizer], is_uneven: bool) -> None:
        """Catches up with changes to the model and to `optimizers`."""
        with torch_compat.torch_function_disabled():  # these are no uses of a pending weight
            moved, unfrozen = self.weights.moved(), self.weights.any_unfrozen()
        if (
            not self._has_same_parameters()
            or unfrozen
            or not all(info.fits(info.parameter) for info in moved)
            or not all(adopted.is_planned() for adopted in optimizers)
        ):
            if is_uneven:
                raise TrainingError(
                    "the model's parameters or the optimizer's groups changed inside join(), after "
                    "a rank had run out of inputs. Make such changes outside join()."
                )
            self._replan(self.optimizers)
        elif moved:
            self.wait_for_weights()
            self.weights.follow(moved)
            self._attach_hooks()  # a change of dtype or device, even undone, drops them

    def _has_same_parameters(self) -> bool:
        if not self._structure.changed():
            return True
        current = {id(p) for p in self.module.parameters()}
        if current == self._in_model:
            self._note_structure()
            return True
        for adopted in self.optimizers:
            for p in parameters_of(adopted.optimizer):
                if id(p) in self._in_model and id(p) not in current:
                    raise TrainingError(
                        f"parameter '{self.layout.by_id[id(p)].name}' was replaced or "
                        "removed after fuse(), but the optimizer still has the old one. "
                        "Change weights in place (load_state_dict without assign=True), or "
                        "close(), build a new optimizer and fuse() again. Do not add FSDP."
                    )
        return False

    def wait_for_weights(self) -> None:
        if self.pending:
            self.pending.wait_for_all()

    def allow_sharding(self, allowed: bool) -> None:
        self._may_shard = allowed
        if bool(self.layout.sharded) != allowed and self.backend.shard:
            self._replan(self.optimizers)

    def replan_with(self, options: Options) -> None:
        self.options = self.backend.options = options
        self._replan(self.optimizers)

    def _replan(self, optimizers: list[AdoptedOptimizer]) -> None:
        """Changes nothing if the ranks refuse the new plan."""
        self.wait_for_weights()
        old = self.layout
        old.engine.barrier(_C.Operation.NEW_PLAN, old.stream(), self.backend.compression.value)
        parameters = self._validated(optimizers)
        are_averaged = not self.reducer.assigned()
        self.release()
        for info in parameters:  # so that they are no alias of the weights in the old plan
            info.weight = info.parameter
        self.weights.release()
        self.optimizers = optimizers
        self._plan(parameters)
        new = [i.parameter for i in parameters if i.shared and id(i.parameter) not in old.by_id]
        self.broadcast(new)
        if are_averaged:
            self.reducer.take_as_averaged()

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        if self.options.averaging and self.ranks.size > 1:
            overwrite_through(tensors, self.ranks.broadcast)
        else:
            self.layout.broadcast(tensors)

    def release(self) -> None:
        """Takes state and gradients out of the transport's memory."""
        self.wait_for_weights()
        for adopted in self.optimizers:
            adopted.release_state()
        if self.layout.server:
            self.layout.server.leave()
        self.reducer.release()

    def would_adopt(self, optimizer: Optimizer, has_closure: bool) -> bool:
        """Local, for an optimizer that is about to step."""
        if optimizer in self._declined:
            return False
        shared = set(shared_parameters(self.module).values())
        is_foreign = shared.isdisjoint(parameters_of(optimizer))
        wraps_ours = any(map(is_adopted, optimizers_inside(optimizer)))
        # In the remaining cases it may be stepping on some ranks only.
        is_inside_another = torch_compat.steps_in_progress() > 1  # as in ZeroRedundancyOptimizer
        if is_foreign or wraps_ours or is_inside_another:
            self._decline(optimizer)
        elif torch_compat.in_backward():
            reason = 'it steps inside backward(). overlap="update" is the way to do that.'
            self._decline(optimizer, reason)
        elif self._hooks.unreduced and not has_closure:
            reason = "its gradients were not averaged: they did not come through the wrapper."
            self.notices.not_adopted(optimizer, reason)
            return False
        return optimizer not in self._declined

    def _decline(self, optimizer: Optimizer, reason: str = "") -> None:
        self._declined.add(optimizer)
        if optimizer in self._replaced:
            convert_state_for_torch(optimizer)
        if reason:
            self.notices.not_adopted(optimizer, reason)

    def adopt(self, optimizer: Optimizer) -> AdoptedOptimizer | None:
        """It replaces those that have some of its parameters, unless it was replaced itself."""
        ids = set(map(id, parameters_of(optimizer)))
        old = [
            a for a in self.optimizers if not ids.isdisjoint(map(id, parameters_of(a.optimizer)))
        ]
        if optimizer in self._replaced or self.options.averaging:
            old = []
        adopted = self._wrap(optimizer)
        try:
            self._replan([*(other for other in self.optimizers if other not in old), adopted])
        except InputError as error:
            self._decline(optimizer, str(error))
            return None
        for other in old:
            other.uninstall(keeps_methods=True)
            self._replaced.add(other.optimizer)
        self.announce_limits()
        return adopted

    def close(self) -> None:
        self._hooks.detach()
        if self.pending:
            self.pending.give_up()
        self.weights.release()
        for adopted in self.optimizers:
            adopted.uninstall()
        for optimizer in (*(a.optimizer for a in self.optimizers if a.rule), *self._replaced):
            convert_state_for_torch(optimizer)
        for adopted in self.optimizers:
            if adopted.own_step and adopted.has_masters:
                narrow_state(adopted.optimizer)
