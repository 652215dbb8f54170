"""Notices that a rank has exited or failed while this rank's GPU waits for it in NCCL.

Over NVLink or InfiniBand, NCCL may wait for such a rank for ever, and it never says which it was.
Silence proves nothing, since a rank may be busy. A closed connection does, so the ranks keep a Gloo
group that carries no data: the system closes its sockets however a process ends.
"""

import atexit
import contextlib
import threading
import weakref

import torch.distributed as dist

from fastdp import _C
from fastdp.errors import FastdpError
from fastdp.parallel.cluster.channel import own_connection
from fastdp.parallel.cluster.gloo_thread import is_connected
from fastdp.parallel.cluster.lifetime import keep_forever, spare_in_forks
from fastdp.parallel.cluster.private_group import optional_gloo_group
from fastdp.parallel.cluster.ranks import Ranks
from fastdp.parallel.cluster.waiting import log

_POLL_SECONDS = 0.25
_FIRST_PROBE_SECONDS = 0.5
_PROBE_SECONDS = 2.0
_MAX_RANKS = 512  # each takes a file descriptor in every other, and the usual limit is 1024

_running: "weakref.WeakSet[_Watcher]" = weakref.WeakSet()
_exiting = threading.Event()


def watch_for_lost_ranks(ranks: Ranks, device: _C.Device, user: object) -> None:
    """Collective. Tells `device` of a rank that has gone, for as long as `user` lives."""
    store = ranks.private_store()
    try:
        _Watcher(optional_gloo_group(ranks, _MAX_RANKS), store, device, user).start()
    except FastdpError as error:
        if ranks.rank == 0:
            log.warning("A rank that exits may be noticed only at fuse(timeout=). %s", error)


class _Watcher(threading.Thread):
    def __init__(
        self, gloo: "dist.ProcessGroupGloo", store: dist.Store, device: _C.Device, user: object
    ) -> None:
        super().__init__(name="fastdp-liveness", daemon=True)
        self._gloo, self._store, self._device = gloo, store, device
        self._rank, self._size = gloo.rank(), gloo.size()
        self._user = weakref.ref(user)
        spare_in_forks(self)
        _running.add(self)

    def run(self) -> None:
        next_probe = _FIRST_PROBE_SECONDS
        while not _exiting.wait(_POLL_SECONDS):
            stalled, failure = _C.cuda_stream_state(self._device)
            if failure:
                with contextlib.suppress(RuntimeError):  # the store's host may be what was lost
                    own_connection(self._store).set(f"failed/{self._rank}", failure)
            # Queued collectives are still good after their engine has been dropped.
            if failure or (self._user() is None and not stalled):
                del self._gloo, self._device  # which tells the others
                return
            if stalled < _FIRST_PROBE_SECONDS:
                next_probe = _FIRST_PROBE_SECONDS
            elif stalled >= next_probe:
                next_probe = stalled + _PROBE_SECONDS
                self._probe()
        keep_forever(self._gloo)  # this rank may have yet to send its last step

    def _probe(self) -> None:
        for other in range(self._size):
            if other != self._rank and not is_connected(self._gloo, other):
                message = _C.rank_is_gone(other, self._rank, self._failure_of(other))
                return _C.cuda_rank_has_left(self._device, message)

    def _failure_of(self, other: int) -> str:
        with contextlib.suppress(RuntimeError):
            store = own_connection(self._store)
            if store.check([key := f"failed/{other}"]):
                return store.get(key).decode()
        return ""


@atexit.register
def _stop_all() -> None:
    """A thread that came back from torch while the interpreter was ending would abort it."""
    _exiting.set()
    for watcher in list(_running):
        if watcher.is_alive():
            watcher.join(2)
