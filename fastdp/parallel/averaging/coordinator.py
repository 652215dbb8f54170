"""Parameter averaging: each rank steps alone, and every few steps all take the mean.

To the base class this is a model on a single rank. This one counts its steps and communicates.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adagrad, Optimizer

from fastdp import messages, torch_compat
from fastdp.errors import FastdpError, InputError, TrainingError
from fastdp.parallel import tracing
from fastdp.parallel.averaging import state as averaged_state
from fastdp.parallel.averaging.allreduce import Allreduce, Operand, Purpose
from fastdp.parallel.averaging.saving import MeanForSaving
from fastdp.parallel.backend import Backend
from fastdp.parallel.broadcast import overwrite_through
from fastdp.parallel.coordinator import Adoption, Coordinator
from fastdp.parallel.options import Options
from fastdp.parallel.parameters import shared_buffers, shared_parameters
from fastdp.parallel.peers import Peers
from fastdp.parallel.update.base import Update, parameters_of, update_of
from fastdp.parallel.update.fused import FusedUpdate
from fastdp.parallel.update.masters import MASTER, current_master
from fastdp.parallel.validation import describe
from fastdp.tensors import NATIVE_DTYPES, empty_as, fingerprints, is_plain


@dataclasses.dataclass(eq=False)
class _Period:
    """Each optimizer has its own, so it does not matter in what order they step."""

    number: int
    optimizer: "weakref.ref[Optimizer]"
    names: set[str] = dataclasses.field(default_factory=set)  # of its parameters
    steps: int = 0
    # With `compress`, by name: its weights in fp32 before its first step.
    starts: dict[str, Tensor] = dataclasses.field(default_factory=dict)


class AveragingCoordinator(Coordinator):
    must_see_steps = True
    _mean: MeanForSaving | None = None

    def __init__(
        self, module: nn.Module, device: torch.device, options: Options, peers: Peers
    ) -> None:
        super().__init__(module, device, options, peers)
        assert options.averaging is not None
        self.settings = options.averaging
        self._exchange_backend = Backend(peers, device, options)
        self._allreduce = Allreduce(self._exchange_backend) if peers.size > 1 else None
        self._exchange_backend.announce(shards=False)
        self._periods: list[_Period] = []
        self._averages = 0
        if self._allreduce and options.compress and self.settings.state == "average":
            self.notices.log(
                f'compress="{options.compress}" applies to the weights, and the optimizer\'s state '
                'travels exactly. Averaging(state="keep") sends none.'
            )

    def _new_backend(self) -> Backend:
        return Backend(Peers.alone(self.device, self.peers.timeout), self.device, self.options)

    def hand_over(self, reason: str) -> None:
        raise InputError(f"averaging cannot be used with this model, because {reason}.")

    def _note_structure(self) -> None:
        super()._note_structure()
        self._names = set(shared_parameters(self.module))
        if self._mean:
            self._mean.follow(self._tensors(self._periods).values())

    def save_the_mean(self) -> None:
        """Collective: from now on, `state_dict()` within a period gives the mean of the ranks."""
        if self.peers.size > 1:
            self._mean = MeanForSaving(self.module, self.device, self.peers, self.notices)
            self._note_structure()

    def before_forward(self, synchronises: bool, is_compiled: bool) -> None:
        """Collective if the model has new parameters, which start from rank 0's."""
        super().before_forward(synchronises, is_compiled)
        if self._mean and torch.is_grad_enabled():
            self._mean.before_training()
        if torch.is_grad_enabled() and self._structure.changed():
            parameters = shared_parameters(self.module)
            self._broadcast([p for name, p in parameters.items() if name not in self._names])
            self._note_structure()

    def _give_update(self, optimizer: Optimizer, kind: Adoption) -> Update:
        update = super()._give_update(optimizer, kind)
        if kind is Adoption.OWN:
            # With this set, a GradScaler calls `step` even after an overflow, and shows itself.
            update.replace(torch_compat.HANDLES_GRAD_SCALER, True)
            # The script needs no wrapper for its passes, and may keep only the optimizer.
            update.replace("_fastdp_averaging", self)
            if not self._period_of(optimizer):
                self._periods.append(_Period(len(self._periods), weakref.ref(optimizer)))
                self._shared(self._periods[-1:])
        return update

    def _period_of(self, optimizer: Optimizer) -> _Period | None:
        return next((p for p in reversed(self._periods) if p.optimizer() is optimizer), None)

    def before_step(self, optimizer: Optimizer) -> None:
        super().before_step(optimizer)
        if not (period := self._period_of(optimizer)):
            return
        if "found_inf" in vars(optimizer):
            for name in ("found_inf", "grad_scale"):
                vars(optimizer).pop(name, None)
            raise InputError(
                "averaging cannot be used with a GradScaler, which would skip steps on some ranks "
                "only. Use bfloat16 and GradScaler(enabled=False), or leave averaging out."
            )
        if self._allreduce:
            self._allreduce.check()
        if self._mean:
            self._mean.before_change()
        if self._allreduce and self.options.compress and not period.steps:
            self._copy_starts(period)

    def _copy_starts(self, period: _Period) -> None:
        trained = {name: p for _, name, p in self._shared([period]) if p.requires_grad}
        masters = self._masters([*trained.values()])
        period.starts = {
            name: masters[id(p)] if id(p) in masters else p.data.to(torch.float32, copy=True)
            for name, p in trained.items()
            if is_plain(p) and p.dtype in NATIVE_DTYPES and p.numel()
        }

    def _common_starts(
        self, due: Sequence[_Period], tensors: dict[str, Tensor]
    ) -> dict[int, Tensor]:
        """Collective. By the id of their weight, those that all ranks have alike."""
        starts = {
            name: start
            for period in due
            for name, start in period.starts.items()
            if name in tensors and tensors[name].shape == start.shape
        }
        ours = dict(zip(starts, fingerprints([*starts.values()], self.device), strict=True))
        reports = self.peers.all_gather_json(ours)
        common = [name for name in ours if all(r.get(name) == ours[name] for r in reports)]
        if len(common) < max(map(len, reports)):
            self.notices.log(
                "some weights differed between the ranks when a period of averaging began, so "
                "they were averaged without compression."
            )
        return {id(tensors[name]): starts[name] for name in common}

    def _note_step(self, update: Update) -> None:
        if period := self._period_of(update.optimizer):
            period.steps += 1
            if period.steps >= self.settings.every:
                self._average([period])
            else:
                self._note_change()

    def _note_change(self) -> None:
        self.tally.steps_apart = self.steps_in_period if self._allreduce else 0
        if self._mean:
            self._mean.after_change(self.tally.steps, is_apart=self.steps_in_period > 0)

    @property
    def steps_in_period(self) -> int:
        return max((period.steps for period in self._periods), default=0)

    def restart(self) -> None:
        """Begins a new period, after every rank has loaded the same weights."""
        for period in self._periods:
            period.steps, period.starts = 0, {}
        self._note_change()

    def end_period(self) -> None:
        self._average(self._periods)

    def _phase(self, name: str) -> contextlib.AbstractContextManager[Any]:
        return self.observer.phase(name) if self.observer else contextlib.nullcontext()

    def _average(self, due: Sequence[_Period]) -> None:
        """Collective: ends these periods."""
        stepped = [period for period in due if period.steps]
        if self._mean:
            self._mean.before_change()
        try:
            with torch.inference_mode(False), torch.no_grad():
                if self._allreduce:
                    with self._phase("communication"), tracing.span("fastdp.average"):
                        self._exchange(self._allreduce, due, stepped)
                if self.settings.state == "reset":
                    self._reset(stepped)
        except BaseException as error:
            if self._allreduce:  # some tensors may hold means by now, and others not
                name = type(error).__name__
                self._allreduce.fail(str(error) or f"averaging was interrupted by {name}")
            raise
        for period in due:
            period.steps, period.starts = 0, {}
        self._averages += 1
        self._note_change()

    def _shared(self, periods: Sequence[_Period]) -> list[tuple[Any, str, Tensor]]:
        """(optimizer's state, name, parameter), except for those that stay each rank's own."""
        names = {id(p): name for name, p in shared_parameters(self.module).items()}
        found = []
        for period in periods:
            if optimizer := period.optimizer():
                shared = [p for p in parameters_of(optimizer) if id(p) in names]
                period.names = {names[id(p)] for p in shared}
                found += [(optimizer.state, names[id(p)], p) for p in shared]
        return found

    def _tensors(self, due: Sequence[_Period]) -> dict[str, Tensor]:
        """All that is shared, but for weights in the middle of another optimizer's period."""
        tensors = shared_parameters(self.module)
        ours = set().union(*(period.names for period in due))
        others = set().union(*(period.names for period in self._periods))
        for name in others - ours:
            tensors.pop(name, None)
        if self.options.forward_sync_buffers:
            tensors |= shared_buffers(self.module)
        return {name: t for name, t in tensors.items() if is_plain(t) and not t.is_quantized}

    def _exchange(
        self, allreduce: Allreduce, due: Sequence[_Period], stepped: Sequence[_Period]
    ) -> None:
        stepped = self._meet(allreduce, due, stepped)
        updated, tensors = self._shared(stepped), self._tensors(due)
        self.peers.require_same(
            [f"'{name}' {describe(tensor)}" for name, tensor in tensors.items()], _other_tensors
        )
        # Whatever else is the same everywhere is not sent: a mean would round it, or overflow.
        trained = {name for _, name, p in updated if p.requires_grad}
        rest = {name: tensor.data for name, tensor in tensors.items() if name not in trained}
        checksums = dict(zip(rest, fingerprints([*rest.values()], self.device), strict=True))
        stateful = updated if self.settings.state == "average" else []
        ours = [averaged_state.describe(state.get(p, {}), name) for state, name, p in stateful]
        reports = self.peers.all_gather_json([[*map(checksums.get, tensors)], ours])
        columns = zip(tensors.values(), *(seen for seen, _ in reports), strict=True)
        differing = [t for t, *seen in columns if None in seen or len(set(seen)) > 1]
        arrays = []
        for index, (state, name, p) in enumerate(stateful):
            descriptions = [averaged_state.from_json(states[index]) for _, states in reports]
            if any(descriptions):
                aligned = averaged_state.align(state[p], p, name, descriptions, self.peers.rank)
                arrays += [(array, p, holders) for array, holders in aligned]

        purpose = tuple(period.number for period in due)
        starts = self._common_starts(due, tensors) if self.options.compress else {}
        state_arrays = [(array.data, p) for array, p, _ in arrays]
        self._average_weights(allreduce, differing, starts, state_arrays, purpose)
        for array, _, holders in arrays:
            if holders < self.peers.size:
                array.mul_(self.peers.size / holders)

    def _meet(
        self, allreduce: Allreduce, due: Sequence[_Period], stepped: Sequence[_Period]
    ) -> list[_Period]:
        """Compares the ranks. Returns those of `stepped` whose optimizer no rank has freed."""
        alive = {p.number: optimizer for p in self._periods if (optimizer := p.optimizer())}
        optimizer = alive.get(due[0].number) if len(due) == 1 else None
        update = update_of(optimizer) if optimizer else None
        with self._phase("waiting"):
            allreduce.barrier(
                *update.settings(update.optimizer.param_groups) if update else ([], [])
            )
        steps = [f"{period.steps} steps of optimizer {period.number}" for period in due]
        is_only = [period.number for period in due] == [0]
        self.peers.require_same(
            [f"{due[0].steps} steps" if is_only else ", ".join(steps)], _other_steps
        )
        everywhere = set(alive).intersection(*self.peers.all_gather_json(list(alive)))
        for period in self._periods:
            if period.number not in everywhere:
                allreduce.forget(period.number)
        return [period for period in stepped if period.number in everywhere]

    def _average_weights(
        self,
        allreduce: Allreduce,
        tensors: list[Tensor],
        starts: dict[int, Tensor],
        state: list[Operand],
        purpose: Purpose,
    ) -> None:
        real = [t for t in tensors if t.is_floating_point() or t.is_complex()]
        masters = self._masters(real)
        operands = [(masters.get(id(t), t.data), t) for t in real]
        with torch.inference_mode():  # which may also write to buffers that were made in that mode
            allreduce.average([(v, t) for v, t in operands if id(t) not in starts] + state, purpose)
            if self.options.compress:
                moved = [(value, t) for value, t in operands if id(t) in starts]
                begun = [starts[id(t)] for _, t in moved]
                allreduce.average_changes(moved, begun, purpose, self.options.compress)
            for tensor in real:
                if id(tensor) in masters:
                    tensor.data.copy_(masters[id(tensor)])
        whole = [t for t in tensors if not (t.is_floating_point() or t.is_complex())]
        overwrite_through(whole, self.peers.broadcast)
        self._store_masters(masters)
        # So that autograd notices an average between a forward pass and its backward pass.
        torch.autograd.graph.increment_version([t for t in real if t.requires_grad])

    def _members(self) -> list[tuple[Update, dict[str, Any], Tensor]]:
        return [
            (update, group, p)
            for update in self.updates()
            for group in update.optimizer.param_groups
            for p in group["params"]
            if p.requires_grad
        ]

    def _masters(self, tensors: list[Tensor]) -> dict[int, Tensor]:
        """By id, the fp32 values of the weights that are updated through a master."""
        wanted, masters = set(map(id, tensors)), {}
        for update, _, p in self._members():
            entry = update.optimizer.state.get(p, {})
            if id(p) in wanted and update.has_master(p, entry):
                master = current_master(p.data, entry.get(MASTER))
                masters[id(p)] = empty_as(p, torch.float32).copy_(master)
        return masters

    def _store_masters(self, masters: dict[int, Tensor]) -> None:
        for update, group, p in self._members():
            if id(p) not in masters:
                continue
            entry = update.optimizer.state[p]
            if not (entry or isinstance(update, FusedUpdate)):  # torch would not load it alone
                continue
            if getattr(entry.get(MASTER), "dtype", None) == torch.float32:
                entry[MASTER].copy_(masters[id(p)])
            else:
                entry[MASTER] = masters[id(p)].clone()
            # torch's Adam takes an entry that is not empty to be complete.
            if isinstance(update, FusedUpdate) and update.rule.saves_step:
                update.complete_entry(p, update.rule.state_names(group))

    def _reset(self, stepped: Sequence[_Period]) -> None:
        masters = self._masters([p for _, _, p in self._shared(stepped)])
        for period in stepped:
            for state, _, parameter in self._shared([period]):
                state.pop(parameter, None)
                state.update(_initial_state(period.optimizer(), parameter))
        self._store_masters(masters)

    def stats(self) -> dict[str, Any]:
        transport = self._exchange_backend.transport
        return super().stats() | {"transport": transport, "averages": self._averages}

    def close(self) -> None:
        """Collective, unless a period has just ended."""
        try:
            if self.steps_in_period:
                self.end_period()
        except FastdpError as error:
            messages.warn(f"close() could not recover everything: {error}")
        if self._mean:
            self._mean.close()
        self._allreduce = self._mean = None
        super().close()


def _initial_state(optimizer: Optimizer | None, parameter: Tensor) -> dict[Tensor, Any]:
    """In torch 2.9, Adagrad makes its state in the constructor and fails without it."""
    if not isinstance(optimizer, Adagrad):
        return {}
    options = {key: optimizer.defaults[key] for key in ("initial_accumulator_value", "fused")}
    return Adagrad([parameter], **options).state


def _other_steps(ours: str, rank: int, theirs: str) -> TrainingError:
    return TrainingError(
        f"since the last average, rank 0 has taken {ours} and rank {rank} {theirs}. Give every "
        "rank the same number of batches, and call average() on all of them."
    )


def _other_tensors(ours: str, rank: int, theirs: str) -> TrainingError:
    return TrainingError(
        f"rank 0 has {ours} to average where rank {rank} has {theirs}. Change the model alike on "
        "every rank, or name that tensor in its _ddp_params_and_buffers_to_ignore."
    )
