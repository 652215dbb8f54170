"""The collective steps of one sharded model, whichever optimizer takes them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp import _C, torch_compat
from fastdp.errors import TrainingError
from fastdp.parallel import tracing
from fastdp.parallel.digest import digest
from fastdp.parallel.sharding.plan import ShardedPlan
from fastdp.parallel.sharding.state import StateShards, StateValue
from fastdp.parallel.sharding.tensor import ShardedTensor

# (parameter index, group) -> the step count, and the addresses of the master and three states.
Bind = Callable[[int, int], tuple[Tensor, Sequence[int]]]


class CollectiveStep:
    """One step, from the list of its updates to the arrival of the new weights."""

    def __init__(
        self, plan: ShardedPlan, state: StateShards, optimizer: int, groups: Sequence[_C.Hyper]
    ) -> None:
        self.plan, self.state = plan, state
        plan.shards.forget_copies()
        self.native = _C.Step(optimizer, groups)
        self.native.leaves_gathering = plan.pending is not None
        # The gather would overwrite the evidence of an edit on one rank, so no weight can wait.
        self.native.compares_all_weights = True
        self.updated: list[Tensor] = []
        # By parameter index: gradients that are not in the shards, which the ranks compare.
        self.whole_gradients: dict[int, Tensor] = {}

    def add(self, updates: _C.ShardedUpdateList, bind: Bind, skips_consumed: bool = False) -> None:
        touched = self.plan.shards.touched
        self.updated = updates.add_updates(
            self.native, skips_consumed, touched, self._resolve, bind
        )

    def follow_moved_weights(self, updates: _C.ShardedUpdateList, bind: Bind) -> None:
        """Between the two halves of a step, where an optimizer may assign to `.data`."""
        plan = self.plan
        if not plan.table.take_moves():
            return
        for info in (plan.by_id[id(parameter)] for parameter in self.updated):
            if not info.has_same_form():
                info.parameter.data = info.empty().copy_(info.parameter.data)
        plan.table.take_moves()
        plan.attach_hooks()
        leaves_gathering, self.native = self.native.leaves_gathering, _C.Step()
        self.native.leaves_gathering = leaves_gathering
        updates.add_updates(self.native, False, set(), lambda _: 0, bind)

    def _resolve(self, index: int) -> int:
        if (gradient := self.plan.gradient_for_step(index)) is None:
            return 0
        self.whole_gradients[index] = gradient
        return gradient.data_ptr()

    def compare(self, settings: Sequence[tuple[str, int]] = (), loaded: object = None) -> None:
        """A rank that has made other state than the rest would give its values other numbers."""
        state = "the state that was loaded or edited", digest((self.state.last_number, loaded))
        self.native.settings = [state, *settings]

    @contextlib.contextmanager
    def changing_weights(self) -> Iterator[None]:
        """Around the engine's call that sends the new weights."""
        plan = self.plan
        try:
            with tracing.span("fastdp.gather"):
                yield
            # So that autograd notices a step between a forward pass and its backward pass.
            torch.autograd.graph.increment_version(self.updated)
            self.state.free_dropped()
        finally:
            self.state.is_changing = False
            if plan.pending:  # even after Ctrl-C, whose handler may save the weights
                aliased = plan.table.find_aliased_weights()
                plan.pending.guard(plan.parameters[index].parameter for index in aliased)
                plan.aliased_name = plan.parameters[aliased[0]].name if aliased else None


def state_value(tensor: Any, state: StateShards) -> StateValue | None:
    """What a tensor in an optimizer's entry stands for, if it is all of one of these values."""
    value = getattr(tensor, "whole_value", None)
    is_ours = isinstance(value, StateValue) and value.shards is state and value.is_in_shards
    return value if is_ours else None


def values_in(entries: Any, state: StateShards) -> list[StateValue]:
    found = (state_value(leaf, state) for leaf in torch_compat.tree_leaves(list(entries)))
    return [value for value in found if value]


def put_plain_tensors_in(entry: Any) -> None:
    """In place of those that are no longer sharded."""

    def plain(tensor: ShardedTensor) -> Tensor:
        value = tensor.sharded_value
        return tensor if value.is_in_shards else tensor.within(value.read())

    for key, item in entry.items() if isinstance(entry, dict) else ():
        if any(isinstance(leaf, ShardedTensor) for leaf in torch_compat.tree_leaves(item)):
            entry[key] = torch_compat.tree_map_only(ShardedTensor, plain, item)


def early_update_error(what: str) -> TrainingError:
    return TrainingError(
        f'overlap="update" changes the weights during backward(), but {what}. '
        'overlap="reduce" has no such limit.'
    )
