"""Lets one rank read tensors from the others, which take no part in the call."""

import json
import os
import time
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from fastdp.errors import DeadlineError, InputError, TrainingError
from fastdp.parallel.peers.side_channel import (
    LOG_SECONDS,
    Answer,
    Provider,
    SideChannel,
    log,
    pause_since,
)
from fastdp.parallel.peers.status import note_waiting
from fastdp.parallel.peers.tree import nearest


def listed(ranks: Iterable[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in sorted(ranks))


class Service:
    """Made by `Peers.serve`. Dropping it closes it."""

    def __init__(self, channel: SideChannel, provider: Provider | None, what: str) -> None:
        self._channel, self._what, self._pid = channel, what, os.getpid()
        self._number = channel.open_service(provider)
        self._close = weakref.finalize(self, channel.close_service, self._number)
        self._close.atexit = False  # the script's own exit handlers may still fetch
        channel.users.add(self)

    def close(self) -> None:
        """This rank will fetch no more. Its provider serves until every rank has said so."""
        self._close()
        self._channel.users.discard(self)

    def fetch(self, requests: Mapping[int, Any]) -> dict[int, list[Tensor]]:
        """Sends each of these ranks its JSON request, and returns what their providers did.

        The tensors are new, contiguous and on the CPU. This takes no lock, so a signal handler may
        call it, even one that has interrupted another `fetch`.
        """
        channel = self._channel
        if os.getpid() != self._pid:
            raise TrainingError(
                f"a forked process cannot read the other ranks' {self._what}. Read it before the "
                "fork."
            )
        if not self._close.alive or not channel.is_running:
            raise TrainingError(f"the other ranks' {self._what} cannot be read after close().")
        # A mistake must be raised here, and not end the channel's thread.
        pending = {owner: json.loads(json.dumps(request)) for owner, request in requests.items()}
        if unknown := pending.keys() - {channel.rank, *channel.others}:
            raise InputError(f"the group has no {listed(unknown)}")

        results: dict[int, list[Tensor]] = {}
        inquiry, start, logged = channel.ask(dict(pending), self._number), time.monotonic(), False
        while True:
            time.sleep(pause_since(start))
            note_waiting()
            for owner, answer in (answers := inquiry.answers).items():
                if answer.gone is not None or answer.error:
                    raise self._failed(owner, answer)
                if answer.tensors is not None:
                    results[owner] = answer.tensors
                    pending.pop(owner, None)
            if not pending:
                return {owner: results[owner] for owner in requests}
            waited = time.monotonic() - start
            awaited = f"{listed(nearest(channel.rank, pending))} to send its {self._what}"
            if waited >= channel.timeout:
                raise DeadlineError(
                    f"rank {channel.rank} gave up after {channel.timeout:g} s of waiting for "
                    f"{awaited}. If it is only slow, raise fuse(timeout=)."
                )
            if not logged and (logged := waited >= LOG_SECONDS):
                log.warning("rank %d has waited %d s for %s", channel.rank, LOG_SECONDS, awaited)
            if pending.keys() <= answers.keys():  # all of them have said "not yet"
                inquiry = channel.ask(dict(pending), self._number)

    def _failed(self, owner: int, answer: Answer) -> TrainingError:
        if answer.error:
            return TrainingError(f"rank {owner} could not read its {self._what}: {answer.error}")
        if answer.gone != owner:
            return TrainingError(
                f"rank {answer.gone} has exited, and rank {self._channel.rank} needs it to reach "
                f"the {self._what} of rank {owner}. See that rank's output."
            )
        return TrainingError(
            f"rank {owner} has exited, and its {self._what} with it, so rank {self._channel.rank} "
            "cannot read that. See that rank's output."
        )
