"""Divides a rank's time among the parts of a step: every moment belongs to exactly one."""

import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from fastdp import _C, clock
from fastdp.monitor.schema import PARTS

# These keep all their time, even what the engine spends inside them.
_WHOLE = ("test", "snapshot")


@dataclass
class Split:
    """The seconds of one interval."""

    parts: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    # The running total of "waiting" at the end of each step.
    waited_by_step: list[float] = field(default_factory=lambda: [0.0])
    # The lowest decile of the steps' waits: that of a step in which this rank came last.
    least_waiting: float = 0.0
    # On a GPU: forward and backward passes in which the GPU kept up with Python.
    launch_bound: float = 0.0


class Timeline:
    """For a CPU, where the host's clock and the engine's stopwatch tell everything."""

    def __init__(self, engine: _C.CpuDevice | None) -> None:
        self.part = "other"
        self._split = Split()
        self._engine = engine
        if engine:
            engine.run_stopwatch(True)
            self._in_engine = engine.read_stopwatch()
        self._since = time.perf_counter()

    def switch(self, part: str) -> None:
        assert self._engine
        now, in_engine = time.perf_counter(), self._engine.read_stopwatch()
        seconds, parts = now - self._since, self._split.parts
        if in_engine != self._in_engine and self.part not in _WHOLE:
            accounts = ("waiting", "communication", "update")
            for account, new, old in zip(accounts, in_engine, self._in_engine, strict=True):
                parts[account] += new - old
                seconds -= new - old
        parts[self.part] += max(seconds, 0.0)
        self.part, self._since, self._in_engine = part, now, in_engine

    def end_step(self) -> None:
        self.later(lambda: self._split.waited_by_step.append(self._split.parts["waiting"]))

    def cut(self, deliver: Callable[[Split], None]) -> None:
        """Ends the interval here. `deliver` is called once the device has got this far."""

        self.switch(self.part)
        self.later(lambda: deliver(self._take()))

    def _take(self) -> Split:
        split, self._split = self._split, Split()
        totals = split.waited_by_step
        waits = sorted(after - before for before, after in itertools.pairwise(totals))
        split.least_waiting = waits[len(waits) // 10] if waits else 0.0
        return split

    def later(self, action: Callable[[], None]) -> None:
        """Calls it when the work queued before the latest switch is done, without waiting."""
        action()

    def close(self, timeout: float) -> None:
        if self._engine:
            self._engine.run_stopwatch(False)


class GpuTimeline(Timeline):
    """Puts an event on the caller's stream at each switch, and reads it once it has passed.

    So a part's time is what it cost the GPU: a slow loader counts only while the GPU is idle.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(None)
        self._device = device
        self._spare: list[torch.cuda.Event] = []
        # An event, the part that it ends, whether the GPU was idle then, and what to do after it.
        self._pending: deque[tuple[torch.cuda.Event, str, bool, list[Callable[[], None]]]] = deque()
        self._last = self._record(torch.cuda.current_stream(device))

    def _record(self, stream: torch.cuda.Stream) -> torch.cuda.Event:
        return clock.gpu_mark(stream, self._spare.pop() if self._spare else None)

    def switch(self, part: str) -> None:
        if not torch.cuda.is_current_stream_capturing():  # an event would join the graph
            stream = torch.cuda.current_stream(self._device)
            kept_up = self.part in ("forward", "backward") and stream.query()
            self._pending.append((self._record(stream), self.part, kept_up, []))
        self.part = part

    def later(self, action: Callable[[], None]) -> None:
        if self._pending:
            self._pending[-1][3].append(action)
        else:
            action()
        self._read_passed()

    def _take(self) -> Split:
        # Events show that the stream was idle, but not why. The idle time that every step has
        # is taken as communication, and the rest as waiting for a slower rank.
        split = super()._take()
        exchange = split.least_waiting * (len(split.waited_by_step) - 1)
        exchange = min(exchange, split.parts["waiting"])
        split.parts["waiting"] -= exchange
        split.parts["communication"] += exchange
        split.least_waiting = 0.0
        return split

    def _read_passed(self) -> None:
        # Both events, since they may be on different streams.
        while self._pending and self._pending[0][0].query() and self._last.query():
            event, part, kept_up, actions = self._pending.popleft()
            seconds = max(self._last.elapsed_time(event) / 1000, 0.0)
            self._split.parts[part] += seconds
            self._split.launch_bound += seconds * kept_up
            self._spare.append(self._last)
            self._last = event
            for action in actions:
                action()

    def close(self, timeout: float) -> None:
        # Polled: a GPU that waits for a dead rank would never end a synchronize().
        deadline = time.monotonic() + timeout
        while self._pending and time.monotonic() < deadline:
            time.sleep(0.001)
            self._read_passed()
