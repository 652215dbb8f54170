"""Watches the ranks of one machine, passes signals on to them, and ends them all when one fails."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 2
# After a signal, one rank may still be saving a checkpoint when another has already ended.
_GRACE_AFTER_SIGNAL_SECONDS = 30
# A terminal would send these to a script's children too.
_FOR_CHILDREN_TOO = (signal.SIGINT, signal.SIGQUIT, signal.SIGSTOP, signal.SIGCONT)


class Supervisor:
    """`add` each rank inside a `with` block. None of them outlives the block."""

    def __init__(self) -> None:
        self._polls: dict[int, Callable[[], int | None]] = {}
        self._grace = _GRACE_SECONDS
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *_: object) -> None:
        """The ranks get some time to end by themselves, and as long again after SIGTERM."""
        try:
            for number in (signal.SIGTERM, signal.SIGKILL):
                self._wait_for_exits()
                self._send(number)
            self._wait_for_exits()
        finally:
            for taken, handler in self._previous_handlers.items():
                signal.signal(taken, handler)

    def add(self, pid: int, poll: Callable[[], int | None]) -> None:
        """`poll` gives its exit code, or None while it runs. Signal handlers call it too."""
        self._polls[pid] = poll

    def forward(self, numbers: Sequence[int]) -> None:
        """From now on these signals go to the ranks instead of this process."""
        for number in numbers:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                self._handle(number, self._forward)

    def wait(self, has_reported_failure: Callable[[], bool] = bool) -> list[int | None]:
        """Until all ranks have succeeded or one has failed. Returns their exit codes so far."""
        if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            self._handle(signal.SIGTSTP, self._suspend)
        while True:
            # Before the reports, since a rank reports before it exits. They are polled, because
            # a killed rank's loader workers keep its pipes open.
            codes = [poll() for poll in self._polls.values()]
            if has_reported_failure() or any(codes) or None not in codes:
                return codes
            time.sleep(_POLL_SECONDS)

    def _handle(self, number: int, handler: Callable[[int, object], None]) -> None:
        if threading.current_thread() is threading.main_thread():  # or Python would refuse
            self._previous_handlers[number] = signal.signal(number, handler)

    def _forward(self, number: int, _: object) -> None:
        self._grace = _GRACE_AFTER_SIGNAL_SECONDS
        self._send(number)

    def _suspend(self, number: int, _: object) -> None:
        """Ctrl-Z. A rank in a session of its own would ignore SIGTSTP, so it gets SIGSTOP."""
        self._send(signal.SIGSTOP)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)  # returns when the shell continues this process
        signal.signal(number, self._suspend)
        self._send(signal.SIGCONT)

    def _running(self) -> list[int]:
        return [pid for pid, poll in self._polls.items() if poll() is None]

    def _send(self, number: int) -> None:
        for pid in self._running():
            with contextlib.suppress(ProcessLookupError):
                to_group = number in _FOR_CHILDREN_TOO and os.getpgid(pid) == pid
                (os.killpg if to_group else os.kill)(pid, number)

    def _wait_for_exits(self) -> None:
        deadline = time.monotonic() + self._grace
        while self._running() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
