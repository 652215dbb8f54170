"""One wrapped model: the reducer that averages its gradients, and the table of its optimizers.

The step is local. This class only finds an optimizer, gives it an update from the `update` package,
and notes its settings for the ranks to compare in the next backward pass.
"""

import enum
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastdp import torch_compat
from fastdp.parallel import open_models, tracing
from fastdp.parallel.options import Options
from fastdp.parallel.parameters import shared_parameters
from fastdp.parallel.peers import Peers
from fastdp.parallel.plan import Plan
from fastdp.parallel.reducer import Reducer
from fastdp.parallel.tally import Tally
from fastdp.parallel.update.adoption import adopt_locally, is_local
from fastdp.parallel.update.base import Update, optimizers_inside, parameters_of, update_of
from fastdp.parallel.update.own import OwnUpdate
from fastdp.parallel.update.rules import cost_of_a_tensor
from fastdp.tensors import norms_of

# Enough that accumulation before the first step seldom looks like a script without an optimizer.
_PASSES_BEFORE_NO_OPTIMIZER = 64


class Adoption(enum.Enum):
    """What an optimizer is to a model. The class of its `Update` says how it steps."""

    FOREIGN = "it has none of the model's parameters"
    WRAPPER = "it holds an adopted optimizer, and is left as it is"
    INNER = "it steps inside another optimizer's step, perhaps on this rank's share alone"
    OWN = "it trains the model"


