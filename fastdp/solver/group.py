"""What a solver's ranks tell each other: losses, requests and small objects."""

import enum
import io
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from fastdp.errors import DeadlineError, FastdpError, InputError, TrainingError
from fastdp.parallel.options import timeout_seconds
from fastdp.parallel.peers import Peers

T = TypeVar("T")

_MAX_VALUES = 3
# An error reaches the other ranks as the first of these that it is an instance of.
_ERRORS = InputError, TrainingError, DeadlineError, FastdpError


class Call(enum.IntEnum):
    """Begins every message, so that ranks which are out of step raise an error."""

    START = 0
    STEP = 1
    UPDATE = 2
    TEST = 3
    SNAPSHOT = 4
    BCAST = 5


class SolverGroup:
    """The solver's collectives. Making one is collective too."""

    def __init__(self, device: torch.device, fuse_options: Mapping[str, Any]) -> None:
        if (timeout := fuse_options.get("timeout")) is not None:
            timeout = timeout_seconds(timeout)
        ranks = Peers(fuse_options.get("process_group"), device, timeout)
        self.ranks = ranks
        self.rank = ranks.rank
        self.size = ranks.size

    def all_gather_scalars(self, call: Call, iteration: int, *values: float) -> list[list[float]]:
        """Returns one list for each of `values`, with that value from every rank."""
        if self.size == 1:
            return [[value] for value in values]
        padding = [0.0] * (_MAX_VALUES - len(values))
        ours = torch.tensor([call, iteration, *values, *padding], dtype=torch.float64, device="cpu")
        calls, iterations, *columns = torch.stack(self.ranks.all_gather(ours), 1).tolist()
        for rank, header in enumerate(zip(calls, iterations, strict=True)):
            if header != (calls[0], iterations[0]):
                raise TrainingError(
                    f"The ranks are out of step: rank 0 is at {_describe(calls[0], iterations[0])}"
                    f" and rank {rank} at {_describe(*header)}. Every rank must make the same "
                    "calls to the solver, and restore the same snapshot."
                )
        return columns[: len(values)]

    def share_losses(
        self, iteration: int, losses: list[float], requests: tuple[bool, bool]
    ) -> tuple[list[list[float]], bool, bool]:
        """Returns every rank's loss for each of `losses`, and whether any made each request."""
        *earlier, latest = losses
        row, stops, snapshots = self.all_gather_scalars(Call.UPDATE, iteration, latest, *requests)
        rows = []
        if earlier:
            ours = torch.tensor(earlier, dtype=torch.float64, device="cpu")
            rows = torch.stack(self.ranks.all_gather(ours), 1).tolist()
        return [*rows, row], any(stops), any(snapshots)

    def all_gather_object(self, call: Call, iteration: int, value: T) -> list[T]:
        """Every rank's `value`, on every rank. It may hold only tensors and plain values."""
        if self.size == 1:
            return [value]
        self.all_gather_scalars(call, iteration)
        torch.save(value, file := io.BytesIO())
        parts = self.ranks.all_gather_bytes(file.getvalue())
        return [torch.load(io.BytesIO(part), weights_only=True) for part in parts]

    def on_rank_0(self, call: Call, iteration: int, work: Callable[[], object]) -> None:
        """Runs `work` on rank 0. The other ranks wait for it, and raise its error too."""
        try:
            if self.rank == 0:
                work()
        except FastdpError as error:
            kind = next(i for i, known in enumerate(_ERRORS) if isinstance(error, known))
            self.all_gather_object(call, iteration, (kind, str(error)))
            raise
        failures: list[tuple[int, str] | None] = self.all_gather_object(call, iteration, None)
        if failure := failures[0]:
            raise _ERRORS[failure[0]](failure[1])


def _describe(call: float, iteration: float) -> str:
    return f"{Call(int(call)).name.lower()} (iteration {int(iteration)})"
