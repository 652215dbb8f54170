"""Lets one rank fetch sharded state from the others, whatever their scripts are doing.

Each rank has a thread that answers requests over a Gloo group of its own. It is blocked in Gloo
until a request comes, so training pays nothing for it. A rank that needs nothing more says so to
all the others, and a thread serves until every other rank has said so. A process that would exit
before then stays, since the last checkpoint is often saved after the other ranks have finished.

A message is a header, with the sender and a length, and then that many bytes from `torch.save`.
"""

import contextlib
import io
import multiprocessing.util
import operator
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fastdp import torch_compat
from fastdp.errors import DeadlineError, FastdpError, TrainingError
from fastdp.parallel.cluster.gloo_thread import FOR_EVER, GlooThread, disconnect
from fastdp.parallel.cluster.lifetime import spare_in_forks
from fastdp.parallel.cluster.private_group import optional_gloo_group
from fastdp.parallel.cluster.ranks import Ranks, exchanges_begun
from fastdp.parallel.cluster.waiting import LOG_SECONDS, SLICE, log

_REQUEST, _ANSWER = 0, 2  # Gloo's tags for the headers. The bytes have the next tag.
_MAX_RANKS = 256  # each takes a file descriptor in every other, as for fastdp's other Gloo group
# In the place of a length. A rank that has left may still ask how far the others have come. It is
# done, and sends nothing more, once it knows that all have left.
_LEFT, _DONE = -1, -2
_LINGER_POLL_SECONDS = 0.5
_PROGRESS = "progress"


def _encode(value: Any) -> torch.Tensor:
    file = io.BytesIO()
    torch.save(value, file)
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def _decode(data: torch.Tensor) -> Any:
    return torch.load(io.BytesIO(data.numpy().data), map_location="cpu", weights_only=False)


def _header(*values: int) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


