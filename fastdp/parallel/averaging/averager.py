"""Parameter averaging: each rank steps alone, and every few steps all take the mean.

The engine that trains is that of a single rank. This counts its steps and communicates.
"""

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Adagrad, Optimizer

from fastdp import torch_compat
from fastdp.errors import InputError, TrainingError
from fastdp.parallel.averaging import state as averaged_state
from fastdp.parallel.averaging.allreduce import Allreduce, Operand, fingerprints
from fastdp.parallel.optim.masters import current_master
from fastdp.parallel.optim.optimizer import AdoptedOptimizer
from fastdp.parallel.optim.shards import MASTER
from fastdp.parallel.options import Options
from fastdp.parallel.peers import Peers
from fastdp.parallel.plan.backend import Backend
from fastdp.parallel.plan.broadcast import overwrite_through
from fastdp.parallel.plan.parameters import ParameterInfo, shared_buffers, shared_parameters
from fastdp.tensors import empty_as, is_plain


class _Report(NamedTuple):
    """What a rank tells the others, so that all come to the same list of tensors to send."""

    steps: dict[int, int]  # in this period, for each optimizer whose period ends
    forms: list[str]
    checksums: list[int | None]  # None for a weight that is being trained, and so sure to differ
    states: list[averaged_state.Description]


