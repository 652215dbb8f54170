"""Turns signals into requests that the loop answers between iterations."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

# One Ctrl-C can arrive twice: from the terminal, and again from the launcher.
_ECHO_SECONDS = 1.0


@contextlib.contextmanager
def handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    # Python lets only the main thread set handlers.
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)


class Requests:
    """SIGINT and SIGTERM ask for a snapshot and a stop, SIGHUP for a snapshot."""

    def __init__(self) -> None:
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
        try:
            with handled_by(self._handle):
                yield
        finally:
            self.stop = self.snapshot = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGHUP:
            self.snapshot = True
        elif not self.stop:
            self.stop, self._stop_time = True, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._stop_time > _ECHO_SECONDS:
            raise KeyboardInterrupt