class StateServer:
    """Making one is collective. It raises a FastdpError on every rank if Gloo cannot connect."""

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        assert ranks.group is not None
        self._gloo: Any = optional_gloo_group(ranks, _MAX_RANKS)
        self._group, self._rank, self._timeout = ranks.group, ranks.rank, ranks.timeout
        self._others = set(range(ranks.size)) - {ranks.rank}
        self._present = set(range(ranks.size))  # those that have yet to leave
        self._providers: dict[str, Callable[..., Any]] = {_PROGRESS: self._progress}
        self._start = self._counts()
        # The script's streams may be stuck behind a collective that waits for the rank that asks.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._told: list[dist.Work] = []
        self._departures = threading.RLock()  # the garbage collector may call leave()
        self._client = GlooThread("fastdp-fetch", self._gloo)
        self._thread = threading.Thread(target=self._serve, name="fastdp-serve", daemon=True)
        # Unlike atexit, this also runs in a rank that multiprocessing has forked.
        self._at_exit = multiprocessing.util.Finalize(None, self._linger, exitpriority=0)
        spare_in_forks(self)
        self._thread.start()

    def offer(self, name: str, provider: Callable[..., Any]) -> None:
        """`provider` runs on the server's thread. Its arguments and its result must be picklable.

        It is kept until every rank has left, so it must not refer to whatever calls `leave`. It may
        only read what cannot change without the asking rank, and what that rank knows to be done.
        """
        self._providers[name] = provider

    def fetch(self, owner: int, name: str, *arguments: Any) -> Any:
        """What that rank's provider returns. Another rank's tensors arrive on the CPU."""
        if owner == self._rank:
            return self._providers[name](*arguments)
        # On the thread, so that Ctrl-C does not leave a message half read.
        transfer = self._client.submit(lambda: self._ask(owner, _encode((name, arguments))))
        start, awaited, logged = time.monotonic(), f"rank {owner} to send its state", False
        try:
            while not transfer.wait(SLICE) and time.monotonic() < start + self._timeout:
                if not logged and (logged := time.monotonic() > start + LOG_SECONDS):
                    log.warning("rank %d has waited %d s for %s", self._rank, LOG_SECONDS, awaited)
        except RuntimeError as error:
            raise TrainingError(
                f"rank {owner} has exited, and its share of the optimizer state has gone with it, "
                f"so rank {self._rank} cannot read it. See that rank's output."
            ) from error
        if not transfer.is_completed():
            raise DeadlineError(
                f"rank {self._rank} gave up after {self._timeout:g} s of waiting for {awaited}. If "
                "that rank is alive, call optimizer.consolidate_state_dict() on every rank before "
                "one of them saves, or raise fuse(timeout=)."
            )
        value, problem = _decode(transfer.future.result())
        if problem:
            raise TrainingError(f"rank {owner} could not read its state: {problem}")
        return value

    def leave(self) -> None:
        """This rank will fetch no more state. It does not wait, and goes on serving."""
        if self._thread.is_alive():  # which it is not in a forked child
            self._note_departure(self._rank)

    def _note_departure(self, rank: int) -> None:
        with self._departures:
            if rank not in self._present:
                return
            if rank == self._rank:
                self._tell_all(_LEFT)
            self._present.remove(rank)
            if not self._present:
                self._providers = {}  # which frees the state
                self._tell_all(_DONE)

    def _tell_all(self, signal: int) -> None:
        for other in self._others:
            with contextlib.suppress(RuntimeError):  # it has gone
                self._told.append(self._gloo.send([_header(self._rank, signal)], other, _REQUEST))

    def _send(self, other: int, tag: int, data: torch.Tensor) -> list[dist.Work]:
        header = _header(self._rank, len(data))
        return [self._gloo.send([header], other, tag), self._gloo.send([data], other, tag + 1)]

    def _ask(self, owner: int, request: torch.Tensor) -> torch.Tensor:
        header = _header(0, 0)
        for work in (
            *self._send(owner, _REQUEST, request),
            self._gloo.recv([header], owner, _ANSWER),
        ):
            self._client.wait_for(owner, work)
        answer = torch.empty(int(header[1]), dtype=torch.uint8, device="cpu")
        self._client.wait_for(owner, self._gloo.recv([answer], owner, _ANSWER + 1))
        return answer

    def _serve(self) -> None:
        header, done = _header(0, 0), 0
        try:
            while done < len(self._others):
                self._gloo.recv_anysource([header], _REQUEST).wait(FOR_EVER)
                other, length = header.tolist()
                if length == _LEFT:
                    self._note_departure(other)
                elif length == _DONE:
                    done += 1
                else:
                    self._answer(other, length)
            with self._departures:  # which is held until all of ours have been posted
                for work in self._told:
                    work.wait()
        except RuntimeError:  # a rank has gone, so the state can no longer be put together
            disconnect(self._gloo)
        self._client.stop()
        self._at_exit.cancel()

    def _answer(self, other: int, length: int) -> None:
        request = torch.empty(length, dtype=torch.uint8, device="cpu")
        self._gloo.recv([request], other, _REQUEST + 1).wait(FOR_EVER)
        try:
            name, arguments = _decode(request)
            with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
                answer = _encode((self._providers[name](*arguments), ""))
        except Exception as error:
            answer = _encode((None, repr(error)))
        for work in self._send(other, _ANSWER, answer):
            work.wait(FOR_EVER)

    def _counts(self) -> tuple[int, int]:
        return torch_compat.collectives_started(self._group), exchanges_begun(self._group)

    def _progress(self) -> list[int]:
        return [now - then for now, then in zip(self._counts(), self._start, strict=True)]

    def _linger(self) -> None:
        """Serves until the others have left, unless they are waiting for this rank to go on."""
        self.leave()
        deadline, logged = time.monotonic() + self._timeout, time.monotonic() + LOG_SECONDS
        self._thread.join(_LINGER_POLL_SECONDS)
        while not _is_failing() and time.monotonic() < deadline and self._may_be_asked():
            if time.monotonic() > logged:
                logged = deadline
                log.warning(
                    "rank %d has finished, and stays until rank %d has too, in case that one saves "
                    "the optimizer's state",
                    *(self._rank, min(self._present.copy(), default=0)),
                )
            self._thread.join(_LINGER_POLL_SECONDS)
        if not self._present:
            self._thread.join(_LINGER_POLL_SECONDS)
        # A request that woke the thread while the interpreter was ending would abort the process.
        if self._thread.is_alive():
            disconnect(self._gloo)
            self._client.stop()
            self._thread.join(_LINGER_POLL_SECONDS)

    def _may_be_asked(self) -> bool:
        """False if one rank has gone, or has begun a collective that this one will never join."""
        ours = self._progress()
        for other in self._present.copy():
            try:
                theirs = self.fetch(other, _PROGRESS)
            except FastdpError:
                theirs = None
            if other in self._present and (theirs is None or any(map(operator.gt, theirs, ours))):
                return False
        return bool(self._present)


def _is_failing() -> bool:
    """Whether an exception is what ends this process."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    return bool(error.code) if isinstance(error, SystemExit) else error is not None
