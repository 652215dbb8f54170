"""Caffe's settings for a whole process. None of them starts CUDA, so a parent may still fork."""

import contextlib
import operator
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fastdp import clock
from fastdp.errors import InputError
from fastdp.launch import torchrun
from fastdp.launch.devices import checked_gpus
from fastdp.solver.log import stamped


@dataclass
class Settings:
    on_gpu: bool = False
    gpu: int = 0
    count: int = 1
    rank: int = 0
    seed: int = 0

    def device(self) -> torch.device:
        if not self.on_gpu:
            return torch.device("cpu")
        fix = "To train on CPUs, call caffe.set_mode_cpu() in place of caffe.set_mode_gpu()."
        return checked_gpus([self.gpu], "The script", fix)[0]


settings = Settings()
# The moment at which timers now start and stop, if that is not the present.
_past: clock.Mark | None = None


def set_mode_gpu() -> None:
    settings.on_gpu = True


def set_mode_cpu() -> None:
    settings.on_gpu = False


def set_device(device_id: int) -> None:
    """Has no effect in CPU mode."""
    settings.gpu = _at_least(0, device_id, "set_device")


def set_solver_count(count: int) -> None:
    settings.count = _at_least(1, count, "set_solver_count")


def set_solver_rank(rank: int) -> None:
    settings.rank = _at_least(0, rank, "set_solver_rank")


def solver_count() -> int:
    """Also under `fastdp train`, for Python layers that read their own data."""
    return settings.count if settings.count > 1 else torchrun.rank_and_size()[1]


def solver_rank() -> int:
    return settings.rank if settings.count > 1 else torchrun.rank_and_size()[0]


def set_random_seed(seed: int) -> None:
    settings.seed = _at_least(0, seed, "set_random_seed")
    torch.manual_seed(seed)


def set_multiprocess(value: bool) -> None:
    """Changes nothing: every solver has a process of its own."""


def init_log(level: int = 0, stderr: bool = True) -> None:
    """Changes nothing: the log needs no setting up, and always goes to stderr."""


def log(message: str) -> None:
    print(stamped(str(message)), file=sys.stderr)


class Timer:
    """`ms` is the time from `start()` to `stop()`, on the device of the current mode."""

    def __init__(self) -> None:
        self._start: clock.Mark | None = None
        self._stop: clock.Mark | None = None

    def start(self) -> None:
        self._device = settings.device()
        self._called = clock.mark(self._device)
        self._start, self._stop = self._called if _past is None else _past, None

    def stop(self) -> None:
        if self._start is not None and self._stop is None:
            if self._start is _past:  # it times only what the callback does
                self._start, self._stop = self._called, clock.mark(self._device)
            else:
                self._stop = clock.mark(self._device) if _past is None else _past

    @property
    def ms(self) -> float:
        """Stops a timer that is running. 0 for one that never ran."""
        self.stop()
        if self._start is None or self._stop is None:
            return 0.0
        return clock.milliseconds(self._start, self._stop)


@contextlib.contextmanager
def timers_set_to(moment: clock.Mark | None) -> Iterator[None]:
    global _past
    _past = moment
    try:
        yield
    finally:
        _past = None


def _at_least(least: int, value: int, function: str) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise InputError(f"{function} takes a whole number, {least} or more; got {value!r}.")
    return operator.index(value)
