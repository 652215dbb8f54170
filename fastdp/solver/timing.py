"""`fastdp train --timing`: where an iteration's time goes, layer by layer."""

import functools
from collections import defaultdict

import torch

from fastdp import clock
from fastdp.solver.layers import Layers
from fastdp.solver.log import Log

# A phase, and a layer's index or None for the whole iteration.
_Key = tuple[str, int | None]


class Timing:
    """Call `begin` and `end` around each iteration, and `report` for the means since the last."""

    def __init__(self, layers: Layers, device: torch.device, log: Log) -> None:
        self._names = layers.names
        self._device = device
        self._log = log
        self._starts: dict[_Key, clock.Mark] = {}
        self._spans: list[tuple[_Key, clock.Mark, clock.Mark]] = []
        self._totals: defaultdict[_Key, float] = defaultdict(float)
        self._iterations = 0
        layers.on("before_forward", functools.partial(self._start, "forward"))
        layers.on("after_forward", functools.partial(self._stop, "forward"))
        layers.on("before_backward", functools.partial(self._start, "backward"))
        layers.on("after_backward", functools.partial(self._stop, "backward"))

    def begin(self) -> None:
        self._start("iteration", None)

    def end(self, report: bool) -> None:
        # Whatever follows the last layer's backward is hidden behind nothing.
        self._starts["exposed", None] = (
            self._spans[-1][2] if self._spans else self._starts["iteration", None]
        )
        self._stop("exposed", None)
        self._stop("iteration", None)
        for key, start, end in self._spans:
            self._totals[key] += clock.milliseconds(start, end)
        self._spans.clear()
        self._iterations += 1
        if report:
            self.report()

    def report(self) -> None:
        if not self._iterations:
            return
        width = max(len("layer"), *map(len, self._names))
        self._log.info(f"Timing on rank 0, in ms per iteration, mean of {self._iterations}:")
        self._log.info(f"    {'layer':<{width}} {'forward':>10} {'backward':>10}")
        for index, name in enumerate(self._names):
            forward, backward = self._mean("forward", index), self._mean("backward", index)
            self._log.info(f"    {name or 'model':<{width}} {forward:10.3f} {backward:10.3f}")
        self._log.info(f"    exposed allreduce, with the update: {self._mean('exposed'):.3f}")
        self._log.info(f"    whole iteration: {self._mean('iteration'):.3f}")
        self._totals.clear()
        self._iterations = 0

    def _mean(self, phase: str, layer: int | None = None) -> float:
        return self._totals[phase, layer] / self._iterations

    def _start(self, phase: str, layer: int | None) -> None:
        self._starts[phase, layer] = clock.mark(self._device)

    def _stop(self, phase: str, layer: int | None) -> None:
        self._spans.append(((phase, layer), self._starts[phase, layer], clock.mark(self._device)))
