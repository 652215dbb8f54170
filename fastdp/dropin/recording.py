"""`run_dir`: statistics for a script that makes no Monitor, and does not say what it is doing."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from fastdp import torch_compat
from fastdp.monitor.monitor import Monitor
from fastdp.monitor.recorder import Recorder
from fastdp.parallel.wrapper import DistributedDataParallel

# Only the model that was wrapped last is recorded.
_recording = contextlib.ExitStack()


def start(model: DistributedDataParallel, run_dir: str) -> None:
    """Collective. The record ends with `stop`, or when Python exits."""
    monitor = _recording.enter_context(Monitor(model, run_dir))
    timer = _LoaderTimer(monitor._recorder, model)
    _recording.callback(torch_compat.intercept_data_loaders(timer.fetch))


def stop() -> None:
    _recording.close()


class _LoaderTimer:
    """Times every DataLoader, and tells a training loop from an evaluation by the model's mode."""

    def __init__(self, recorder: Recorder, model: DistributedDataParallel) -> None:
        self._recorder = recorder
        self._module = model.module
        self._thread = os.getpid(), threading.get_ident()
        # The latest iterator, and the latest that a training pass followed. Weak references,
        # since an iterator's workers end only when it is freed.
        self._latest: weakref.ref[object] | None = None
        self._training: weakref.ref[object] | None = None
        self._passes = 0

    def fetch(self, load: Callable[[], Any], iterator: object, workers: int) -> Any:
        # The script does not wait for what another thread, or a forked worker, loads.
        if (os.getpid(), threading.get_ident()) != self._thread:
            return load()
        recorder = self._recorder
        if recorder.forward_passes != self._passes:
            self._training, self._passes = self._latest, recorder.forward_passes
        self._latest = weakref.ref(iterator)
        # Some loops call train() only once they have the batch, and some train in eval() mode.
        if self._module.training or self._latest == self._training:
            return recorder.fetch(load, SimpleNamespace(num_workers=workers), None)
        recorder.switch_outside_phases("test")  # until the loop ends, or training goes on
        try:
            return load()
        except StopIteration:
            recorder.switch_outside_phases("other")
            raise
