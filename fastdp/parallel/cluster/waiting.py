"""Waiting for other ranks with a deadline, and with errors that name the rank at fault."""

import logging
import time
import weakref
from datetime import timedelta
from typing import Protocol

import torch.distributed as dist

from fastdp import _C
from fastdp.errors import DeadlineError, TrainingError
from fastdp.parallel.cluster.lifetime import keep_forever, spare_in_forks
from fastdp.parallel.cluster.status import Report, StatusChannel

log = logging.getLogger("fastdp")

SLICE = timedelta(seconds=0.05)  # between which Python can handle Ctrl-C
_FIRST_REQUEST_SECONDS = 1.0
LOG_SECONDS = 30
_HOST = "rank 0, whose store does not answer,"


class Work(Protocol):
    """What a wait needs of torch.distributed's class of this name."""

    def is_completed(self) -> bool: ...
    def wait(self, timeout: timedelta = ...) -> bool: ...


def collective_error(what: str, error: RuntimeError) -> DeadlineError | TrainingError:
    """Our error for one of torch.distributed's, where the other ranks cannot be asked."""
    if _is_timeout(error):
        return DeadlineError(
            f"{what} timed out waiting for another rank. Every rank must make the same calls. If "
            f"one is only slow, raise fuse(timeout=). torch.distributed says: {error}"
        )
    return TrainingError(
        f"{what} failed, most likely because another rank has exited: see its output. "
        f"torch.distributed says: {error}"
    )


def _is_timeout(error: RuntimeError) -> bool:
    return "timed out" in str(error).lower()


class Waiter:
    """Watches one engine's waits. During a long one, it asks what the other ranks are doing."""

    def __init__(self, store: dist.Store, group: dist.ProcessGroup, timeout: float) -> None:
        self._rank, self._size = group.rank(), group.size()
        self._timeout = timeout
        self._channel = StatusChannel(store, group)
        self._waited = 0.0
        self._next_request = _FIRST_REQUEST_SECONDS
        weakref.finalize(self, self._channel.stop)
        spare_in_forks(self)

    def announce_failure(self, reason: str) -> None:
        self._channel.announce_failure(reason)

    def note_started(self) -> None:
        """Counts a collective on fastdp's own Gloo group."""
        self._channel.started += 1

    def on_wait(self, waited: float, in_shared_memory: bool = True) -> None:
        """Call often during a wait. Raises if it can never end."""
        now = StatusChannel.last_waited = time.monotonic()
        if waited < self._waited:  # a new wait
            self._next_request = _FIRST_REQUEST_SECONDS
        self._waited = waited
        if waited >= self._next_request:
            self._next_request = 2 * waited
            self._channel.request()
        if self._channel.report.requested_at > now - waited:
            self._raise_if_deadlocked(self._channel.report, in_shared_memory)

    def _raise_if_deadlocked(self, report: Report, in_shared_memory: bool) -> None:
        """A rank that is in a collective which this one has yet to start is waiting for us.

        That is a deadlock if we also need something from it. In shared memory we always do. Over a
        network it may already have sent its part, with the data still on its way.
        """
        if (ours := report.statuses.get(self._rank)) is None:
            return
        for rank, theirs in report.statuses.items():
            is_needed = in_shared_memory or theirs.started < ours.started
            if is_needed and theirs.inside and theirs.collectives > ours.collectives:
                raise TrainingError(
                    f"rank {rank} is in torch.distributed.{theirs.inside}() while rank "
                    f"{self._rank} is still training, so each waits for the other. Most likely "
                    f"rank {rank} has run out of batches: give every rank the same number. If "
                    'that call is part of the backward pass, pass overlap="none" to fuse().'
                )

    def wait(self, work: Work, group: object) -> None:
        """For a Gloo collective of `group`."""
        start, logged = time.monotonic(), False
        try:
            while not self._has_finished(work):
                waited = time.monotonic() - start
                self._require_no_failure()
                self.on_wait(waited, in_shared_memory=False)
                if waited >= self._timeout:
                    raise self._gave_up()
                if waited >= LOG_SECONDS and not logged:
                    logged = True
                    late = self._late_ranks()
                    log.warning("rank %d has waited %d s for %s", self._rank, LOG_SECONDS, late)
        except BaseException:
            # Never destroy the group: it would wait for this collective, and hold up the exit.
            keep_forever(group)
            raise

    def _has_finished(self, work: Work) -> bool:
        try:
            return work.wait(SLICE)
        except RuntimeError:
            if not work.is_completed():
                return False
        try:
            return work.wait()
        except RuntimeError as error:
            raise self._gave_up() if _is_timeout(error) else self._lost(error) from error

    def _require_no_failure(self) -> None:
        if failure := self._channel.failure:
            raise TrainingError(_C.rank_is_gone(failure[0], self._rank, failure[1]))

    def _late_ranks(self) -> str:
        report = self._channel.request_and_wait()
        if report is None:
            return f"{_HOST} to reach the same call"
        statuses = [report.statuses.get(rank) for rank in range(self._size)]
        late = [f"rank {r}" for r, s in enumerate(statuses) if not (s and s.waiting)]
        return f"{' and '.join(late)} to reach the same call" if late else "the network"

    def _gave_up(self) -> DeadlineError:
        return DeadlineError(_C.gave_up(self._rank, self._timeout, self._late_ranks()))

    def _lost(self, error: RuntimeError) -> Exception:
        report = self._channel.request_and_wait()
        self._require_no_failure()
        # Without a launcher the store lives in rank 0, and goes with it.
        silent = [r for r in range(self._size) if r not in report.statuses] if report else [0]
        if self._size == 2:
            silent = [1 - self._rank]
        if silent:
            return TrainingError(_C.rank_is_gone(silent[0], self._rank, ""))
        return collective_error(f"on rank {self._rank}, a collective", error)
