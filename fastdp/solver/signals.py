"""Turns signals into requests that the loop answers between iterations."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

# One Ctrl-C can arrive twice: from the terminal, and again from the launcher.
_ECHO_SECONDS = 1.0

_NUMBERS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    # Python lets only the main thread set handlers.
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in _NUMBERS if is_main}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)


class Requests:
    """A signal's effect is "stop", which also leaves a snapshot, or "snapshot", or "none"."""

    def __init__(self) -> None:
        self.effects: dict[int, str] = dict.fromkeys(_NUMBERS, "stop") | {signal.SIGHUP: "snapshot"}
        self.stop = False
        self.snapshot = False
        self._stop_time = 0.0

    def take(self) -> tuple[bool, bool]:
        """Whether to stop, and whether to snapshot. A snapshot is asked for once."""
        snapshot = self.snapshot
        if snapshot:
            self.snapshot = False
        return self.stop, snapshot

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        _shield_forks()
        try:
            with handled_by(self._handle):
                yield
        finally:
            self.stop = self.snapshot = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.effects[number] == "none":
            return
        if self.effects[number] == "snapshot":
            self.snapshot = True
        elif not self.stop:
            self.stop, self._stop_time = True, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._stop_time > _ECHO_SECONDS:
            raise KeyboardInterrupt


@functools.cache
def _shield_forks() -> None:
    """Puts what is forked while we listen in a process group of its own.

    torchrun signals a rank's whole group. That would kill a DataLoader's workers, and with them the
    rank, before its snapshot. They end by themselves when the rank does.
    """

    def leave_group() -> None:
        listener = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        if isinstance(listener, Requests):
            os.setpgid(0, 0)
            # Or nothing could end a child that sets no handlers of its own.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    os.register_at_fork(after_in_child=leave_group)
