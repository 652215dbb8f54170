"""Turns optimizers' parameter groups into the engine's steps."""

from collections.abc import Sequence

import torch

from fastdp import _C
from fastdp.errors import TrainingError
from fastdp.parallel.gradients.rounds import Rounds
from fastdp.parallel.gradients.sharded_grad import ShardedGrad, is_consumed
from fastdp.parallel.optim.optimizer import AdoptedOptimizer
from fastdp.parallel.plan.layout import Slot


def run_step(adopted: AdoptedOptimizer, rounds: Rounds, skip_averaged: bool) -> None:
    """For an optimizer without a rule, this only checks that the ranks agree."""
    updates, updated, lent = [], [], []
    for number, (names, slots) in enumerate(adopted.groups):
        addresses = adopted.state.addresses
        for slot in slots:
            grad = slot.parameter.grad
            if grad is None or (skip_averaged and slot.averaged):
                continue
            if type(grad) is ShardedGrad:
                cell = rounds.own_cell(slot, grad)
                grad = None if cell and cell.is_in_shards() else grad.cell.value()
            address = 0
            if grad is not None:
                lent.append(grad if slot.fits(grad) else slot.conform(grad))
                address = lent[-1].data_ptr()
            updates.append((slot.index, number, address, *addresses(slot, names)))
            updated.append(slot.parameter)
    if adopted.rule:
        adopted.state.commit()
    layout = rounds.layout
    layout.weights.before_update()
    layout.engine.step(_C.Step(adopted.number, adopted.hyperparameters(), updates), layout.stream())
    layout.weights.after_update()
    # So that autograd notices a step between a forward pass and its backward pass.
    torch.autograd.graph.increment_version(updated)


class EarlyUpdate:
    """overlap="update": one step that runs during backward, and the promises that it rests on."""

    def __init__(self, optimizers: Sequence[AdoptedOptimizer]) -> None:
        groups: list[_C.Hyper] = []
        updates = []
        self._awaiting: dict[AdoptedOptimizer, tuple[list[_C.Hyper], list[Slot]]] = {}
        for adopted in optimizers:
            if adopted.rule is None:
                continue
            candidates = []
            for number, (names, slots) in enumerate(adopted.groups, len(groups)):
                for slot in slots:
                    idle = not slot.parameter.requires_grad and slot.parameter.grad is None
                    if idle or not slot.averaged:
                        continue
                    if slot.optimizers > 1:
                        raise broken_promise(f"parameter '{slot.name}' is in two optimizers")
                    candidates.append(slot)
                    updates.append((slot.index, number, 0, *adopted.state.addresses(slot, names)))
            adopted.state.commit()
            self._awaiting[adopted] = adopted.hyperparameters(), candidates
            groups += self._awaiting[adopted][0]
        self.step = _C.Step(len(optimizers), groups, updates)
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
            raise broken_promise(
                "a second backward() came before optimizer.step(). Accumulate under no_sync()"
            )

    def confirm(self, adopted: AdoptedOptimizer) -> bool:
        """Whether this `step()` is done already. Raises if it would have done something else."""
        if adopted not in self._awaiting:
            return False
        groups, slots = self._awaiting.pop(adopted)
        if groups != adopted.hyperparameters():
            raise broken_promise(
                "the optimizer's settings changed between backward() and step(). Set them earlier"
            )
        for slot in slots:
            if not is_consumed(slot.parameter.grad):
                raise broken_promise(f"the .grad of '{slot.name}' was changed before step()")
        torch.autograd.graph.increment_version([slot.parameter for slot in slots])
        return True


def broken_promise(what: str) -> TrainingError:
    return TrainingError(
        f'overlap="update" changes the weights during backward(), but {what}. '
        'overlap="reduce" has no such limit.'
    )
