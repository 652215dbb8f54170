"""Follows a fused model through its steps, and makes a record of each interval."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fastdp import _C, torch_compat
from fastdp.data.batches import count_samples
from fastdp.monitor import environment, records
from fastdp.monitor.interval import Interval, Scalars
from fastdp.monitor.norms import Norms
from fastdp.monitor.nvml import GpuSampler
from fastdp.monitor.records import Record
from fastdp.monitor.timeline import GpuTimeline, Split, Timeline
from fastdp.parallel.coordinator import Coordinator
from fastdp.parallel.update.base import update_of
from fastdp.parallel.update.fused import FusedUpdate
from fastdp.tensors import tensors_in

T = TypeVar("T")


class Recorder:
    """Splits each step into these parts, in this order:

        data | other | forward and loss | backward | end of reduction | other | update | other

    An interval ends when the step after its last begins, so what a script logs, tests or saves
    after `optimizer.step()` belongs to that step. All ranks end theirs at the same steps.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        model: torch.nn.Module,
        head: Record,
        send: Callable[[Record], None],
        sampler: GpuSampler | None,
    ) -> None:
        self.step = self.forward_passes = 0
        self.interval: int | None = None
        self.wants_norms = False
        self.current = Interval(time.perf_counter())
        self._loader: dict[str, Any] = {}
        # Inside a phase that the script has named, the model's calls are not training steps.
        self._in_phase = False
        self._coordinator = coordinator
        self._model = model
        self._head = head
        self._numbers = itertools.count()
        self._send = send
        self._sampler = sampler
        self._steps_seen = 0
        self._between_steps = True
        # Inside `optimizer.step()`, whose closure may run the forward and backward passes.
        self._in_update = False
        self._norms: Norms | None = None
        self._device, native = coordinator.backend.device, coordinator.backend.native_device
        on_cpu = isinstance(native, _C.CpuDevice)
        self.timeline = Timeline(native) if on_cpu else GpuTimeline(self._device)  # type: ignore[arg-type]
        # On a CPU the engine's stopwatch takes out the waits, and Python's handling of gradients
        # is left. On a GPU the stream stands still, and GpuTimeline tells why.
        self._reduction_part = "communication" if on_cpu else "waiting"
        if coordinator.backend.peers.size == 1:
            self._reduction_part = "backward"

        # These hooks see every optimizer, since the model may adopt one only when it first steps.
        self._handles = [
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
        ]
        coordinator.observer = self

    def emit(self, kind: str, step: int, body: Record, when: float | None = None) -> None:
        head = {"version": records.VERSION, "kind": kind, **self._head}
        head |= {"seq": next(self._numbers), "time": when or time.time(), "step": step}
        self._send(head | body)

    def emit_test(self, scalars: Scalars) -> None:
        means, step, when = scalars.means(), self.step, time.time()
        self.timeline.switch(self.timeline.part)
        self.timeline.later(lambda: self.emit("test", step, {"scalars": means()}, when))

    def _ends_interval(self, steps_ahead: int) -> bool:
        if self.interval:
            return (self.step + steps_ahead) % self.interval == 0
        # Short at first, so that a short or killed run has something to show.
        seen = self._steps_seen + steps_ahead
        return seen <= 10 or (self.step + steps_ahead) % (10 if seen <= 1000 else 100) == 0

    def _begin_step(self) -> None:
        if not self._between_steps:
            return
        self._between_steps = False
        if self.current.steps:
            self.timeline.end_step()
            if self._ends_interval(0):
                self._end_interval()
        if self.wants_norms and self._ends_interval(1):
            self._norms = Norms(self._model, keeps=self._head["rank"] == 0)

    def fetch(
        self, load: Callable[[], T], loader: Any, depth: int | None, draws: bool = False
    ) -> T:
        """Times `load`. `depth` is a Prefetcher's; `draws`, that a Solver could not use one."""
        if self._in_phase:
            return load()
        self._begin_step()
        workers = getattr(loader, "num_workers", None)
        self._loader = {"prefetched": depth is not None, "workers": workers, "draws": draws}
        if depth is not None:
            self.current.depths.append(depth)
        self.timeline.switch("data")
        try:
            batch = load()
        finally:
            self.timeline.switch("other")
        self.current.samples += count_samples(batch)
        return batch

    def switch_outside_phases(self, part: str) -> None:
        if not self._in_phase:
            self.timeline.switch(part)

    @contextlib.contextmanager
    def phase(self, part: str) -> Iterator[None]:
        outer, was_in_phase = self.timeline.part, self._in_phase
        self.timeline.switch(part)
        self._in_phase = True
        try:
            yield
        finally:
            self._in_phase = was_in_phase
            self.timeline.switch(outer)

    def before_forward(self) -> None:
        if not self._in_phase:
            self.forward_passes += 1
            self._begin_step()
            self.timeline.switch("forward")

    def after_forward(self, output: Any) -> None:
        if not self._in_phase:
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(self._on_gradient)

    @torch_compat.never_compiled
    def _on_gradient(self, _: torch.Tensor) -> None:
        if self.timeline.part != "backward" and not self._in_phase:
            self.timeline.switch("backward")
            torch_compat.at_end_of_backward(self._before_reduction)

    def _before_reduction(self) -> None:
        self.timeline.switch(self._reduction_part)
        # The engine's own callback is next in line, and this one goes behind it.
        torch_compat.at_end_of_backward(
            functools.partial(self.timeline.switch, "update" if self._in_update else "other")
        )

    @torch_compat.never_compiled
    def _before_update(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer not in self._optimizers():
            return
        self._in_update = True
        self._begin_step()
        self.switch_outside_phases("update")

    @torch_compat.never_compiled
    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer not in (optimizers := self._optimizers()):
            return
        self._in_update = False
        self.switch_outside_phases("other")
        if optimizer is not optimizers[-1]:
            return
        self.step += 1
        self._steps_seen += 1
        self.current.steps += 1
        self.current.lr = optimizers[0].param_groups[0].get("lr")
        self._between_steps = True
        if self._norms:
            self.current.norms, self._norms = self._norms.after_update(), None

    def _optimizers(self) -> list[Optimizer]:
        return self._coordinator.optimizers

    def describe_optimizers(self) -> list[Record]:
        return [
            {"class": type(each).__name__, "fused": isinstance(update_of(each), FusedUpdate)}
            for each in self._optimizers()
        ]

    def _end_interval(self) -> None:
        ended = self.current
        self.current = Interval(time.perf_counter())
        seconds = self.current.began - ended.began
        if ended.lr is not None and "lr" not in ended.scalars:
            ended.scalars.add("lr", ended.lr)
        body: Record = {
            "steps": ended.steps,
            "seconds": seconds,
            "samples_per_second": ended.samples / seconds if ended.samples else None,
            "queue_depth": sum(ended.depths) / len(ended.depths) if ended.depths else None,
            "loader": self._loader,
            "optimizers": self.describe_optimizers(),
            "memory_bytes": environment.resident_bytes(),
        }
        if self._sampler:
            memory = torch.cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"]
            body["gpu"] = self._sampler.take() | {"peak_memory_bytes": memory["peak"]}
        means, step, when = ended.scalars.means(), self.step, time.time()

        def deliver(split: Split) -> None:
            body.update(scalars=means(), split=split.parts, least_waiting=split.least_waiting)
            if self._sampler:
                body["gpu"]["launch_bound_seconds"] = split.launch_bound
            if norms := ended.norms():
                body["norms"] = norms
            self.emit("interval", step, body, when)

        self.timeline.cut(deliver)

    def close(self, timeout: float) -> None:
        self._coordinator.observer = None
        for handle in self._handles:
            handle.remove()
        if self._between_steps and self.current.steps:
            self.timeline.end_step()
        self._end_interval()
        self.timeline.close(timeout)
