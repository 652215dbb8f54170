"""A thread on each rank that answers the other ranks, whatever the script is doing.

It has a Gloo group of its own, connected as a tree. The system closes that group's sockets however
a process ends, so a closed connection proves that a rank has gone, which silence does not. Nothing
is sent while training goes well. Two messages are for one rank, and the rest are news for all:

    ask      A request to one of a rank's services.
    answer   The reply, with tensors or the reason why there are none.
    survey   The sender wants every rank's status.
    status   The sender's. One serves all the ranks that have asked lately.
    closed   The sender will ask that service nothing more.
    left     The sender has dropped that NCCL communicator, and its GPU has sent all that it will.
    failed   The sender cannot go on training, with the reason.
    gone     The sender's connection to that rank has closed.

Only the thread touches the group. Other threads hand it calls through a SimpleQueue, which takes no
lock that a signal handler or a finalizer could find held.
"""

import contextlib
import functools
import itertools
import logging
import multiprocessing.util
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp import _C
from fastdp.parallel.peers.lifetime import keep_forever, spare_in_forks
from fastdp.parallel.peers.mailbox import Message
from fastdp.parallel.peers.status import Progress, Status, note_waiting
from fastdp.parallel.peers.tree import Tree, nearest, path

log = logging.getLogger("fastdp")

Provider = Callable[[Any], Sequence[Tensor] | None]

LOG_SECONDS = 30
_THREAD_NAME = "fastdp-peers"
_STATUS_SECONDS = 0.8  # after which a neighbour counts as silent
_BETWEEN_STATUSES_SECONDS = 0.1
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.05
_PROBE_SECONDS = 0.5
_EXIT_POLL_SECONDS = 0.25
# For so long after the end of its script, a rank's GPU may still be working on what is asked for.
_NOT_YET_AT_EXIT_SECONDS = 10

_running: set["SideChannel"] = set()
os.register_at_fork(after_in_child=_running.clear)


def pause_since(start: float) -> float:
    """The seconds between two polls. Oversleeping then costs a few percent of the wait."""
    return min(max((time.monotonic() - start) / 16, _SHORTEST_PAUSE), _LONGEST_PAUSE)


class Answer(NamedTuple):
    """With every field empty, it means "not yet"."""

    tensors: list[Tensor] | None = None
    error: str = ""
    gone: int | None = None  # the rank that was asked, or one on the way to it


class Inquiry:
    """The answers to one round of requests. They come in for as long as the caller keeps it."""

    def __init__(self) -> None:
        self.answers: dict[int, Answer] = {}  # replaced whole, so any thread may walk it


@dataclass
class _Offer:
    provider: Provider | None  # None on a rank that only passes the requests on
    askers: set[int]  # the ranks that have yet to close the service


