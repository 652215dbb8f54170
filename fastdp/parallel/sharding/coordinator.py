"""Gives a sharded model's optimizers their updates, and decides which wrappers it may have."""

import functools
import gc
import itertools
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.optim import Optimizer

from fastdp import _C, torch_compat
from fastdp.errors import InputError
from fastdp.parallel.coordinator import Adoption, Coordinator, models_over
from fastdp.parallel.options import Options
from fastdp.parallel.parameters import shared_parameters
from fastdp.parallel.peers import Peers
from fastdp.parallel.plan import Plan
from fastdp.parallel.sharding.fused import ShardedUpdate
from fastdp.parallel.sharding.model import ShardedModel
from fastdp.parallel.sharding.owners import SplitUpdate
from fastdp.parallel.sharding.plan import ShardedPlan, Split
from fastdp.parallel.sharding.saving import ShardedSaving
from fastdp.parallel.sharding.steps import early_update_error
from fastdp.parallel.update.adoption import remove_local_update
from fastdp.parallel.update.base import Update, parameters_of, update_of
from fastdp.parallel.update.rules import VOUCHER, cost_of_a_tensor, rule_for
from fastdp.parallel.watch import Contents


class ShardedCoordinator(ShardedModel):
    def __init__(
        self, module: nn.Module, device: torch.device, options: Options, peers: Peers
    ) -> None:
        super().__init__(module, device, options, peers)
        self.wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._planned_groups: weakref.WeakKeyDictionary[Optimizer, Contents]
        self._planned_groups = weakref.WeakKeyDictionary()
        self._numbers = itertools.count(1)
        # With overlap="update", during backward: the updates that are running, and their settings.
        self._early: dict[ShardedUpdate, list[_C.Hyper]] = {}
        _watch_for_ddp()

    def replan(self) -> None:
        self._require_stepped("the plan had to change between backward() and step()")
        super().replan()

    def _release_plan(self) -> None:
        for update in self._sharded_updates():
            update.forget_plan()
        super()._release_plan()

    # The backward pass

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
            raise early_update_error("a parameter has been converted since the forward pass")
        updates = [u for u in self._sharded_updates() if u.number]
        self._early = {u: [*map(u.rule.hyperparameters, u.optimizer.param_groups)] for u in updates}
        step, first_group = _C.Step(0, [*itertools.chain(*self._early.values())]), 0
        step.compares_all_weights = True
        for update, settings in self._early.items():
            update.add_early_updates(plan, step, first_group)
            first_group += len(settings)
        indices = [*itertools.chain.from_iterable(update.indices for update in updates)]
        if len(set(indices)) < len(indices):
            name = plan.parameters[max(indices, key=indices.count)].name
            raise early_update_error(f"parameter '{name}' is in two optimizers")
        self._announce_reduction()
        self.state.begin_change()
        self.state.updates_in_backward = True
        plan.begin_reduction(_C.Overlap.UPDATE, step)

    def _finish_reduction(self, plan: Plan) -> None:
        assert isinstance(plan, ShardedPlan)
        early, self._early = self._early, {}
        try:
            super()._finish_reduction(plan)
        finally:
            self.state.is_changing = False
        was_early, self.state.updates_in_backward = self.state.updates_in_backward, False
        for update, settings in early.items():
            update.early_update_ended(plan, settings)
        if was_early:
            self.state.free_dropped()

    def _require_stepped(self, what_came_first: str) -> None:
        if any(update.early_settings is not None for update in self._sharded_updates()):
            raise early_update_error(what_came_first)

    # The step

    def _sharded_updates(self) -> list[ShardedUpdate]:
        return [u for u in self.updates() if isinstance(u, ShardedUpdate) and u.model is self]

    def _give_update(self, optimizer: Optimizer, kind: Adoption) -> Update:
        """Local, so that inside join() it may happen on some ranks only."""
        earlier = update_of(optimizer)
        if isinstance(earlier, ShardedSaving):
            return earlier
        self.holders.add(optimizer)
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
        can_split = self.options.shard == "all" and cost_of_a_tensor(optimizer)
        if (
            is_ours
            and torch_compat.has_step_hooks(optimizer)
            and (rule_for(optimizer) or can_split)
        ):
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
        shared = set(map(id, shared_parameters(self.module).values()))
        self._splits.update(pair for pair in self._splits_wanted_by(update) if pair[0] in shared)
        if self._splits_for(self.plan.parameters) != self.plan.splits:
            self._require_idle(self.plan)
            self.replan()

    def _splits_wanted_by(self, update: Update) -> Iterator[tuple[int, Split | None]]:
        optimizer, name = update.optimizer, type(update.optimizer).__name__
        cost, parameters = cost_of_a_tensor(optimizer), parameters_of(optimizer)
        if isinstance(update, ShardedSaving) and update.model is self:
            update.number = update.number or next(self._numbers)
            if isinstance(update, ShardedUpdate):
                return ((id(p), Split()) for p in parameters)
            assert cost is not None
            return ((id(p), Split(update.number, cost(p))) for p in parameters)
        if isinstance(update, ShardedSaving):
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

    def _note_step(self, update: Update) -> None:
        if self.plan and self.plan.aliased_name:
            self.notices.log(
                f"despite overlap='forward', step() waits for the weights up to "
                f"'{self.plan.aliased_name}', whose first use cannot be caught: the script keeps "
                "another tensor over it, such as an entry of a state_dict(), or TorchScript "
                "refers to it.",
                key="step waits",
            )
        if not (isinstance(update, ShardedSaving) and self.plan and self.plan.splits):
            super()._note_step(update)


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
    if not isinstance(parent, TorchDDP) or child is None:
        return
    its, torchs = (getattr(kind, torch_compat.MAKE_REDUCER) for kind in (type(parent), TorchDDP))
    if its is not torchs or "FASTDP_INSTALL" in os.environ:  # it is ours, or will be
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