class Coordinator(Reducer):
    """Lives from `fuse` until `close`, or until the script drops the wrapper."""

    def __init__(
        self, module: nn.Module, device: torch.device, options: Options, peers: Peers
    ) -> None:
        super().__init__(module, device, options, peers)
        self.tally = Tally(device, options)
        self._passes = tracing.Passes()
        self._adoptions: weakref.WeakKeyDictionary[Optimizer, Adoption]
        self._adoptions = weakref.WeakKeyDictionary()
        self._foreign_sizes: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    @property
    def must_see_steps(self) -> bool:
        """Whether a step that torch runs by itself would not be what the options ask for."""
        return self.options.master_weights

    def start(self, why_torchs_reducer: str | None) -> None:
        super().start(why_torchs_reducer)
        self._tally_engine()
        self.tally.keep(self.notices)

    def _tally_engine(self) -> None:
        self.tally.engine = self.stats()
        if self.plan and self.device.type == "cuda" and self.backend.transport == "peer":
            self.tally.uncounted_bytes = self.plan.transport.bytes - self.plan.layout.shard_bytes

    def hand_over(self, reason: str) -> None:
        super().hand_over(reason)
        self._tally_engine()

    # What the passes mean for the optimizers

    def _note_structure(self) -> None:
        super()._note_structure()
        self._foreign_sizes.clear()

    def replan(self) -> None:
        assert self.plan is not None
        planned = {key: info.name for key, info in self.plan.by_id.items()}
        current = set(map(id, shared_parameters(self.module).values()))
        stepped = {id(p) for optimizer in self.optimizers for p in parameters_of(optimizer)}
        if gone := [name for key, name in planned.items() if key in stepped - current]:
            self.notices.warn(
                f"parameter '{gone[0]}' was replaced or removed after the model was wrapped, but "
                "an optimizer still has the old one. Change weights in place (load_state_dict "
                "without assign=True), or build a new optimizer."
            )
        super().replan()
        self._tally_engine()

    def before_forward(self, synchronises: bool, is_compiled: bool) -> None:
        for update in self.updates():
            if update.thread == threading.get_ident():  # another may evaluate during a step
                update.abandon_step()
        super().before_forward(synchronises, is_compiled)
        self._passes.begin_forward(self.plan, synchronises)

    def after_forward(self, output: Any, synchronises: bool) -> None:
        self._passes.end_forward()
        super().after_forward(output, synchronises)

    def _finish_reduction(self, plan: Plan) -> None:
        with tracing.span("fastdp.reduce"):
            super()._finish_reduction(plan)
        if self._reductions == _PASSES_BEFORE_NO_OPTIMIZER and not self.tally.steps:
            self.notices.log(
                f"no torch.optim.Optimizer has been seen to step on this model in "
                f"{self._reductions} backward passes, so its update is not fused.",
                key="no step is seen",
            )

    # The step

    @property
    def optimizers(self) -> list[Optimizer]:
        return [each for each, kind in self._adoptions.items() if kind is Adoption.OWN]

    def updates(self) -> list[Update]:
        kinds = Adoption.OWN, Adoption.INNER
        found = (update_of(each) for each, kind in self._adoptions.items() if kind in kinds)
        return [update for update in found if update]

    def adopt(self, optimizer: Optimizer, is_inner: bool = False) -> Adoption:
        if set(shared_parameters(self.module).values()).isdisjoint(parameters_of(optimizer)):
            kind = Adoption.FOREIGN
            self._foreign_sizes[optimizer] = _size_of(optimizer)
        elif not torch_compat.has_step_hooks(optimizer):
            kind = Adoption.WRAPPER
            self.notices.log(
                f"{type(optimizer).__name__} does not call Optimizer.__init__, so it is left as it "
                "is. An optimizer that it wraps is adopted when that one steps."
            )
        elif any(map(update_of, optimizers_inside(optimizer))):
            kind = Adoption.WRAPPER
        else:
            kind = Adoption.INNER if is_inner else Adoption.OWN
            for limit in self._give_update(optimizer, kind).limits():
                self.notices.log(limit)
            is_split = self.options.shard == "all" and cost_of_a_tensor(optimizer)
            if is_split and optimizer.defaults.get("max_grad_norm"):
                self.notices.warn(
                    f"{type(optimizer).__name__} has been vouched for, but has max_grad_norm. If "
                    "that clips by the norm of all gradients, each rank sees only its own tensors, "
                    "and the numbers are not DDP's. Turn it off, and call clip_grad_norm_ instead."
                )
        self._adoptions[optimizer] = kind
        return kind

    def _give_update(self, optimizer: Optimizer, kind: Adoption) -> Update:
        backend = self.backend
        # The outer one may work on the weights' own memory, as ZeroRedundancyOptimizer does.
        has_masters = self.options.master_weights and kind is Adoption.OWN
        return adopt_locally(optimizer, has_masters, (self.device, backend.native_device))

    def before_load(self, optimizer: Optimizer) -> None:
        """Local, for any optimizer of the process."""

    def before_step(self, optimizer: Optimizer) -> None:
        """For any optimizer of the process."""
        kind = self._adoptions.get(optimizer)
        if kind is None or (
            kind is Adoption.FOREIGN and self._foreign_sizes.get(optimizer) != _size_of(optimizer)
        ):
            self.adopt(optimizer, is_inner=torch_compat.steps_in_progress() > 1)
        elif kind in (Adoption.OWN, Adoption.INNER) and not update_of(optimizer):
            self.adopt(optimizer, kind is Adoption.INNER)  # a sharded model's close() has undone it

    def note_compiled_step(self) -> None:
        """While torch.compile traces any optimizer's step, which then runs without our hooks."""
        self.notices.log(
            "an optimizer.step() inside torch.compile is left to torch, as under DDP, so it is "
            "neither fused nor counted. To have it fused, call it outside the compiled function.",
            key="no step is seen",
        )

    def after_step(self, optimizer: Optimizer) -> None:
        kind, update = self._adoptions.get(optimizer), update_of(optimizer)
        if kind not in (Adoption.OWN, Adoption.INNER) or not update or update.is_stepping:
            return
        self.tally.fused_steps += update.was_fused
        if isinstance(update, OwnUpdate):
            self.tally.without_kernel.add(type(optimizer).__name__)
        if update.why_not_fused:
            self.notices.log(update.why_not_fused, key=f"{type(optimizer)} is not fused")
        if kind is Adoption.OWN:
            self.tally.steps += 1
            self._note_step(update)

    def _note_step(self, update: Update) -> None:
        if not self.plan or self._uneven_scale is not None:
            return
        self.plan.engine.note_step(*update.summary(self.plan.by_id.keys()))
        is_unexplained = self._next.has_local_gradients and not self._next.is_put_off
        self._next.has_local_gradients = False
        if is_unexplained and models_over(self.module) == [self]:
            self.notices.warn(
                "optimizer.step() has used gradients that were not averaged, as it would under "
                "DDP: their forward pass did not go through the wrapper. To average them, call "
                "the wrapper and not its .module."
            )

    def weight_norms(self, parameters: Sequence[Tensor]) -> Tensor:
        """Their 2-norms. Call it on every rank, between backward() and step()."""
        return norms_of([parameter.data for parameter in parameters])

    def end_period(self) -> None:
        """Collective under averaging, and else nothing."""

    # Reports, and the end

    def stats(self) -> dict[str, Any]:
        return super().stats() | {"steps": self.tally.steps, "fused_steps": self.tally.fused_steps}

    def close(self) -> None:
        super().close()
        others = (other for other in open_models.all_open() if other is not self)
        shared = [update for other in others for update in other.updates()]
        for update in self.updates():
            if update not in shared or not is_local(update):
                update.uninstall()
        self._adoptions.clear()


def models_over(module: nn.Module) -> list[Coordinator]:
    """The open ones that have any of its parameters."""
    ours = set(shared_parameters(module).values())
    return [
        model
        for model in open_models.all_open()
        if not ours.isdisjoint(shared_parameters(model.module).values())
    ]


def _size_of(optimizer: Optimizer) -> int:
    return sum(len(group["params"]) for group in optimizer.param_groups)