class SideChannel:
    """It runs while it has `users`, a GPU to watch, or a service that may still need it."""

    def __init__(self, gloo: Any, progress: Progress, device: torch.device, timeout: float):
        self.rank: int = gloo.rank()
        self.others = [rank for rank in range(gloo.size()) if rank != self.rank]
        self.timeout = timeout
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self.failure: tuple[int, str] | None = None  # the first rank to fail, and why
        self.progress = progress
        self._tree = Tree(gloo)
        self._first_gone: int | None = None  # those that go later may only have noticed that
        self._statuses: dict[int, tuple[float, Status]] = {}  # with the time of their arrival
        self._is_status_wanted, self._last_status = False, 0.0
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._numbers = itertools.count()
        # By the number of a request, the rank that was asked and who waits for it.
        self._requests: dict[int, tuple[int, weakref.ref[Inquiry]]] = {}
        self._shared_numbers = itertools.count()  # drawn in collective calls, so alike on all ranks
        self._offers: dict[int, _Offer] = {}
        self._open_services: set[int] = set()
        # By the number of an NCCL communicator: it and its device, and a rank that has dropped it.
        self._gpus: dict[int, tuple[weakref.ref[_C.Communicator], _C.Device]] = {}
        self._left: dict[int, int] = {}
        # The script's streams may be stuck behind a collective that waits for the rank that asks.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._last_probe = time.monotonic()
        self._script_ended: float | None = None
        self._stopping = False

    def start(self, user: object) -> None:
        self.users.add(user)
        spare_in_forks(self)
        _register_exit_handler(os.getpid())
        _running.add(self)
        threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True).start()

    @property
    def is_running(self) -> bool:
        return self in _running

    # For any thread

    def ask(self, requests: dict[int, Any], service: int) -> Inquiry:
        inquiry = Inquiry()
        self._calls.put(functools.partial(self._ask, weakref.ref(inquiry), requests, service))
        return inquiry

    def ask_for_statuses(self) -> float:
        """Returns the time, for `statuses_since`."""
        now = time.monotonic()
        self._calls.put(functools.partial(self._tree.publish, {"survey": None}))
        return now

    def statuses_since(self, start: float) -> dict[int, Status]:
        return {rank: s for rank, (arrival, s) in self._statuses.copy().items() if arrival >= start}

    def survey(self) -> tuple[dict[int, Status], set[int]]:
        """Waits briefly for the other ranks' statuses. Also returns the ranks that gave none.

        Those behind such a rank could not be asked, and are in neither.
        """
        start = self.ask_for_statuses()
        steps = max(len(path(self.rank, rank)) for rank in self.others)
        deadline = start + _STATUS_SECONDS + 2 * (steps - 1) * _LONGEST_PAUSE  # there and back
        while True:
            statuses = self.statuses_since(start)
            gone = self._tree.gone.copy()
            silent = nearest(self.rank, set(self.others) - statuses.keys() | gone)
            if silent <= gone or time.monotonic() >= deadline:
                return statuses, silent
            note_waiting()
            time.sleep(pause_since(start))

    def announce_failure(self, reason: str) -> None:
        self._calls.put(functools.partial(self._announce_failure, reason))

    def watch(self, communicator: _C.Communicator, gpu: _C.Device) -> None:
        """Ends its waits in NCCL when a rank has gone, which NCCL itself may never notice."""
        self._gpus[next(self._shared_numbers)] = weakref.ref(communicator), gpu

    def open_service(self, provider: Provider | None) -> int:
        """Returns its number. No rank may use that before every rank has made this call."""
        service = next(self._shared_numbers)
        self._open_services.add(service)
        if provider or len(self._tree.neighbours) > 1:
            self._offers[service] = _Offer(provider, {self.rank, *self.others})
        return service

    def close_service(self, service: int) -> None:
        self._calls.put(functools.partial(self._close_service, service))

    # On the thread

    def _run(self) -> None:
        try:
            if self._stream:  # for good: going back to the thread's first would start CUDA on GPU 0
                torch.cuda.set_stream(self._stream)
            while not self._stopping and (self.users or self._offers or self._gpus):
                self._poll()
            while not self._calls.empty():
                self._calls.get()()
            self._tree.flush()
            # The others take a second message only when they next poll.
            time.sleep(max(0, self._tree.last_used + 2 * _LONGEST_PAUSE - time.monotonic()))
        finally:
            if self._stopping:  # a GPU may have yet to send its last step, so we have not gone
                keep_forever(self._tree)
            else:
                self._tree.close()
            _running.discard(self)

    def _poll(self) -> None:
        if time.monotonic() > self._last_probe + _PROBE_SECONDS:
            self._probe()
        for message, tensors in self._tree.receive():
            self._receive(message, tensors)
            del tensors
        if self._is_status_wanted:
            self._publish_status()
        self._check_gpus()
        self._tree.flush()
        with contextlib.suppress(queue.Empty):
            self._next_call()()

    def _next_call(self) -> Callable[[], object]:
        """A `get` that finds the queue's lock free takes it, and works out the time that is left.
        If the thread was held up and none is, CPython waits for ever. So take the lock first.
        """
        with contextlib.suppress(queue.Empty):
            return self._calls.get_nowait()
        return self._calls.get(timeout=pause_since(self._tree.last_used))

    def _receive(self, message: Message, tensors: list[Tensor]) -> None:
        sender = message["from"]
        if "ask" in message:
            answer = self._answer(message["service"], message["request"])
            reply = {"answer": message["ask"], "ready": answer.tensors is not None}
            self._tree.send(sender, reply | {"error": answer.error}, answer.tensors or ())
        elif "answer" in message:
            answer = Answer(tensors if message["ready"] else None, message["error"])
            self._deliver(message["answer"], answer)
        elif "survey" in message:
            self._is_status_wanted |= sender != self.rank
        elif "status" in message:
            if sender != self.rank:
                self._statuses[sender] = time.monotonic(), Status(*message["status"])
        elif "closed" in message:
            self._remove_askers(message["closed"], {sender})
        elif "left" in message:
            self._left.setdefault(message["left"], sender)
        elif "gone" in message:
            self._note_gone(message["gone"])
        else:
            self.failure = self.failure or (sender, message["failed"])

    def _publish_status(self) -> None:
        """When one rank is late all ask, and each status goes to all."""
        if time.monotonic() > self._last_status + _BETWEEN_STATUSES_SECONDS:
            self._is_status_wanted, self._last_status = False, time.monotonic()
            self._tree.publish({"status": self.progress.status()})

    def _ask(self, inquiry: "weakref.ref[Inquiry]", requests: dict[int, Any], service: int) -> None:
        for rank, request in requests.items():
            self._requests[number := next(self._numbers)] = rank, inquiry
            if (gone := self._tree.gone_on_the_way_to(rank)) is None:
                self._tree.send(rank, {"ask": number, "service": service, "request": request})
            else:
                self._deliver(number, Answer(gone=gone))

    def _answer(self, service: int, request: Any) -> Answer:
        if not (offer := self._offers.get(service)) or not offer.provider:
            return Answer(error="it has no provider")
        try:
            if (tensors := offer.provider(request)) is not None:
                return Answer(tensors=[_sendable(tensor) for tensor in tensors])
        except Exception as error:
            return Answer(error=repr(error))
        if self._script_ended and time.monotonic() > self._script_ended + _NOT_YET_AT_EXIT_SECONDS:
            return Answer(error="its script ended before it got that far")
        return Answer()

    def _deliver(self, number: int, answer: Answer) -> None:
        if (request := self._requests.pop(number, None)) and (inquiry := request[1]()):
            inquiry.answers = inquiry.answers | {request[0]: answer}

    def _close_service(self, service: int) -> None:
        if service in self._open_services:
            self._open_services.remove(service)
            self._tree.publish({"closed": service})

    def _remove_askers(self, service: int, ranks: set[int]) -> None:
        if offer := self._offers.get(service):
            offer.askers -= ranks
            if not offer.askers:
                del self._offers[service]

    def _announce_failure(self, reason: str) -> None:
        if self.failure is None:
            self._tree.publish({"failed": reason})

    def _probe(self) -> None:
        """Only the ranks that something waits for, since Gloo keeps a record of each probe."""
        self._last_probe = time.monotonic()
        awaited = {rank for rank, inquiry in self._requests.values() if inquiry()}
        gpus = [gpu for _, gpu in list(self._gpus.values())]
        if any(_C.cuda_stream_state(gpu)[0] > _PROBE_SECONDS for gpu in gpus):
            awaited.update(self._tree.neighbours)  # the others' GPUs stall too, so they do the rest
        self._tree.probe(awaited)

    def _note_gone(self, gone: int) -> None:
        if self._first_gone is None:
            self._first_gone = gone
        for number, (rank, _) in list(self._requests.items()):
            if gone in path(self.rank, rank):
                self._deliver(number, Answer(gone=gone))
        for service in list(self._offers):
            self._remove_askers(service, self._tree.cut_off_by(gone))

    def _check_gpus(self) -> None:
        for number, (communicator, gpu) in list(self._gpus.items()):
            waited, failure = _C.cuda_stream_state(gpu)
            lost = self._left.get(number, self._first_gone)
            if failure:
                del self._gpus[number]
                self._announce_failure(failure)
            # Queued collectives are still good after their engine has been dropped.
            elif communicator() is None and not waited:
                del self._gpus[number]
                self._tree.publish({"left": number})
            elif waited > _PROBE_SECONDS and (self.failure or lost is not None):
                rank, reason = self.failure or (lost or 0, "")
                _C.cuda_rank_has_left(gpu, _C.rank_is_gone(rank, self.rank, reason))

    # At exit

    def end_script(self) -> None:
        self._script_ended = time.monotonic()
        for service in self._open_services.copy():
            self.close_service(service)

    def serve_until_peers_exit(self) -> None:
        """The last checkpoint is often saved after the other ranks have finished."""
        start, logged = time.monotonic(), False
        while (waited := time.monotonic() - start) < self.timeout:
            offers = list(self._offers.values())
            if not (askers := set().union(*(offer.askers for offer in offers)) - {self.rank}):
                return
            if self._is_awaited():
                return
            if not logged and (logged := waited > LOG_SECONDS):
                log.warning(
                    "rank %d has finished, and stays until rank %d has too, in case that one reads "
                    "its optimizer state or buffers",
                    *(self.rank, min(askers)),
                )
            time.sleep(min(max(waited / 4, 0.01), _EXIT_POLL_SECONDS))

    def _is_awaited(self) -> bool:
        """Whether a rank has begun a collective or a pass that this one will never join."""
        ours = self.progress.status()
        return any(
            theirs.collectives > ours.collectives or theirs.exchanges > ours.exchanges
            for theirs in self.survey()[0].values()
        )

    def stop(self) -> None:
        self._stopping = True


def _sendable(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or str(tensor.dtype).startswith("torch.q"):
        raise TypeError(f"a {tensor.layout} tensor of {tensor.dtype} cannot be sent")
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


@functools.cache
def _register_exit_handler(pid: int) -> None:
    """Unlike atexit, this also runs in a rank that multiprocessing has forked."""
    multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)


def _at_exit() -> None:
    """A thread that came back from torch while the interpreter was ending would abort it."""
    channels = list(_running)
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    is_failing = bool(error.code) if isinstance(error, SystemExit) else error is not None
    try:
        for channel in channels:
            channel.end_script()
        for channel in () if is_failing else channels:
            channel.serve_until_peers_exit()
    finally:
        for channel in channels:
            channel.stop()
        for thread in threading.enumerate():  # with those of channels that were already ending
            if thread.name == _THREAD_NAME:
                thread.join(2)
