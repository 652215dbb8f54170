"""SGD, Adam and AdamW, with each rank updating its piece of each weight."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fastdp import _C
from fastdp.parallel.sharding.model import ShardedModel
from fastdp.parallel.sharding.plan import ShardedPlan
from fastdp.parallel.sharding.saving import ShardedSaving
from fastdp.parallel.sharding.state import StateValue, sample_of
from fastdp.parallel.sharding.steps import CollectiveStep, early_update_error, state_value
from fastdp.parallel.sharding.tensor import ShardedTensor, whole
from fastdp.parallel.update.base import parameters_of
from fastdp.parallel.update.fused import FusedUpdate, Parameters, stored_array
from fastdp.parallel.update.masters import MASTER, Entry
from fastdp.parallel.update.rules import Group, Rule
from fastdp.parallel.watch import Contents
from fastdp.tensors import empty_as, lines_up


class ShardedUpdate(ShardedSaving, FusedUpdate):
    """Parameters that the plan does not shard are updated locally, as usual."""

    reads_on_device = False  # the ranks compare their settings and step counts before each step

    def __init__(
        self, optimizer: Optimizer, rule: Rule, master_weights: bool, model: ShardedModel
    ) -> None:
        devices = model.device, model.backend.native_device
        super().__init__(optimizer, rule, master_weights, devices)
        self.needs_kernel = True
        self.attach(model)
        # As of the latest list of members.
        self._groups_watch = Contents([])
        self._keys: list[tuple[str, ...]] = []
        self.forget_plan()

    def forget_plan(self) -> None:
        self._updates: _C.ShardedUpdateList | None = None
        self._state_watch: Contents | None = None
        # With overlap="update": the settings of the update that backward() has run.
        self.early_settings: list[_C.Hyper] | None = None

    def _follow_script(self, plan: ShardedPlan) -> _C.ShardedUpdateList:
        """Catches up with changes to the groups and to the state."""
        groups = self.optimizer.param_groups
        lists, keys = (
            [group["params"] for group in groups],
            list(map(self.rule.state_names, groups)),
        )
        if self._updates is None or self._groups_watch.changed(lists) or keys != self._keys:
            self._groups_watch, self._keys, self._state_watch = Contents(lists), keys, None
            self._updates = self._list_members(plan, lists)
        if self._state_watch is None or self._state_watch.changed(self._state_containers()):
            self._updates.forget_state()
        return self._updates

    def _list_members(self, plan: ShardedPlan, lists: list[Any]) -> _C.ShardedUpdateList:
        factors = self.rule.rate_factors(self.optimizer)
        position = {id(p): i for i, p in enumerate(parameters_of(self.optimizer))}
        members = []
        self._unsharded: list[list[Tensor]] = [[] for _ in lists]
        for number, parameters in enumerate(lists):
            for p in parameters:
                if (info := plan.by_id.get(id(p))) and info.index in plan.splits:
                    rate = 0 if factors is None else factors[position[id(p)]].data_ptr()
                    members.append((info.index, number, rate))
                else:
                    self._unsharded[number].append(p)
        self.indices = [index for index, _, _ in members]
        return _C.ShardedUpdateList(plan.table, members)

    def _state_containers(self) -> list[Any]:
        state = self.optimizer.state
        return [state, *filter(dict.__instancecheck__, state.values())]

    def _note_state(self) -> None:
        if self._state_watch is None:
            self._state_watch = Contents(self._state_containers())

    def _bind(self, index: int, group: int) -> tuple[Tensor, list[int]]:
        """Creates the parameter's state, or cuts this rank's pieces from what was loaded."""
        plan, shards, state = self.model.plan, self.model.state, self.optimizer.state
        assert plan is not None
        info, keys, pieces = plan.parameters[index], self._keys[group], plan.pieces(index)
        self._state_watch = None
        entry = state.get(info.parameter, {})
        step = self.step_count(entry, keys)
        ready: Entry = {}
        addresses = {}
        for key, dtype in self.array_dtypes(info.parameter, entry, keys).items():
            array = stored_array(entry, key, info.parameter)
            value = state_value(array, shards)
            fits = value and (value.pieces, value.like.dtype) == (pieces, dtype)
            if not (value and fits and lines_up(value.like, info.like)):
                name, like = f"the {key} of '{info.name}'", empty_as(info.like, dtype)
                source = None if array is None else whole(array)
                value = StateValue(
                    shards, name, like, info.device, info.parameter, sample_of(source)
                )
                value.keep_piece(
                    None if source is None else shards.cut(source, pieces, value), pieces
                )
                ready[key] = ShardedTensor.of(value).in_place_of(array)
            addresses[key] = value.own_piece()[1].data_ptr()
        self.store(info.parameter, step, ready)
        self._as_loaded.pop(info.parameter, None)
        return step, [addresses.get(MASTER, 0), *map(addresses.__getitem__, keys), 0, 0, 0][:4]

    def _update_locally(self, groups: list[Group], members: Sequence[list[Tensor]]) -> Parameters:
        if not (plan := self.model.plan_for_step(self.optimizer)):
            return super()._update_locally(groups, members)
        updates = self._follow_script(plan)
        if self.indices:
            self._update_shards(plan, updates, list(map(self.rule.hyperparameters, groups)))
        return super()._update_locally(groups, self._unsharded) if any(self._unsharded) else {}

    def _update_shards(
        self, plan: ShardedPlan, updates: _C.ShardedUpdateList, settings: list[_C.Hyper]
    ) -> None:
        was_early = self._confirm_early_update(plan, updates, settings)
        step = CollectiveStep(plan, self.model.state, self.number, settings)
        step.add(updates, self._bind, skips_consumed=was_early)
        self._note_state()
        step.compare()
        with step.changing_weights():
            step.state.begin_change()
            plan.engine.step(step.native, plan.backend.stream())
        self.was_fused = True

    # overlap="update"

    def add_early_updates(self, plan: ShardedPlan, step: _C.Step, first_group: int) -> None:
        self._stateless: set[int] = set()

        def bind(index: int, group: int) -> tuple[Tensor, list[int]]:
            if not self.optimizer.state.get(plan.parameters[index].parameter):
                self._stateless.add(index)
            return self._bind(index, group)

        self._follow_script(plan).add_candidates(step, first_group, bind)
        self._note_state()

    def early_update_ended(self, plan: ShardedPlan, settings: list[_C.Hyper]) -> None:
        assert self._updates is not None
        # State that was created for an update which never came.
        for index in self._stateless.intersection(self._updates.drop_unconsumed()):
            self.optimizer.state.pop(plan.parameters[index].parameter, None)
        self.early_settings = settings if self._updates.has_candidates else None

    def _confirm_early_update(
        self, plan: ShardedPlan, updates: _C.ShardedUpdateList, settings: list[_C.Hyper]
    ) -> bool:
        """Whether this `step()` has run already. Raises if it would have done something else."""
        early, self.early_settings = self.early_settings, None
        if early is None:
            return False
        if early != settings:
            raise early_update_error(
                "the optimizer's settings changed between backward() and step(). Set them earlier"
            )
        if changed := updates.drop_unconsumed():
            name = plan.parameters[changed[0]].name
            raise early_update_error(f"the .grad of '{name}' was changed before step()")
        return True
