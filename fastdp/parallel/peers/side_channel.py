"""A thread on each rank that answers the other ranks, whatever the script is doing.

It has a Gloo group of its own. The system closes that group's sockets however a process ends, so a
closed connection proves that a rank has gone, which silence does not. The messages are:

    ask      A request for a rank's status, or to one of its services.
    answer   The reply, with tensors or the reason why there are none.
    closed   The sender will ask that service nothing more.
    left     The sender has dropped that NCCL communicator, and its GPU has sent all that it will.
    failed   The sender cannot go on training, with the reason.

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
from fastdp.parallel.peers.mailbox import Mailbox, Message
from fastdp.parallel.peers.status import Progress, Status, note_waiting

log = logging.getLogger("fastdp")

Provider = Callable[[Any], Sequence[Tensor] | None]

LOG_SECONDS = 30
_THREAD_NAME = "fastdp-peers"
_STATUS_SECONDS = 0.8  # after which a rank counts as silent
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

    status: Sequence[Any] | None = None
    tensors: list[Tensor] | None = None
    error: str = ""
    is_gone: bool = False


class Inquiry:
    """The answers to one round of requests. They come in for as long as the caller keeps it."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.answers: dict[int, Answer] = {}  # replaced whole, so any thread may walk it

    def statuses(self) -> dict[int, Status]:
        return {rank: Status(*a.status) for rank, a in self.answers.items() if a.status}


@dataclass
class _Offer:
    provider: Provider
    askers: set[int]  # the ranks that have yet to close the service


