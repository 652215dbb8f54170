"""What fastdp has done for each model, and the closing line of `fastdp run`, which tells it."""

import functools
import os
import sys
from multiprocessing.util import Finalize
from typing import Any

import torch

from fastdp.launch import torchrun
from fastdp.messages import listed, printable, size_of
from fastdp.parallel.notices import Notices
from fastdp.parallel.options import Options
from fastdp.peak_memory import peak_bytes

# `fastdp run` sets it, to "on" unless the line is to be left out.
CLOSING_LINE = "FASTDP_CLOSING_LINE"
_MOST_MODELS = 3

_TRANSPORTS = {
    "none": "one rank, so nothing was sent",
    "torch": "{world_size} ranks on torch's reducer",
}

# Only under that variable, since they would pile up in a process that wraps many models.
kept: list["Tally"] = []
os.register_at_fork(after_in_child=kept.clear)


class Tally:
    """It holds no tensor, so it can outlive a model that the script drops before it ends."""

    def __init__(self, device: torch.device, options: Options) -> None:
        self.steps = self.fused_steps = 0
        self.steps_apart = 0  # under averaging, since the last average
        self.without_kernel: set[str] = set()  # the classes of such optimizers
        self.engine: dict[str, Any] = {}  # the model's stats(), as of its latest plan
        self.uncounted_bytes = 0  # what other GPUs can open is not from torch's allocator
        self.limits: list[str] = []  # what rank 0 has logged
        self.device, self._averaging = device, options.averaging

    def keep(self, notices: Notices) -> None:
        self.limits = notices.logged
        if CLOSING_LINE in os.environ:
            kept.append(self)
            if os.environ[CLOSING_LINE] and torchrun.rank_and_size()[0] == 0:
                _print_at_exit(os.getpid())

    def describe(self) -> str:
        engine = self.engine
        steps = f"{self.fused_steps:,} of {max(self.steps, self.fused_steps):,} steps fused"
        if self.without_kernel:
            steps += f" (there is no kernel for {listed(sorted(self.without_kernel))})"
        transport = _TRANSPORTS.get(engine["transport"], "{world_size} ranks on {transport}")
        parts = [
            steps,
            transport.format_map(engine),
            "gradients and optimizer state sharded" if engine["shard"] else "not sharded",
            f"compressed to {engine['compress']}" if engine["compress"] else "not compressed",
        ]
        if self._averaging:
            compressed = parts[3:] if engine["compress"] else []
            parts[2:] = [*compressed, f"weights averaged every {self._averaging.every} steps"]
        if self.steps_apart:
            parts[-1] += (
                f", but not after the last {self.steps_apart}, so only state_dict() could give "
                "their mean"
            )
        return "; ".join(parts)


def peak_bytes_with(device: torch.device, tallies: list[Tally]) -> int:
    return peak_bytes(device) + max((tally.uncounted_bytes for tally in tallies), default=0)


def limits() -> list[str]:
    return list(dict.fromkeys(printable(limit) for tally in kept for limit in tally.limits))


def closing_line() -> str:
    trained = [tally for tally in kept if tally.steps or tally.fused_steps] or kept[-1:]
    models = [tally.describe() for tally in trained]
    if len(models) > 1:
        numbered = [f"model {number}: {text}" for number, text in enumerate(models, 1)]
        alike = len(set(models)) == 1
        models = [f"each of {len(models)} models: {models[0]}"] if alike else numbered
    device = trained[-1].device
    memory = size_of(peak_bytes_with(device, kept))
    where = "rank 0's GPU" if device.type == "cuda" else "rank 0"
    line = f"fastdp: {'; '.join(models[-_MOST_MODELS:])}; peak memory {memory} on {where}."
    return " ".join([line, *(f"Note: {limit}" for limit in limits())])


@functools.cache
def _print_at_exit(pid: int) -> None:
    """Unlike atexit, this also runs in a rank that multiprocessing has forked."""

    def print_line() -> None:
        if not (sys.exc_info()[1] or hasattr(sys, "last_value")):  # or it would bury the error
            if sys.stdout and not sys.stdout.closed:
                sys.stdout.flush()
            print(closing_line(), file=sys.stderr)

    Finalize(None, print_line, exitpriority=-1)
