"""Finds out where the other ranks are when a wait for them goes wrong.

A collective cannot tell which rank is missing, and a rank that is stuck in the script's own
barrier cannot say so. So each rank keeps a thread that follows a log in the process group's store:

    call      one rank asks; each thread writes what its rank is doing under a key of its own
    roll      the rank that asked publishes the answers. A dead or stopped rank gave none.
    failed    a rank's engine has failed, and why
    left      rank 0, which may host the store, is about to exit

While all is well the log stays empty, and costs one look-up per rank and poll.
"""

import atexit
import json
import sys
import threading
import time
import traceback
import weakref
from typing import Any, NamedTuple

import torch.distributed as dist

_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 0.8
_WAITING_WITHIN = 0.3

_running: "weakref.WeakSet[RollCall]" = weakref.WeakSet()


class Answer(NamedTuple):
    waiting: bool  # inside fastdp, for other ranks
    collectives: int  # started on the script's process group
    started: int  # on fastdp's own Gloo group
    inside: str  # the torch.distributed function that the main thread is in, or ""


class Roll(NamedTuple):
    called_at: float  # by this rank's monotonic clock
    answers: dict[int, Answer]


def _distributed_call() -> str:
    frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    names = [f.f_code.co_name for f, _ in frames if f.f_globals is vars(dist.distributed_c10d)]
    return names[-1] if names else ""


class RollCall:
    """Only the thread touches the store, whose host may be the very rank that is frozen."""

    last_waited = 0.0  # for the whole process, whichever engine it waited in

    def __init__(self, store: dist.Store, group: dist.ProcessGroup) -> None:
        self._store = store
        self._group: Any = group
        self._rank, self._size = group.rank(), group.size()
        self._next_event = 0
        self._called_at = -1.0
        self._call_times: dict[int, float] = {}
        self._wanted_since = -1.0
        self._reason: str | None = None
        self._stopping = threading.Event()
        self.started = 0
        self.roll = Roll(-1.0, {})
        self.failure: tuple[int, str] | None = None  # the first rank to fail, and why
        self._thread = threading.Thread(target=self._serve, name="fastdp-roll-call", daemon=True)
        self._thread.start()
        _running.add(self)

    def own_answer(self) -> Answer:
        waiting = time.monotonic() - RollCall.last_waited < _WAITING_WITHIN
        collectives = self._group._get_sequence_number_for_group()
        return Answer(waiting, collectives, self.started, _distributed_call())

    def ask(self) -> None:
        self._wanted_since = time.monotonic()

    def ask_and_wait(self) -> Roll | None:
        """None if the store does not answer."""
        self.ask()
        since = self._wanted_since
        # A call that is under way may have to end first.
        deadline = since + 2 * _ANSWER_SECONDS + 5 * _POLL_SECONDS
        while self.roll.called_at < since - _POLL_SECONDS:
            if not self._thread.is_alive():  # the last roll may yet say why the host has gone
                return self.roll if 0 < len(self.roll.answers) < self._size else None
            if time.monotonic() > deadline:
                return None
            RollCall.last_waited = time.monotonic()
            time.sleep(0.01)
        return self.roll

    def announce_failure(self, reason: str) -> None:
        self._reason = reason

    def stop(self) -> None:
        if self._thread.is_alive():  # in a forked child it is not, and the lock may be stuck
            self._stopping.set()

    def _serve(self) -> None:
        host = self._store
        while isinstance(host, dist.PrefixStore):
            host = host.underlying_store
        remote = isinstance(host, dist.TCPStore)
        try:
            if remote:  # a connection of our own, which the script's waits cannot hold up
                self._store = self._store.clone()  # type: ignore[attr-defined]
            while self._take_turn():
                if self._stopping.wait(_POLL_SECONDS):
                    if self._take_turn() and remote and self._rank == 0:
                        self._post({"left": True})
                        time.sleep(2.5 * _POLL_SECONDS)  # `host` keeps the store up meanwhile
                    return
        except RuntimeError:
            pass  # the store has gone, which the next wait that fails will report

    def _take_turn(self) -> bool:
        """False once the store is about to go."""
        while self._store.check([key := f"event/{self._next_event}"]):
            number, self._next_event = self._next_event, self._next_event + 1
            event = json.loads(self._store.get(key))
            if "left" in event:
                return False
            self._handle(number, event)
        if self._reason is not None and self.failure is None:
            self._post({"failed": self._rank, "reason": self._reason})
        elif self._called_at < self._wanted_since - _POLL_SECONDS:
            self._post({"call": self._rank}, retry=False)  # or else another rank has called
            return self._take_turn()
        return True

    def _post(self, event: dict[str, Any], retry: bool = True) -> None:
        text, number = json.dumps(event), self._next_event
        while self._store.compare_set(f"event/{number}", "", text).decode() != text and retry:
            number += 1

    def _handle(self, number: int, event: dict[str, Any]) -> None:
        if "failed" in event:
            self.failure = self.failure or (event["failed"], event["reason"])
        elif "roll" in event:
            answers = {int(rank): Answer(*answer) for rank, answer in event["answers"].items()}
            self.roll = Roll(self._call_times.pop(event["roll"]), answers)
        else:
            self._called_at = self._call_times[number] = time.monotonic()
            self._store.set(f"answer/{self._rank}", json.dumps([number, self.own_answer()]))
            if event["call"] == self._rank:
                self._post({"roll": number, "answers": self._collect(number)})

    def _collect(self, number: int) -> dict[int, Any]:
        answers: dict[int, Any] = {}
        deadline = time.monotonic() + _ANSWER_SECONDS
        while len(answers) < self._size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 4)
            for rank in set(range(self._size)).difference(answers):
                if self._store.check([key := f"answer/{rank}"]):
                    answered, answer = json.loads(self._store.get(key))
                    if answered >= number:
                        answers[rank] = answer
        return answers


@atexit.register
def _stop_all() -> None:
    """A thread that came back from the store while the interpreter was ending would abort it."""
    calls = list(_running)
    for call in calls:
        call.stop()
    for call in calls:
        call._thread.join(2)