class SideChannel:
    """It runs while it has `users`, a GPU to watch, or a provider that some rank may still ask."""

    def __init__(self, gloo: Any, progress: Progress, device: torch.device, timeout: float):
        self.rank: int = gloo.rank()
        self.others = [rank for rank in range(gloo.size()) if rank != self.rank]
        self.timeout = timeout
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self.failure: tuple[int, str] | None = None  # the first rank to fail, and why
        self.progress = progress
        self._mailboxes = {other: Mailbox(gloo, other) for other in self.others}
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
        self._last_message = self._last_probe = time.monotonic()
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

    def ask(self, requests: dict[int, Any], service: int | None = None) -> Inquiry:
        """Without a service, asks these ranks for their status."""
        inquiry = Inquiry()
        self._calls.put(functools.partial(self._ask, weakref.ref(inquiry), requests, service))
        return inquiry

    def survey(self) -> Inquiry:
        """Waits briefly for every other rank's status."""
        inquiry = self.ask(dict.fromkeys(self.others))
        deadline = inquiry.started + _STATUS_SECONDS
        while len(inquiry.answers) < len(self.others) and time.monotonic() < deadline:
            note_waiting()
            time.sleep(pause_since(inquiry.started))
        return inquiry

    def announce_failure(self, reason: str) -> None:
        self._calls.put(functools.partial(self._announce_failure, reason))

    def watch(self, communicator: _C.Communicator, gpu: _C.Device) -> None:
        """Ends its waits in NCCL when a rank has gone, which NCCL itself may never notice."""
        self._gpus[next(self._shared_numbers)] = weakref.ref(communicator), gpu

    def open_service(self, provider: Provider | None) -> int:
        """Returns its number. No rank may use that before every rank has made this call."""
        service = next(self._shared_numbers)
        self._open_services.add(service)
        if provider:
            self._offers[service] = _Offer(provider, {self.rank, *self.others})
        return service

    def close_service(self, service: int) -> None:
        self._calls.put(functools.partial(self._close_service, service))

    # On the thread

    def _run(self) -> None:
        try:
            while not self._stopping and (self.users or self._offers or self._gpus):
                self._poll()
            while not self._calls.empty():
                self._calls.get()()
            # The others take a second message only when they next poll.
            time.sleep(max(0, self._last_message + 2 * _LONGEST_PAUSE - time.monotonic()))
        finally:
            if self._stopping:  # a GPU may have yet to send its last step, so we have not gone
                keep_forever(self._mailboxes)
            else:
                for mailbox in self._mailboxes.values():
                    mailbox.close()
            _running.discard(self)

    def _poll(self) -> None:
        if time.monotonic() > self._last_probe + _PROBE_SECONDS:
            self._probe()
        for other, mailbox in self._mailboxes.items():
            for message, tensors in mailbox.receive():
                self._receive(other, message, tensors)
                del tensors
        if gone := {other for other, mailbox in self._mailboxes.items() if not mailbox.is_open}:
            self._note_gone(gone)
        self._check_gpus(gone)
        with contextlib.suppress(queue.Empty):
            self._calls.get(timeout=pause_since(self._last_message))()

    def _send(self, rank: int, message: Message, tensors: Sequence[Tensor] = ()) -> None:
        self._last_message = time.monotonic()
        if rank == self.rank:
            self._receive(rank, message, [tensor.clone() for tensor in tensors])
        elif self._mailboxes[rank].is_open:
            self._mailboxes[rank].send(message, tensors)

    def _send_to_all(self, message: Message) -> None:
        for rank in (*self.others, self.rank):
            self._send(rank, message)

    def _receive(self, sender: int, message: Message, tensors: list[Tensor]) -> None:
        self._last_message = time.monotonic()
        if "ask" in message:
            answer = self._answer(message["service"], message["request"])
            reply = {"answer": message["ask"], "status": answer.status, "error": answer.error}
            self._send(sender, reply | {"ready": answer.tensors is not None}, answer.tensors or ())
        elif "answer" in message:
            answer = Answer(message["status"], tensors if message["ready"] else None)
            self._deliver(message["answer"], answer._replace(error=message["error"]))
        elif "closed" in message:
            self._remove_askers(message["closed"], {sender})
        elif "left" in message:
            self._left.setdefault(message["left"], sender)
        else:
            self.failure = self.failure or (sender, message["failed"])

    def _ask(
        self, inquiry: "weakref.ref[Inquiry]", requests: dict[int, Any], service: int | None
    ) -> None:
        for rank, request in requests.items():
            self._requests[number := next(self._numbers)] = rank, inquiry
            self._send(rank, {"ask": number, "service": service, "request": request})

    def _answer(self, service: int | None, request: Any) -> Answer:
        if service is None:
            return Answer(status=self.progress.status())
        if service not in self._offers:
            return Answer(error="it has no provider")
        try:
            with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
                if (tensors := self._offers[service].provider(request)) is not None:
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
            self._send_to_all({"closed": service})

    def _remove_askers(self, service: int, ranks: set[int]) -> None:
        if offer := self._offers.get(service):
            offer.askers -= ranks
            if not offer.askers:
                del self._offers[service]

    def _announce_failure(self, reason: str) -> None:
        if self.failure is None:
            self._send_to_all({"failed": reason})

    def _probe(self) -> None:
        """Only the ranks that something waits for, since Gloo keeps a record of each probe."""
        self._last_probe = time.monotonic()
        awaited = {rank for rank, inquiry in self._requests.values() if inquiry()}
        gpus = [gpu for _, gpu in list(self._gpus.values())]
        if any(_C.cuda_stream_state(gpu)[0] > _PROBE_SECONDS for gpu in gpus):
            awaited.update(self.others)
        for rank in awaited - {self.rank}:
            self._mailboxes[rank].probe()

    def _note_gone(self, gone: set[int]) -> None:
        for number in [number for number, (rank, _) in self._requests.items() if rank in gone]:
            self._deliver(number, Answer(is_gone=True))
        for service in list(self._offers):
            self._remove_askers(service, gone)

    def _check_gpus(self, gone: set[int]) -> None:
        for number, (communicator, gpu) in list(self._gpus.items()):
            waited, failure = _C.cuda_stream_state(gpu)
            lost = self._left.get(number, min(gone, default=None))
            if failure:
                del self._gpus[number]
                self._announce_failure(failure)
            # Queued collectives are still good after their engine has been dropped.
            elif communicator() is None and not waited:
                del self._gpus[number]
                self._send_to_all({"left": number})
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
            for theirs in self.survey().statuses().values()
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