class Averager:
    """Each optimizer has a period of its own, so it does not matter in what order they step."""

    def __init__(
        self,
        module: nn.Module,
        device: torch.device,
        options: Options,
        ranks: Peers,
    ) -> None:
        """Collective."""
        assert options.averaging is not None
        self.settings = options.averaging
        self.backend = Backend(ranks, device, dataclasses.replace(options, shard=False))
        self.steps: dict[int, int] = {}  # by optimizer, since its last average
        self.averages = 0
        # A Monitor puts its own here, to tell waiting and communication from the update.
        self.phase: Callable[[str], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self._module = module
        self._optimizers: list[AdoptedOptimizer] = []
        self._ranks = ranks
        self._allreduce = Allreduce(self.backend)
        self._stepping: set[int] = set()

    def install(self, adopted: AdoptedOptimizer) -> None:
        self._optimizers.append(adopted)
        self.steps[adopted.number] = 0
        # With this set, a GradScaler calls `step` even after an overflow, and shows itself.
        adopted.replace(torch_compat.HANDLES_GRAD_SCALER, True)
        optimizer = adopted.optimizer
        adopted.handles += [
            optimizer.register_step_pre_hook(functools.partial(self._before_step, adopted)),
            optimizer.register_step_post_hook(functools.partial(self._after_step, adopted)),
        ]

    @torch_compat.never_compiled
    def _before_step(
        self, adopted: AdoptedOptimizer, optimizer: Optimizer, _: Any, kwargs: dict[str, Any]
    ) -> None:
        if "found_inf" in vars(optimizer) or kwargs.get("grad_scaler") is not None:
            for name in ("found_inf", "grad_scale"):
                vars(optimizer).pop(name, None)
            raise InputError(
                "averaging cannot be used with a GradScaler, which would skip steps on some ranks "
                "only. Use bfloat16 and GradScaler(enabled=False), or leave averaging out."
            )
        self._allreduce.check()
        self._stepping.add(adopted.number)

    @torch_compat.never_compiled
    def _after_step(self, adopted: AdoptedOptimizer, *_: Any) -> None:
        # The hooks run twice if a subclass's `step` calls its parent's.
        if adopted.number in self._stepping:
            self._stepping.remove(adopted.number)
            self.steps[adopted.number] += 1
            if self.steps[adopted.number] >= self.settings.every:
                self.average([adopted])

    def restart(self) -> None:
        """Begins a new period, after every rank has loaded the same weights."""
        self.steps = dict.fromkeys(self.steps, 0)

    def average(self, due: Sequence[AdoptedOptimizer]) -> None:
        """Collective: ends the periods of these optimizers."""
        stepped = [adopted for adopted in due if self.steps[adopted.number]]
        try:
            with torch.inference_mode(False), torch.no_grad():
                if self._ranks.size > 1:
                    with self.phase("communication"):
                        self._exchange(due, stepped)
                if self.settings.state == "reset":
                    self._reset(stepped)
        except BaseException as error:
            # Some tensors may hold means by now, and others not.
            self._allreduce.fail(
                str(error) or f"averaging was interrupted by {type(error).__name__}"
            )
            raise
        for adopted in due:
            self.steps[adopted.number] = 0
        self.averages += 1

    def _shared(self, optimizers: Sequence[AdoptedOptimizer]) -> list[tuple[Any, str, Tensor]]:
        """(optimizer's state, name, parameter), except for those that stay each rank's own."""
        names = {id(p): name for name, p in shared_parameters(self._module).items()}
        return [
            (adopted.optimizer.state, names[id(p)], p)
            for adopted in optimizers
            for group in adopted.optimizer.param_groups
            for p in group["params"]
            if id(p) in names
        ]

    def _tensors(self, due: Sequence[AdoptedOptimizer]) -> dict[str, Tensor]:
        """All that is shared, but for weights in the middle of another optimizer's period."""
        tensors = shared_parameters(self._module)
        others = self._shared([adopted for adopted in self._optimizers if adopted not in due])
        ours = {name for _, name, _ in self._shared(due)} if others else set()
        for name in {name for _, name, _ in others} - ours:
            del tensors[name]
        if self.backend.options.forward_sync_buffers:
            tensors |= shared_buffers(self._module)
        return {name: t for name, t in tensors.items() if is_plain(t) and not t.is_quantized}

    def _exchange(
        self, due: Sequence[AdoptedOptimizer], stepped: Sequence[AdoptedOptimizer]
    ) -> None:
        tensors, updated = self._tensors(due), self._shared(stepped)
        # Whatever else is the same everywhere is not sent: a mean would round it, or overflow.
        trained = {name for _, name, p in updated if p.requires_grad}
        rest = {name: tensor.data for name, tensor in tensors.items() if name not in trained}
        checksums = dict(
            zip(rest, fingerprints([*rest.values()], self.backend.device), strict=True)
        )
        stateful = updated if self.settings.state == "average" else []
        reports = self._exchange_reports(
            _Report(
                {adopted.number: self.steps[adopted.number] for adopted in due},
                [_form(name, tensor) for name, tensor in tensors.items()],
                [checksums.get(name) for name in tensors],
                [averaged_state.describe(state.get(p, {}), name) for state, name, p in stateful],
            )
        )
        columns = zip(tensors.values(), *(report.checksums for report in reports), strict=True)
        differing = [t for t, *seen in columns if None in seen or len(set(seen)) > 1]
        arrays = []
        for index, (state, name, p) in enumerate(stateful):
            descriptions = [report.states[index] for report in reports]
            if any(descriptions):
                aligned = averaged_state.align(state[p], p, name, descriptions, self._ranks.rank)
                arrays += [(array, p, holders) for array, holders in aligned]

        self._average_weights(differing, [(array.data, p) for array, p, _ in arrays], tuple(due))
        for array, _, holders in arrays:
            if holders < self._ranks.size:
                array.mul_(self._ranks.size / holders)

    def _exchange_reports(self, ours: _Report) -> list[_Report]:
        with self.phase("waiting"):
            groups = [group for adopted in self._optimizers for group in adopted.hyperparameters()]
            self._allreduce.barrier(groups, [s for a in self._optimizers for s in a.settings()])
        torch.save(ours, file := io.BytesIO())
        with torch.serialization.safe_globals([_Report, averaged_state.Form]):
            parts = self._ranks.all_gather_bytes(file.getvalue())
            reports = [torch.load(io.BytesIO(part), weights_only=True) for part in parts]
        first = reports[0]
        for rank, report in enumerate(reports):
            if report.steps != first.steps:
                raise TrainingError(
                    f"since the last average, rank 0 has taken {_steps(first)} and rank {rank} "
                    f"{_steps(report)}. Give every rank the same number of batches, and call "
                    "average() on all of them."
                )
            for mine, theirs in zip_longest(first.forms, report.forms, fillvalue="nothing more"):
                if mine != theirs:
                    raise TrainingError(
                        f"rank 0 has {mine} to average where rank {rank} has {theirs}. Change the "
                        "model alike on every rank, or name that tensor in its "
                        "_ddp_params_and_buffers_to_ignore."
                    )
        return reports

    def _average_weights(
        self, tensors: list[Tensor], state: list[Operand], purpose: object
    ) -> None:
        real = [t for t in tensors if t.is_floating_point() or t.is_complex()]
        masters = self._masters(real)
        operands = [(masters.get(id(t), t.data), t) for t in real]
        with torch.inference_mode():  # which may also write to buffers that were made in that mode
            self._allreduce.average(operands + state, purpose)
            for tensor in real:
                if id(tensor) in masters:
                    tensor.data.copy_(masters[id(tensor)])
        whole = [t for t in tensors if not (t.is_floating_point() or t.is_complex())]
        overwrite_through(whole, self._ranks.broadcast)
        self._store_masters(masters)
        # So that autograd notices an average between a forward pass and its backward pass.
        torch.autograd.graph.increment_version([t for t in real if t.requires_grad])

    def _with_masters(self) -> list[tuple[AdoptedOptimizer, int, ParameterInfo]]:
        return [
            (adopted, group, info)
            for adopted in self._optimizers
            if adopted.has_masters
            for group, infos in enumerate(adopted.infos)
            for info in infos
            if info.averaged and info.weight.dtype != torch.float32
        ]

    def _masters(self, tensors: list[Tensor]) -> dict[int, Tensor]:
        """By id, the fp32 values of the weights that are updated through a master."""
        wanted, masters = set(map(id, tensors)), {}
        for adopted, _, info in self._with_masters():
            weight = info.parameter.data
            if id(info.parameter) not in wanted:
                continue
            master = adopted.optimizer.state.get(info.parameter, {}).get(MASTER)
            precise = empty_as(weight, torch.float32)
            masters[id(info.parameter)] = precise.copy_(current_master(weight, master))
        return masters

    def _store_masters(self, masters: dict[int, Tensor]) -> None:
        for adopted, group, info in self._with_masters():
            if id(info.parameter) not in masters:
                continue
            entry = adopted.optimizer.state[info.parameter]
            if adopted.own_step and not entry:  # torch would not load a master that is alone
                continue
            if getattr(entry.get(MASTER), "dtype", None) == torch.float32:
                entry[MASTER].copy_(masters[id(info.parameter)])
            else:
                entry[MASTER] = masters[id(info.parameter)].clone()
            # torch's Adam takes an entry that is not empty to be complete.
            if adopted.state and adopted.rule and adopted.rule.saves_step:
                adopted.state.bind(info.index, group)

    def _reset(self, stepped: Sequence[AdoptedOptimizer]) -> None:
        masters = self._masters([p for _, _, p in self._shared(stepped)])
        for adopted in stepped:
            for state, _, parameter in self._shared([adopted]):
                state.pop(parameter, None)
                state.update(_initial_state(adopted.optimizer, parameter))
        self._store_masters(masters)


def _initial_state(optimizer: Optimizer, parameter: Tensor) -> dict[Tensor, Any]:
    """In torch 2.9, Adagrad makes its state in the constructor and fails without it."""
    if not isinstance(optimizer, Adagrad):
        return {}
    options = {key: optimizer.defaults[key] for key in ("initial_accumulator_value", "fused")}
    return Adagrad([parameter], **options).state


def _form(name: str, tensor: Tensor) -> str:
    strides = "" if tensor.is_contiguous() else f", strides {tensor.stride()}"
    return f"'{name}' (shape {tuple(tensor.shape)}, {tensor.dtype}{strides})"


def _steps(report: _Report) -> str:
    if list(report.steps) == [0]:
        return f"{report.steps[0]} steps"
    return ", ".join(f"{n} steps of optimizer {number}" for number, n in report.steps.items())
