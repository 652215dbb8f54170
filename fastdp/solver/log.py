"""What a run prints: Caffe's log lines, and a progress bar on a terminal."""

import contextlib
import datetime
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fastdp import files
from fastdp.messages import printable, warn

FILE_NAME = "train.log"


def stamped(line: str, severity: str = "I") -> str:
    """Adds glog's prefix, from which the tools that parse Caffe's logs take the time."""
    return f"{severity}{datetime.datetime.now():%m%d %H:%M:%S.%f} {os.getpid():5d} fastdp] {line}"


class Output(NamedTuple):
    name: str
    value: float
    loss_weight: float

    def __str__(self) -> str:
        weight = self.loss_weight
        weighted = f" (* {weight:g} = {weight * self.value:g} loss)" if weight else ""
        return f"{self.name} = {self.value:g}{weighted}"


class Log:
    """Lines go to stderr, and after `open` to a file too; or nowhere, if not `enabled`."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._path: Path | None = None
        self._bar: Any = None
        # The time and the iteration from which the next line's speed is measured.
        self._displayed: tuple[float, int] | None = None

    def open(self, folder: Path) -> None:
        files.prepare_folder(folder, "the run folder")
        self._path = folder.absolute() / FILE_NAME

    def info(self, line: str, severity: str = "I") -> None:
        if not self._enabled:
            return
        line = printable(line)
        self.record(line, severity)
        # A terminal or pipe that has gone away must not end the training.
        with contextlib.suppress(OSError):
            if self._bar is not None:
                self._bar.write(line, file=sys.stderr)
            else:
                print(line if _on_terminal() else stamped(line, severity), file=sys.stderr)

    def warning(self, line: str) -> None:
        self.info(line, "W")

    def record(self, line: str, severity: str) -> None:
        """Writes to the log file only."""
        if self._path is None:
            return
        try:
            with open(self._path, "a", encoding="utf-8") as file:
                print(stamped(printable(line), severity), file=file)
        except OSError as error:
            warn(f"Cannot write to the log {files.shown(self._path)}: {error.strerror}.")

    def start_clock(self, iteration: int) -> None:
        """A running clock goes on, so a loop of step(1) logs its true rate."""
        self._displayed = self._displayed or (time.perf_counter(), iteration)

    def stop_clock(self) -> None:
        self._displayed = None

    def loss(self, iteration: int, interval: int, loss: float) -> None:
        assert self._displayed is not None
        then, before = self._displayed
        seconds = time.perf_counter() - then
        self._displayed = time.perf_counter(), iteration
        speed = f"{(iteration - before) / seconds:g} iter/s, {seconds:g}s/{interval} iters"
        self.info(f"Iteration {iteration} ({speed}), loss = {loss:g}")

    def outputs(self, phase: str, outputs: Iterable[Output]) -> None:
        for index, output in enumerate(outputs):
            self.info(f"    {phase} net output #{index}: {output}")

    @contextlib.contextmanager
    def progress(self, start: int, end: int) -> Iterator[None]:
        # step(1) in a loop would flicker.
        if self._enabled and end - start > 1 and _on_terminal():
            self._bar = progress_bar(start, end, "iter")
        try:
            yield
        finally:
            if self._bar is not None:
                self._bar.close()
                self._bar = None

    def advance(self, loss: float, rate: float) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(f"loss {loss:.4g}, lr {rate:.3g}", refresh=False)
            self._bar.update()


def _on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def progress_bar(start: int, end: int | None, unit: str) -> Any:
    """A tqdm, which shows only on a terminal."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        # tqdm's defaults start a thread and make a semaphore that outlives a killed process.
        monitor_interval = 0
        _lock = threading.RLock()

    return Bar(
        initial=start, total=end, unit=unit, miniters=1, smoothing=0.05, leave=False,
        dynamic_ncols=True, disable=not _on_terminal(),
    )  # fmt: skip
