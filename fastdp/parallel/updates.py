"""Turns optimizers' parameter groups into the engine's steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdp import _C
from fastdp.errors import TrainingError
from fastdp.parallel.layout import Layout, Slot
from fastdp.parallel.optimizer import AdoptedOptimizer
from fastdp.parallel.rounds import Rounds
from fastdp.parallel.rules import common_hyperparameters
from fastdp.parallel.sharded_grad import ShardedGrad, whole
from fastdp.parallel.shards import CONSUMED


def hyperparameters(adopted: AdoptedOptimizer) -> list[_C.Hyper]:
    read = adopted.rule.hyperparameters if adopted.rule else common_hyperparameters
    return [read(group) for group in adopted.optimizer.param_groups]


def is_planned(adopted: AdoptedOptimizer, layout: Layout) -> bool:
    """False after a change to the optimizer, such as a new group, that needs a new plan."""
    slot_of, number = layout.slot_of, adopted.number
    for group in adopted.optimizer.param_groups:
        names = adopted.rule.state_names(group) if adopted.rule else None
        for parameter in group["params"]:
            slot = slot_of.get(id(parameter))
            if slot is None or number not in slot.optimizers:
                return False
            if slot.sharded and slot.state_names != names:
                return False
    return True


def has_assigned_gradients(rounds: Rounds) -> bool:
    """An owner reads only its own part of a tensor that the script put in a sharded `.grad`.

    The ranks' tensors may differ, so such gradients are averaged first.
    """
    for slot in rounds.layout.sharded:
        grad = slot.parameter.grad
        if grad is not None and not rounds.own_cell(slot, grad) and not _is_consumed(grad):
            return True
    return False


def _is_consumed(grad: Tensor | None) -> bool:
    return type(grad) is ShardedGrad and grad.cell.refusal is CONSUMED and grad.cell.whole is None


def run_step(adopted: AdoptedOptimizer, rounds: Rounds, skip_averaged: bool) -> None:
    """For an optimizer without a rule, this only checks that the ranks agree."""
    layout = rounds.layout
    updates, updated, lent = [], [], []
    for number, group in enumerate(adopted.optimizer.param_groups if adopted.rule else ()):
        assert adopted.rule is not None
        names, addresses = adopted.rule.state_names(group), adopted.state.addresses
        for parameter in group["params"]:
            grad = parameter.grad
            slot = layout.slot_of[id(parameter)]
            if grad is None or (skip_averaged and slot.averaged):
                continue
            cell = rounds.own_cell(slot, grad)
            address = 0
            if cell is None or not cell.is_in_shards:
                grad = whole(grad)
                lent.append(grad if slot.fits(grad) else slot.conform(grad))
                address = lent[-1].data_ptr()
            updates.append((slot.index, number, address, *addresses(slot, names)))
            updated.append(parameter)
    if adopted.rule:
        adopted.state.commit()
    step = _C.Step(adopted.number, rounds.shards.edits, hyperparameters(adopted), updates)
    layout.engine.step(step, layout.stream())
    # So that autograd notices a step between a forward pass and its backward pass.
    torch.autograd.graph.increment_version(updated)


class EarlyUpdate:
    """overlap="update": one step that runs during backward, and the promises that it rests on."""

    def __init__(self, optimizers: Sequence[AdoptedOptimizer], layout: Layout) -> None:
        groups: list[_C.Hyper] = []
        updates = []
        self._awaiting: dict[AdoptedOptimizer, tuple[list[_C.Hyper], list[Slot]]] = {}
        for adopted in optimizers:
            if adopted.rule is None:
                continue
            slots = []
            for number, group in enumerate(adopted.optimizer.param_groups, len(groups)):
                names = adopted.rule.state_names(group)
                for parameter in group["params"]:
                    slot = layout.slot_of[id(parameter)]
                    if not slot.averaged or (
                        not parameter.requires_grad and parameter.grad is None
                    ):
                        continue
                    if len(slot.optimizers) > 1:
                        raise _broken_promise(f"parameter '{slot.name}' is in two optimizers")
                    slots.append(slot)
                    updates.append((slot.index, number, 0, *adopted.state.addresses(slot, names)))
            adopted.state.commit()
            self._awaiting[adopted] = hyperparameters(adopted), slots
            groups += self._awaiting[adopted][0]
        self.step = _C.Step(len(optimizers), 0, groups, updates)
        self.parameters = {update[0] for update in updates}

    def round_ended(self) -> None:
        for adopted, (groups, slots) in list(self._awaiting.items()):
            used = [slot for slot in slots if slot.parameter.grad is not None]
            for slot in set(slots).difference(used):
                adopted.state.forget_if_unused(slot)
            if used:
                self._awaiting[adopted] = groups, used
            else:
                del self._awaiting[adopted]

    def require_stepped(self) -> None:
        if self._awaiting:
            raise _broken_promise(
                "a second backward() came before optimizer.step(). Accumulate under no_sync()"
            )

    def confirm(self, adopted: AdoptedOptimizer) -> bool:
        """Whether this `step()` is done already. Raises if it would have done something else."""
        if adopted not in self._awaiting:
            return False
        groups, slots = self._awaiting.pop(adopted)
        if groups != hyperparameters(adopted):
            raise _broken_promise(
                "the optimizer's settings changed between backward() and step(). Set them earlier"
            )
        for slot in slots:
            if not _is_consumed(slot.parameter.grad):
                raise _broken_promise(f"the .grad of '{slot.name}' was changed before step()")
        torch.autograd.graph.increment_version([slot.parameter for slot in slots])
        return True


def _broken_promise(what: str) -> TrainingError:
    return TrainingError(
        f'overlap="update" changes the weights during backward(), but {what}. '
        'overlap="reduce" has no such limit.'
    )
