"""What a rank is doing. A collective cannot tell which rank is missing, so the others ask."""

import sys
import threading
import time
import traceback
import weakref
from typing import NamedTuple

import torch.distributed as dist

from fastdp import torch_compat

_WAITING_WITHIN_SECONDS = 0.3

# By all of this process's models, since a rank may be waiting in any of them.
_exchanges: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()
_last_waited = 0.0


class Status(NamedTuple):
    """A rank whose count is higher than ours has begun something that needs us."""

    waiting: bool  # for other ranks, inside fastdp
    inside: str  # the torch.distributed function that its main thread is in, or ""
    collectives: int  # on the script's process group
    exchanges: int  # passes that needed the other ranks
    transfers: int  # on the engine's Gloo group


def note_waiting() -> None:
    global _last_waited
    _last_waited = time.monotonic()


def note_exchange(group: dist.ProcessGroup) -> None:
    _exchanges[group] = _exchanges.get(group, 0) + 1


class Progress:
    """Counts from its making, which must be at the same point on every rank."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.transfers = 0
        self._group = group
        self._first_collective = torch_compat.collectives_started(group)
        self._first_exchange = _exchanges.get(group, 0)

    def status(self) -> Status:
        frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
        calls = [f.f_code.co_name for f, _ in frames if f.f_globals is vars(dist.distributed_c10d)]
        return Status(
            waiting=time.monotonic() - _last_waited < _WAITING_WITHIN_SECONDS,
            inside=calls[-1] if calls else "",
            collectives=torch_compat.collectives_started(self._group) - self._first_collective,
            exchanges=_exchanges.get(self._group, 0) - self._first_exchange,
            transfers=self.transfers,
        )
