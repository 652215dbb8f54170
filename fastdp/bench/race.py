"""Times contenders in turns on the same ranks, and checks that they reach the same weights."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from fastdp import clock
from fastdp.solver import randomness

# Each turn opens with one more step, which is not timed: it refills the caches and a GPU's queue.
STEPS_PER_TURN = 5
# The largest `gap` that counts as the same weights. Ranks that did not average are near 1.
TOLERANCE = {torch.float32: 0.05, torch.bfloat16: 0.25, torch.float16: 0.25}
# A smaller gain than this is within the noise of a short race.
LEAST_GAIN = 1.02

# Runs that many steps, and returns the seconds of each.
Turn = Callable[[int], list[float]]


@dataclass(frozen=True)
class Times:
    """Milliseconds for each timed step."""

    ms: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.ms)

    @property
    def quartiles(self) -> tuple[float, float]:
        if len(self.ms) == 1:
            return self.ms[0], self.ms[0]
        low, _, high = statistics.quantiles(self.ms, method="inclusive")
        return low, high

    def over(self, other: "Times") -> float:
        """The median ratio of steps from the same round, which cancels a machine's slow spells."""
        return statistics.median(a / b for a, b in zip(self.ms, other.ms, strict=True))


def back_to_back(step: Callable[[], object], device: torch.device) -> Turn:
    """Steps as a script runs them: on a GPU the host waits only at the end of the turn."""

    def turn(steps: int) -> list[float]:
        marks = [clock.mark(device)]
        for _ in range(steps):
            step()
            marks.append(clock.mark(device))
        return [clock.milliseconds(start, end) / 1e3 for start, end in pairwise(marks)]

    return turn


def race(
    turns: Mapping[str, Turn],
    steps: int,
    on_turn: Callable[[], object] = lambda: None,
    warm_up: int | None = None,
) -> dict[str, Times]:
    """Collective. Each has one turn to warm up, and a turn's times are its slowest rank's.

    `warm_up` shortens that turn to so many steps after its first.
    """
    names, lengths = list(turns), turn_lengths(steps)
    lengths[0] = warm_up or lengths[0]
    times: dict[str, list[float]] = {name: [] for name in names}
    for number, length in enumerate(lengths):
        first = number % len(names)  # so that none always inherits the same one's heap
        for name in names[first:] + names[:first]:
            randomness.seed(number * dist.get_world_size() + dist.get_rank())  # for dropout
            dist.all_reduce(torch.zeros(1))  # a barrier that stays off the GPU
            ours = torch.tensor(turns[name](1 + length)[1:], dtype=torch.float64)
            everyone = [torch.empty_like(ours) for _ in range(dist.get_world_size())]
            dist.all_gather(everyone, ours)
            if number:
                times[name] += (1e3 * max(everyone, key=lambda row: float(row.sum()))).tolist()
            on_turn()
    return {name: Times(ms) for name, ms in times.items()}


def turn_lengths(steps: int) -> list[int]:
    timed = [min(STEPS_PER_TURN, steps - done) for done in range(0, steps, STEPS_PER_TURN)]
    return [timed[0], *timed]


def gap(start: Iterable[Tensor], ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> float:
    """Collective: the worst rank's `local_gap`."""
    worst = torch.tensor(local_gap(start, ours, theirs))
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return float(worst)


def local_gap(start: Iterable[Tensor], ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> float:
    """The distance between two sets of weights, over the distance that ours has moved.

    An absolute limit would pass anything at a low rate. NaN is infinite.
    """
    apart = moved = 0.0
    for before, one, other in zip(start, ours, theirs, strict=True):
        apart += float((one.float() - other.to(one.dtype).float()).norm()) ** 2
        moved += float((one.float() - before.detach().float()).norm()) ** 2
    share = math.sqrt(apart / moved) if moved > 0 else math.inf if apart or moved else 0.0
    return math.inf if math.isnan(share) else share
