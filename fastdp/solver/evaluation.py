"""Runs a net's test sets, with their batches split among the ranks."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from fastdp.errors import InputError
from fastdp.solver import feed, randomness
from fastdp.solver.caffe_net import TestNet
from fastdp.solver.config import SolverConfig
from fastdp.solver.net import Net
from fastdp.solver.objective import Objective


class OutputSums(NamedTuple):
    """One rank's part of a test: for each output, its sum and the number of passes that gave it."""

    outputs: dict[str, tuple[float, int]]
    interrupted: bool


def check(config: SolverConfig, net: Net) -> None:
    if net.tests and config.test_iter and len(config.test_iter) != len(net.tests):
        raise InputError(
            f"The solver has {len(config.test_iter)} test_iter and the net has {len(net.tests)} "
            "test sets. Give one test_iter for each set."
        )
    if not config.test_iter and any(feed.length(batches) is None for batches in net.tests):
        raise InputError("A test set has no length, so the solver needs a test_iter for each set.")


def share(config: SolverConfig, test_set: int, rank: int, ranks: int) -> int | None:
    """A rank's number of batches, when test_iter of them are split evenly among the ranks."""
    return len(range(rank, config.test_iter[test_set], ranks)) if config.test_iter else None


def run(
    objective: Objective, batches: Iterable[Any], passes: int | None, stop: Callable[[], bool]
) -> OutputSums:
    """A net in Python starts from its first batch each time. `passes` None is the whole set."""
    # Testing must not change what training draws next.
    with torch.no_grad(), _evaluating(objective.model), randomness.preserved(objective.device):
        if isinstance(batches, TestNet):
            return summed(batches.scores(objective.device), stop)
        chosen = batches if passes is None else itertools.islice(_cycle(batches), passes)
        return summed(map(objective, chosen), stop)


def summed(scores: Iterable[Mapping[str, torch.Tensor]], stop: Callable[[], bool]) -> OutputSums:
    sums: dict[str, tuple[torch.Tensor | float, int]] = {}
    interrupted = False
    for outputs in scores:
        if interrupted := stop():
            break
        for name, value in outputs.items():
            total, count = sums.get(name, (0.0, 0))
            sums[name] = (value.double() + total, count + 1)
    return OutputSums(
        {name: (float(total), count) for name, (total, count) in sums.items()}, interrupted
    )


def means(rank_sums: list[OutputSums]) -> dict[str, float]:
    parts: dict[str, list[tuple[float, int]]] = {}
    for sums in rank_sums:
        for name, part in sums.outputs.items():
            parts.setdefault(name, []).append(part)
    return {name: sum(t for t, _ in part) / sum(n for _, n in part) for name, part in parts.items()}


def _cycle(batches: Iterable[Any]) -> Iterator[Any]:
    while True:
        empty = True
        for batch in batches:
            empty = False
            yield batch
        if empty:
            raise InputError(
                "A test set gave no batch. It must hold at least one batch for every rank that "
                "tests, and be re-iterable: a list or DataLoader, not a generator."
            )


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    # Module by module: train() would wake a batch norm that the user has frozen.
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
