"""Finds out what the other ranks are doing, when a wait for them takes too long or fails.

A collective cannot tell which rank is missing, and a rank that is stuck in the script's own barrier
cannot say so. So each rank has a thread that follows these messages in the store:

    request   One rank asks. Each thread writes its rank's status under a key of its own.
    report    The rank that asked publishes all the statuses. A dead or stopped rank has none.
    failed    A rank's engine has failed, with the reason.
    left      Rank 0, which may host the store, is about to exit.

While all is well there are no messages, and each poll costs one look-up.
"""

import atexit
import contextlib
import json
import sys
import threading
import time
import traceback
import weakref
from typing import Any, NamedTuple

import torch.distributed as dist

from fastdp import torch_compat
from fastdp.parallel.cluster.channel import Channel, is_over_tcp

_TOPIC = "status"
_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 0.8
_WAITING_WITHIN = 0.3

_running: "weakref.WeakSet[StatusChannel]" = weakref.WeakSet()


class Status(NamedTuple):
    waiting: bool  # whether the rank is waiting for others, inside fastdp
    collectives: int  # how many it has started on the script's process group
    started: int  # how many it has started on fastdp's own Gloo group
    inside: str  # the torch.distributed function that its main thread is in, or ""


class Report(NamedTuple):
    requested_at: float  # by this rank's monotonic clock
    statuses: dict[int, Status]


def _distributed_call() -> str:
    frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    names = [f.f_code.co_name for f, _ in frames if f.f_globals is vars(dist.distributed_c10d)]
    return names[-1] if names else ""


class StatusChannel(Channel):
    last_waited = 0.0  # for the whole process, whichever engine it waited in

    def __init__(self, store: dist.Store, group: dist.ProcessGroup) -> None:
        super().__init__("fastdp-status", store, _POLL_SECONDS)
        self._group = group
        self._rank, self._size = group.rank(), group.size()
        self._may_host_store = self._rank == 0 and is_over_tcp(store)
        # When this rank saw each request. All ranks see them in one order, so they number alike.
        self._request_times: list[float] = []
        self._wanted_since = -1.0
        self._reason: str | None = None
        self.started = 0
        self.report = Report(-1.0, {})
        self.failure: tuple[int, str] | None = None  # the first rank to fail, and why
        self.thread.start()
        _running.add(self)

    def request(self) -> None:
        """Has `report` renewed soon."""
        self._wanted_since = time.monotonic()

    def request_and_wait(self) -> Report | None:
        """None if the store does not answer."""
        self.request()
        since = self._wanted_since
        # A request that is under way may have to end first.
        deadline = since + 2 * _ANSWER_SECONDS + 5 * _POLL_SECONDS
        while self.report.requested_at < since - _POLL_SECONDS:
            if not self.thread.is_alive():  # the last report may yet say why the host has gone
                return self.report if 0 < len(self.report.statuses) < self._size else None
            if time.monotonic() > deadline:
                return None
            StatusChannel.last_waited = time.monotonic()
            time.sleep(0.01)
        return self.report

    def announce_failure(self, reason: str) -> None:
        self._reason = reason

    def poll(self) -> bool:
        try:
            return self._exchange_messages()
        except RuntimeError:
            return False  # the store has gone, which the next wait that fails will report

    def finish(self) -> None:
        if self.poll() and self._may_host_store:
            with contextlib.suppress(RuntimeError):
                self._post(left=True)
                time.sleep(2.5 * _POLL_SECONDS)  # this object keeps the store up meanwhile

    def _exchange_messages(self) -> bool:
        """False once the store is about to go."""
        for message in map(json.loads, self.read(_TOPIC)):
            if "left" in message:
                return False
            self._receive(message)
        last_request = self._request_times[-1] if self._request_times else -1.0
        if self._reason is not None and self.failure is None:
            self._post(failed=self._rank, reason=self._reason)
        elif last_request < self._wanted_since - _POLL_SECONDS:
            # Another rank's request serves as well.
            self.post(_TOPIC, json.dumps({"request": self._rank}), unless_overtaken=True)
            return self._exchange_messages()
        return True

    def _post(self, **message: Any) -> None:
        self.post(_TOPIC, json.dumps(message))

    def _receive(self, message: dict[str, Any]) -> None:
        if "failed" in message:
            self.failure = self.failure or (message["failed"], message["reason"])
        elif "report" in message:
            statuses = {int(rank): Status(*status) for rank, status in message["statuses"].items()}
            self.report = Report(self._request_times[message["report"]], statuses)
        else:
            number = len(self._request_times)
            self._request_times.append(time.monotonic())
            self._store.set(f"rank/{self._rank}", json.dumps([number, self._own_status()]))
            if message["request"] == self._rank:
                self._post(report=number, statuses=self._collect(number))

    def _own_status(self) -> Status:
        waiting = time.monotonic() - StatusChannel.last_waited < _WAITING_WITHIN
        collectives = torch_compat.collectives_started(self._group)
        return Status(waiting, collectives, self.started, _distributed_call())

    def _collect(self, number: int) -> dict[int, Any]:
        statuses: dict[int, Any] = {}
        deadline = time.monotonic() + _ANSWER_SECONDS
        while len(statuses) < self._size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 4)
            for rank in set(range(self._size)).difference(statuses):
                if self._store.check([key := f"rank/{rank}"]):
                    answered, status = json.loads(self._store.get(key))
                    if answered >= number:
                        statuses[rank] = status
        return statuses


@atexit.register
def _stop_all() -> None:
    """A thread that came back from the store while the interpreter was ending would abort it."""
    channels = list(_running)
    for channel in channels:
        channel.stop()
    for channel in channels:
        channel.thread.join(2)
