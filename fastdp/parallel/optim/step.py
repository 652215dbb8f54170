"""Turns optimizers' parameter groups into the engine's steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdp import _C
from fastdp.errors import TrainingError
from fastdp.parallel.gradients.reducer import Reducer
from fastdp.parallel.optim.optimizer import AdoptedOptimizer
from fastdp.parallel.optim.pending import PendingWeights
from fastdp.parallel.plan.replicas import ReplicaCheck
from fastdp.parallel.plan.weights import Weights


def run_step(
    adopted: AdoptedOptimizer,
    reducer: Reducer,
    weights: Weights,
    replicas: ReplicaCheck | None,
    skips_consumed: bool,
    pending: PendingWeights | None,
) -> None:
    """For an optimizer without a kernel, this checks that the ranks agree and serves the owners.

    Without `replicas` nothing is checked or sent, so the other ranks need not take this step.
    With `pending`, it returns while the new weights are still being gathered.
    """
    layout = reducer.layout
    compares_all = replicas is not None and replicas.compares_all
    step = _C.Step(adopted.number, adopted.hyperparameters(), adopted.settings(), compares_all)
    step.is_local, step.leaves_gathering = replicas is None, pending is not None
    copies: list[Tensor] = []  # which the kernel reads

    def address_of_gradient(index: int) -> int:
        if (gradient := reducer.gradient_for_step(index)) is None:
            return 0
        copies.append(gradient)
        return gradient.data_ptr()

    updated: list[Tensor] = []
    if state := adopted.state:
        state.before_update()
        touched = reducer.shards.touched
        updated = state.updates.add_updates(
            step, skips_consumed, touched, address_of_gradient, state.bind
        )
        state.commit()
    elif adopted.owned:
        updated = adopted.owned.add_updates(step, reducer.shards.touched, address_of_gradient)
    weights.before_update()
    waits = replicas is not None and replicas.host_waits(adopted.number, updated)

    def call_engine() -> None:
        while (unequal := layout.engine.step(step, layout.stream(), waits)) and replicas:
            replicas.heal(layout, unequal)
            weights.before_update()

    def update() -> None:
        try:
            call_engine()
            if pending:
                pending.wait_for_unguardable()
            weights.after_update()
            if sharded := state or adopted.owned:
                sharded.after_update()
            # So that autograd notices a step between a forward pass and its backward pass.
            torch.autograd.graph.increment_version(updated)
            if replicas:
                replicas.step_done(adopted.number, updated)
        finally:
            if pending:  # even after Ctrl-C, whose handler may save the weights
                pending.guard()

    if adopted.own_step and adopted.owned:  # whose own step comes between the two stages
        step.stage = _C.Stage.GRADIENTS_TO_OWNERS
        call_engine()
        step.stage = _C.Stage.WEIGHTS_TO_REPLICAS
        adopted.own_step.send_weights = update
    else:
        update()


class EarlyUpdate:
    """overlap="update": one step that runs during backward, and the promises that it rests on."""

    def __init__(self, optimizers: Sequence[AdoptedOptimizer], reducer: Reducer) -> None:
        self._parameters = reducer.layout.parameters
        # The optimizers whose `step` has yet to be called, and their settings at the update.
        self._awaiting = {a: a.hyperparameters() for a in optimizers if a.state}
        self.step = _C.Step(len(optimizers), [h for hs in self._awaiting.values() for h in hs])
        self._has_run = False
        first_group = 0
        for adopted, groups in self._awaiting.items():
            assert adopted.state is not None
            if adopted.in_other_optimizers:
                name = adopted.in_other_optimizers[0].name
                raise broken_promise(f"parameter '{name}' is in two optimizers")
            adopted.state.before_update()
            adopted.state.updates.add_candidates(self.step, first_group, adopted.state.bind)
            adopted.state.commit()
            first_group += len(groups)

    def reduction_ended(self) -> bool:
        """False for any reduction after the one that ran the update."""
        if self._has_run:
            return False
        self._has_run = True
        for adopted in list(self._awaiting):
            assert adopted.state is not None
            for index in adopted.state.updates.drop_unconsumed():
                adopted.state.forget_if_unused(self._parameters[index])
            adopted.state.after_update()
            if not adopted.state.updates.has_candidates:
                del self._awaiting[adopted]
        return True

    def require_stepped(self, what_came_first: str) -> None:
        if self._awaiting:
            raise broken_promise(what_came_first)

    def confirm(self, adopted: AdoptedOptimizer) -> bool:
        """Whether this `step()` has run already. Raises if it would have done something else."""
        if adopted not in self._awaiting:
            return False
        if self._awaiting.pop(adopted) != adopted.hyperparameters():
            raise broken_promise(
                "the optimizer's settings changed between backward() and step(). Set them earlier"
            )
        assert adopted.state is not None
        if changed := adopted.state.updates.drop_unconsumed():
            name = self._parameters[changed[0]].name
            raise broken_promise(f"the .grad of '{name}' was changed before step()")
        return True


def broken_promise(what: str) -> TrainingError:
    return TrainingError(
        f'overlap="update" changes the weights during backward(), but {what}. '
        'overlap="reduce" has no such limit.'
    )
