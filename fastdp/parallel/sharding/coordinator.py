"""A model whose gradients and optimizer state are sharded, so that its `step` is collective."""

import functools
import gc
import itertools
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.optim import Optimizer

from fastdp import _C, messages, torch_compat
from fastdp.errors import FastdpError, InputError, TrainingError
from fastdp.parallel import validation
from fastdp.parallel.backend import Backend
from fastdp.parallel.backward import weakly
from fastdp.parallel.coordinator import Adoption, Coordinator, models_over
from fastdp.parallel.options import Options
from fastdp.parallel.parameters import ParameterInfo, shared_buffers
from fastdp.parallel.peers import Peers
from fastdp.parallel.plan import Plan
from fastdp.parallel.sharding.fused import ShardedUpdate
from fastdp.parallel.sharding.owners import SplitUpdate
from fastdp.parallel.sharding.plan import ShardedPlan, Split
from fastdp.parallel.sharding.state import Piece, StateShards, StateValue
from fastdp.parallel.sharding.steps import broken_promise, put_plain_tensors_in, values_in
from fastdp.parallel.sharding.tensor import ShardedTensor
from fastdp.parallel.update.adoption import remove_local_update
from fastdp.parallel.update.base import Update, parameters_of, update_of
from fastdp.parallel.update.rules import VOUCHER, cost_of_a_tensor, rule_for
from fastdp.parallel.watch import Contents
from fastdp.tensors import is_dense, is_plain, lines_up


