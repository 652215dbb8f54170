"""Waiting for other ranks with a deadline, and with errors that name the rank at fault."""

import time
from datetime import timedelta
from typing import Protocol

import torch.distributed as dist

from fastdp import _C
from fastdp.errors import DeadlineError, TrainingError
from fastdp.parallel.peers.gloo_thread import is_connected
from fastdp.parallel.peers.lifetime import keep_forever
from fastdp.parallel.peers.service import listed
from fastdp.parallel.peers.side_channel import LOG_SECONDS, SideChannel, log
from fastdp.parallel.peers.status import note_waiting

_SLICE = timedelta(seconds=0.05)  # between which Python can handle Ctrl-C
_FIRST_INQUIRY_SECONDS = 1.0


class Work(Protocol):
    """What a wait needs of torch.distributed's class of this name."""

    def is_completed(self) -> bool: ...
    def wait(self, timeout: timedelta = ...) -> bool: ...


def collective_error(what: str, error: RuntimeError) -> DeadlineError | TrainingError:
    """Our error for one of torch.distributed's, where no rank can be named."""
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
    """During a long wait, it asks the other ranks what they are doing, if it has a `channel`."""

    def __init__(self, rank: int, size: int, timeout: float, on_gpu: bool) -> None:
        self.channel: SideChannel | None = None
        self._rank, self._others = rank, set(range(size)) - {rank}
        self._timeout, self._on_gpu = timeout, on_gpu
        self._asked: float | None = None  # when the others were last asked for their status

    def announce_failure(self, reason: str) -> None:
        if self.channel:
            self.channel.announce_failure(reason)

    def note_transfer(self) -> None:
        if self.channel:
            self.channel.progress.transfers += 1

    def on_wait(self, waited: float, in_shared_memory: bool = True) -> None:
        """Call often during a wait. Raises if it can never end.

        A rank that is in a collective which this one has yet to start is waiting for us. That is a
        deadlock if we also need something from it. In shared memory we always do. Over a network
        it may already have sent its part, with the data still on its way.
        """
        note_waiting()
        if self.channel is None or waited < _FIRST_INQUIRY_SECONDS:
            return
        # The ranks are asked again each time that the wait has doubled.
        if self._asked is None or time.monotonic() - self._asked > waited / 2:
            self._asked = self.channel.ask_for_statuses()
        ours = self.channel.progress.status()
        for rank, theirs in self.channel.statuses_since(self._asked).items():
            is_needed = in_shared_memory or theirs.transfers < ours.transfers
            if is_needed and theirs.inside and theirs.collectives > ours.collectives:
                raise TrainingError(
                    f"rank {rank} is in torch.distributed.{theirs.inside}() while rank "
                    f"{self._rank} is still training, so each waits for the other. Most likely "
                    f"rank {rank} has run out of batches: give every rank the same number. If "
                    'that call is part of the backward pass, pass overlap="none" to fuse().'
                )

    def wait(self, work: Work, group: "dist.ProcessGroup | dist.ProcessGroupGloo") -> None:
        """For a collective of `group`."""
        start, logged = time.monotonic(), False
        try:
            while not self._has_finished(work, group, time.monotonic() - start):
                waited = time.monotonic() - start
                self._require_no_failure()
                self.on_wait(waited, in_shared_memory=False)
                if waited >= self._timeout:
                    raise self._gave_up()
                if not logged and (logged := waited >= LOG_SECONDS):
                    late = self._late_ranks()
                    log.warning("rank %d has waited %d s for %s", self._rank, LOG_SECONDS, late)
        except BaseException:
            # Never destroy the group: it would wait for this collective, and hold up the exit.
            keep_forever(group)
            raise

    def _has_finished(self, work: Work, group: object, waited: float) -> bool:
        if self._on_gpu:  # a wait that times out would abort NCCL's communicator
            time.sleep(min(waited / 64, _SLICE.total_seconds()))
            if not work.is_completed():
                return False
        else:
            try:
                return work.wait(_SLICE)
            except RuntimeError:
                if not work.is_completed():
                    return False
        try:
            return work.wait()
        except RuntimeError as error:
            raise self._gave_up() if _is_timeout(error) else self._lost(group, error) from error

    def _require_no_failure(self) -> None:
        if self.channel and (failure := self.channel.failure):
            raise TrainingError(_C.rank_is_gone(failure[0], self._rank, failure[1]))

    def _late_ranks(self) -> str:
        if self.channel is None:
            late = listed(self._others) if len(self._others) == 1 else "another rank"
        else:
            statuses, silent = self.channel.survey()
            late = listed(silent | {rank for rank in statuses if not statuses[rank].waiting})
        return f"{late} to reach the same call" if late else "the network"

    def _gave_up(self) -> DeadlineError:
        return DeadlineError(_C.gave_up(self._rank, self._timeout, self._late_ranks()))

    def _lost(self, group: object, error: RuntimeError) -> Exception:
        if self.channel:
            _, missing = self.channel.survey()
            self._require_no_failure()
        else:
            missing = {r for r in self._others if not (self._on_gpu or is_connected(group, r))}
        if not missing and len(self._others) > 1:
            return collective_error(f"on rank {self._rank}, a collective", error)
        message = _C.rank_is_gone(min(missing or self._others), self._rank, "")
        self.announce_failure(message)  # or a rank that looks later could blame this one
        return TrainingError(message)