class _RequireWholeWeights:
    """A hook on the module's `state_dict`. A copy of the module gets one that does nothing."""

    def __init__(self, state: StateShards) -> None:
        self._state = weakref.ref(state)

    def __call__(self, *_: Any) -> None:
        if (state := self._state()) and not state.has_whole_weights():
            raise TrainingError(
                "an update is under way or was interrupted, so the weights may be a mix of two "
                "steps. Save between steps, and after an error resume from the last checkpoint."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (slice,)  # which takes a hook's three arguments


class ShardedCoordinator(Coordinator):
    plan: ShardedPlan | None
    must_see_steps = True

    def __init__(
        self, module: nn.Module, device: torch.device, options: Options, peers: Peers
    ) -> None:
        super().__init__(module, device, options, peers)
        self.state = StateShards(peers, device)
        self.wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # By the id of a parameter that is not sharded by element. None keeps it whole.
        self._splits: dict[int, Split | None] = {}
        self._planned_groups: weakref.WeakKeyDictionary[Optimizer, Contents]
        self._planned_groups = weakref.WeakKeyDictionary()
        self._numbers = itertools.count(1)
        # With overlap="update", during backward: the updates that are running, and their settings.
        self._early: dict[ShardedUpdate, list[_C.Hyper]] = {}
        self._side_engine: _C.Engine | None = None
        self._remove_hook: Any = int

    def start(self, why_torchs_reducer: str | None) -> None:
        super().start(why_torchs_reducer)
        hook = self.module.register_state_dict_pre_hook(_RequireWholeWeights(self.state))
        self._remove_hook = weakref.finalize(self, hook.remove)
        _watch_for_ddp()

    # The plan

    def _check(self, parameters: Sequence[ParameterInfo], why: str | None, is_first: bool) -> bool:
        overlap = next(_overlaps(parameters, shared_buffers(self.module)), None)
        if problem := validation.first_on_any_rank(overlap, self.peers):
            raise InputError(problem)
        return super()._check(parameters, why, is_first)

    def hand_over(self, reason: str) -> None:
        raise InputError(
            f"this {type(self.module).__name__} cannot be sharded, because {reason}. Without "
            "sharding, it would be trained as under DDP."
        )

    def _splits_for(self, parameters: Sequence[ParameterInfo]) -> dict[int, Split]:
        if self._uneven_scale is not None:
            return {}
        fit = (i for i in parameters if i.trainable and i.is_dense and not i.written_by_model)
        splits = ((info.index, self._splits.get(id(info.parameter), Split())) for info in fit)
        return {index: split for index, split in splits if split}

    def _new_plan(self, parameters: Sequence[ParameterInfo]) -> ShardedPlan:
        begin, splits = weakly(self._on_first_gradient), self._splits_for(parameters)
        plan = ShardedPlan(parameters, splits, self.backend, self.options, begin)
        self.state.engine = plan.engine
        if whole := [i.name for i in plan.averaged if not i.is_dense or i.written_by_model]:
            self.notices.log(
                f"parameter '{whole[0]}' is not sharded, because it has max_norm or its elements "
                "do not fill one run of memory."
            )
        return plan

    def _note_structure(self) -> None:
        super()._note_structure()
        self._has_compiled_part = any(map(torch_compat.is_compiled, self.module.modules()))

    def shards(self, parameter: Tensor) -> bool:
        info = self.plan.by_id.get(id(parameter)) if self.plan else None
        return bool(self.plan and info and info.index in self.plan.splits)

    def _has_converted_weights(self, plan: Plan) -> bool:
        # Any change to a pending weight waits for it. The rest are looked at in the step.
        is_pending = self.plan and self.plan.pending and self.plan.pending.is_waiting
        return not is_pending and super()._has_converted_weights(plan)

    def replan(self) -> None:
        assert self.plan is not None
        self.plan.wait_for_weights()
        self._require_stepped("the plan had to change between backward() and step()")
        super().replan()
        gc.collect()  # so that the state of optimizers that the script has dropped is not moved
        self.state.move(self._pieces_for)
        self._unwrap_state()

    def _replace_plan(self, parameters: Sequence[ParameterInfo]) -> None:
        assert self.plan is not None
        self.plan.gather_gradients()
        super()._replace_plan(parameters)

    def _release_plan(self) -> None:
        for update in self._sharded_updates():
            update.forget_plan()
        super()._release_plan()

    def _pieces_for(self, value: StateValue) -> Sequence[Piece] | None:
        plan = self.plan
        info = plan.by_id.get(value.parameter_id) if plan else None
        if not (plan and info and info.index in plan.splits):
            return None
        if (owner := plan.placements[info.index].owner) >= 0:
            return (Piece(owner, 0, value.like.numel()),)
        return plan.pieces(info.index) if lines_up(value.like, info.like) else None

    def _unwrap_state(self) -> None:
        for optimizer in list(self._adoptions):
            for entry in optimizer.state.values():
                put_plain_tensors_in(entry)

    # The passes

    def before_forward(self, synchronises: bool, is_compiled: bool) -> None:
        if self.plan and self.plan.pending and (is_compiled or self._has_compiled_part):
            self.notices.log(
                'despite overlap="forward", a compiled model waits for all its weights at once.'
            )
            self.plan.wait_for_weights()
        super().before_forward(synchronises, is_compiled)

    def _buffer_engine(self) -> _C.Engine:
        """Buffers are needed at once, so they must not queue behind weights that are pending."""
        if self.options.overlap != "forward" or self.backend.in_shared_memory:
            return super()._buffer_engine()
        if self._side_engine is None:
            self._side_backend = Backend(self.peers, self.device, self.options, "buffers")
            self._side_engine = self._side_backend.new_engine()
        return self._side_engine

    @property
    def sends_during_backward(self) -> bool:
        if self.options.overlap in ("none", "reduce", "update"):
            return self.options.overlap != "none"
        return not self._why_no_overlap()

    def _begin_reduction(self, plan: Plan, overlaps: bool) -> None:
        assert isinstance(plan, ShardedPlan)
        plan.wait_for_weights()
        is_ours_to_choose = self.options.overlap in (None, "forward") and self._reductions
        if is_ours_to_choose and (why := self._why_no_overlap()):
            self.notices.log(f"each rank holds a whole gradient during backward(), because {why}.")
        if self.options.overlap == "update" and plan.splits and torch_compat.in_backward():
            self._begin_early_update(plan)
        else:
            super()._begin_reduction(plan, overlaps)

    def _begin_early_update(self, plan: ShardedPlan) -> None:
        self._require_stepped(
            "a second backward() came before optimizer.step(). Accumulate under no_sync()"
        )
        if plan.table.take_moves() and not all(i.has_same_form() for i in plan.parameters):
            raise broken_promise("a parameter has been converted since the forward pass")
        updates = [u for u in self._sharded_updates() if u.number]
        self._early = {u: [*map(u.rule.hyperparameters, u.optimizer.param_groups)] for u in updates}
        step, first_group = _C.Step(0, [*itertools.chain(*self._early.values())]), 0
        step.compares_all_weights = True
        for update, settings in self._early.items():
            update.add_early_updates(plan, step, first_group)
            first_group += len(settings)
        indices = [index for update in updates for index in update.indices]
        if len(set(indices)) < len(indices):
            name = plan.parameters[max(indices, key=indices.count)].name
            raise broken_promise(f"parameter '{name}' is in two optimizers")
        self._announce_reduction()
        self.state.begin_step()
        plan.begin_reduction(_C.Overlap.UPDATE, step)

    def _finish_reduction(self, plan: Plan) -> None:
        assert isinstance(plan, ShardedPlan)
        early, self._early = self._early, {}
        try:
            super()._finish_reduction(plan)
        finally:
            was_changing, self.state.is_changing = self.state.is_changing, False
        for update, settings in early.items():
            update.early_update_ended(plan, settings)
        if was_changing:
            self.state.end_step()

    def _require_stepped(self, what_came_first: str) -> None:
        if any(update.early_settings is not None for update in self._sharded_updates()):
            raise broken_promise(what_came_first)

    # Uneven inputs

    def go_on_unevenly(self, scale: float) -> None:
        """A rank that has run out no longer runs the script, so it cannot own a shard."""
        was_even = self._uneven_scale is None
        super().go_on_unevenly(scale)
        if was_even:
            self.notices.log(
                "a rank has run out of inputs, so until join() ends every rank keeps the whole "
                "gradients and optimizer state."
            )
            self.replan()

    def go_on_evenly(self) -> None:
        super().go_on_evenly()
        self.replan()

    # The step

    def _sharded_updates(self) -> list[ShardedUpdate]:
        return [u for u in self.updates() if isinstance(u, ShardedUpdate) and u.model is self]

    def _give_update(self, optimizer: Optimizer, kind: Adoption) -> Update:
        """Local, so that inside join() it may happen on some ranks only."""
        earlier = update_of(optimizer)
        if isinstance(earlier, ShardedUpdate | SplitUpdate):
            return earlier
        has_masters = remove_local_update(optimizer) | self.options.master_weights
        if rule := rule_for(optimizer):
            return ShardedUpdate(optimizer, rule, has_masters, self)
        if self.options.shard == "all" and kind is Adoption.OWN and cost_of_a_tensor(optimizer):
            return SplitUpdate(optimizer, has_masters, self)
        update = super()._give_update(optimizer, kind)
        update.master_weights = has_masters
        return update

    def adopt(self, optimizer: Optimizer, is_inner: bool = False) -> Adoption:
        kind = super().adopt(optimizer, is_inner)
        self._plan_for(optimizer)
        return kind

    def before_load(self, optimizer: Optimizer) -> None:
        is_ours = any(map(self.shards, parameters_of(optimizer)))
        if is_ours and torch_compat.has_step_hooks(optimizer) and rule_for(optimizer):
            self._give_update(optimizer, Adoption.OWN)

    def before_step(self, optimizer: Optimizer) -> None:
        super().before_step(optimizer)
        self._plan_for(optimizer)

    def _plan_for(self, optimizer: Optimizer) -> None:
        """Collective if the optimizer is new, or has new parameters, and needs another plan."""
        update, watch = update_of(optimizer), self._planned_groups.get(optimizer)
        is_ours = self._adoptions.get(optimizer) is Adoption.OWN
        if not (self.plan and update and is_ours) or self._uneven_scale is not None:
            return
        lists = [group["params"] for group in optimizer.param_groups]
        if (watch and not watch.changed(lists)) or update.is_stepping:
            return
        self._planned_groups[optimizer] = Contents(lists)
        self._splits.update(self._splits_wanted_by(update))
        if self._splits_for(self.plan.parameters) != self.plan.splits:
            self._require_idle(self.plan)
            self.replan()

    def _splits_wanted_by(self, update: Update) -> Iterator[tuple[int, Split | None]]:
        optimizer, name = update.optimizer, type(update.optimizer).__name__
        cost, parameters = cost_of_a_tensor(optimizer), parameters_of(optimizer)
        if isinstance(update, ShardedUpdate | SplitUpdate) and update.model is self:
            update.number = update.number or next(self._numbers)
            if isinstance(update, ShardedUpdate):
                return ((id(p), Split()) for p in parameters)
            assert cost is not None
            return ((id(p), Split(update.number, cost(p))) for p in parameters)
        if isinstance(update, ShardedUpdate | SplitUpdate):
            advice = "It is sharded with another model. Wrap one module that holds both."
        elif cost:
            advice = 'Pass shard="all" to split it by whole tensor.'
        else:
            advice = (
                "fastdp cannot tell whether each tensor's update depends on that tensor alone. If "
                f'it does, set optimizer.{VOUCHER} = True, and pass shard="all".'
            )
        self.notices.log(
            f"{name} is not split: every rank keeps its whole gradients and state. {advice}"
        )
        return ((id(p), None) for p in parameters)

    def plan_for_step(self, update: ShardedUpdate | SplitUpdate) -> ShardedPlan | None:
        """None if nothing is sharded, so that the step is local."""
        if not (self.plan and self.plan.splits):
            return None
        if torch_compat.in_backward() and self.plan.engine.in_backward:
            raise TrainingError(
                "optimizer.step() was called during backward(), which sharding does not allow. "
                'Call it afterwards; overlap="update" is the way to update during backward.'
            )
        self.plan.wait_for_weights()
        self._require_idle(self.plan)
        self.backend.follow_torch_threads()
        if self._needs_new_plan(self.plan, is_in_forward=False):
            self.replan()
        if self._next.has_local_gradients and any(
            map(self._is_local, parameters_of(update.optimizer))
        ):
            raise TrainingError(
                "optimizer.step() came after a backward() whose gradients were not averaged, which "
                "sharding does not allow. Call the wrapper and not its .module, and run the last "
                "forward pass of a step outside no_sync()."
            )
        self.peers.note_exchange()
        return self.plan

    def _is_local(self, parameter: Tensor) -> bool:
        grad = parameter.grad
        is_lazy = (
            isinstance(grad, ShardedTensor) and getattr(grad.sharded_value, "addend", None) is None
        )
        return self.shards(parameter) and grad is not None and not is_lazy

    def _note_step(self, update: Update) -> None:
        if self.plan and self.plan.aliased_name:
            self.notices.log(
                f"despite overlap='forward', step() waits for the weights up to "
                f"'{self.plan.aliased_name}', whose first use cannot be caught: the script keeps "
                "another tensor over it, such as an entry of a state_dict(), or TorchScript "
                "refers to it.",
                key="step waits",
            )
        if not (isinstance(update, ShardedUpdate | SplitUpdate) and self.plan and self.plan.splits):
            super()._note_step(update)

    def consolidate(self, optimizer: Optimizer, to: int | None) -> None:
        """As in ZeRO, `to` is a rank of the default group. None is our first."""
        ranks = torch.distributed.get_process_group_ranks(self.peers.group)
        if to is not None and to not in ranks:
            raise InputError(f"to is {to!r}. Pass one of the model's ranks: {ranks}.")
        if self._uneven_scale is None:
            values = values_in(optimizer.state.values(), self.state)
            self.state.consolidate(values, 0 if to is None else ranks.index(to))

    def weight_norms(self, parameters: Sequence[Tensor]) -> Tensor:
        if not (self.plan and self.plan.splits):
            return super().weight_norms(parameters)
        self.plan.wait_for_weights()
        if self._needs_new_plan(self.plan, is_in_forward=False):
            self.replan()
        return self.plan.weight_norms(parameters)

    # Reports, and the end

    def stats(self) -> dict[str, Any]:
        plan, stats = self.plan, super().stats()
        return stats | {
            "shard": bool(plan and plan.splits),
            "overlap": self.options.overlap or stats["overlap"],
            "gathers": plan.engine.gathers if plan else 0,
            "sharded_state_bytes": sum(piece.nbytes for piece in self.state.pieces.values()),
        }

    def close(self) -> None:
        """Collective: makes the gradients and the state whole."""
        if plan := self.plan:
            gc.collect()
            try:
                self._require_idle(plan)
                plan.wait_for_weights()
                plan.engine.barrier(_C.Operation.NEW_PLAN, self.backend.stream(), 1)
                plan.gather_gradients()
                self.state.move(lambda _: None)
            except FastdpError as error:
                messages.warn(f"close() could not recover everything: {error}")
                self.state.recover()
            self._unwrap_state()
            self._drop_lost_state()
        self._remove_hook()
        super().close()
        self._side_engine = None
        del self.state

    def _drop_lost_state(self) -> None:
        for optimizer in list(self._adoptions):
            for parameter, entry in list(optimizer.state.items()):
                if values_in([entry], self.state):
                    del optimizer.state[parameter]


def _overlaps(parameters: Sequence[ParameterInfo], buffers: dict[str, Tensor]) -> Iterator[str]:
    named = [(info.name, info.parameter, info.trainable) for info in parameters]
    named += [(name, buffer, False) for name, buffer in buffers.items()]
    extents = sorted(
        (t.data_ptr(), t.data_ptr() + t.nbytes, name, trainable)
        for name, t, trainable in named
        if is_plain(t) and t.numel() and t.data_ptr() and is_dense(t)
    )
    for first, second in itertools.pairwise(extents):
        if second[0] < first[1] and (first[3] or second[3]):
            yield (
                f"'{first[2]}' and '{second[2]}' are separate tensors over the same memory, which "
                "sharding does not allow. To tie them, assign the Parameter itself (b.weight = "
                "a.weight); otherwise clone one."
            )


def sharded_model_to_share(module: nn.Module, options: Options, group: Any) -> Coordinator | None:
    """Collective: a sharded parameter can have one coordinator, and that any number of wrappers.

    A script never closes DDP, so one whose wrappers are gone, but not its optimizers, is closed
    here.
    """
    if not any(options.shards or isinstance(m, ShardedCoordinator) for m in models_over(module)):
        return None
    gc.collect()  # so that all ranks find the same ones alive
    for model in models_over(module):
        if isinstance(model, ShardedCoordinator):
            if (model.module, model.options, model.peers.group) == (module, options, group):
                return model
            if not model.wrappers:
                model.close()
                continue
        if options.shards or isinstance(model, ShardedCoordinator):
            raise InputError(
                "another wrapper has some of these parameters, which sharding does not allow. "
                "Call close() on it first."
            )
    return None


@torch_compat.never_compiled  # it sees modules that are only half built
def _refuse_ddp_on_top(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    is_torchs = isinstance(parent, TorchDDP) and not hasattr(type(parent), "stats")
    if not is_torchs or child is None or "FASTDP_INSTALL" in os.environ:  # then it becomes ours
        return
    if any(isinstance(model, ShardedCoordinator) for model in models_over(child)):
        raise InputError(
            "these parameters are sharded, and DistributedDataParallel would average them "
            "again. Use fuse() in place of DDP. Libraries that wrap the model themselves "
            "(accelerate, Trainer, Lightning) need the plain model, and fastdp.install()."
        )


@functools.cache
def _watch_for_ddp() -> None:
    nn.modules.module.register_module_module_registration_hook(_refuse_ddp_on_top)
