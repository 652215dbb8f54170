"""Builds a Gloo group for fastdp alone, so that the script's collectives never pair with ours."""

import copy
import threading
import time
from concurrent.futures import Future, wait
from datetime import timedelta

import torch.distributed as dist

from fastdp.errors import DeadlineError, TrainingError, UnavailableError
from fastdp.parallel.cluster.channel import own_connection
from fastdp.parallel.cluster.ranks import Ranks

_CHECK_SECONDS = 0.5
_OPTIONAL_CONNECT_SECONDS = 30
# Gloo's timeout comes later than our own deadline, whose error names the rank.
_GLOO_MARGIN_SECONDS = 60
_CONNECTING, _CONNECTED, _TIMED_OUT = "connecting", "connected", "timed out"


def private_gloo_group(ranks: Ranks) -> "dist.ProcessGroupGloo":
    """Collective. If one rank cannot connect, all raise.

    `new_group` would not do, because even the ranks outside `ranks` would have to call it. Gloo's
    constructor cannot be interrupted, and does not notice that another rank has failed. So it runs
    on a thread, while the ranks compare their progress over the script's group.
    """
    store = ranks.private_store()
    timeout = timedelta(seconds=ranks.timeout + _GLOO_MARGIN_SECONDS)
    group: Future[dist.ProcessGroupGloo] = Future()

    def connect() -> None:
        try:
            gloo = dist.ProcessGroupGloo(own_connection(store), ranks.rank, ranks.size, timeout)
            group.set_result(gloo)
        except Exception as error:
            group.set_exception(error)

    deadline = time.monotonic() + ranks.timeout
    # Not an executor's thread, which Python would wait for at exit.
    threading.Thread(target=connect, name="fastdp-connect", daemon=True).start()
    while True:
        if not wait([group], _CHECK_SECONDS).done:
            ours = _CONNECTING if time.monotonic() < deadline else _TIMED_OUT
        else:
            ours = repr(group.exception()) if group.exception() else _CONNECTED
        states = ranks.all_gather_object(ours)
        if set(states) == {_CONNECTED}:
            return group.result()
        _raise_for_failure(states, ranks.timeout)


def optional_gloo_group(ranks: Ranks, max_ranks: int) -> "dist.ProcessGroupGloo":
    """For what training can do without, so it gives up soon. Collective; all raise or none."""
    if ranks.size > max_ranks:
        raise UnavailableError(f"There are more than {max_ranks} ranks.")
    impatient = copy.copy(ranks)
    impatient.timeout = min(ranks.timeout, _OPTIONAL_CONNECT_SECONDS)
    return private_gloo_group(impatient)


def _raise_for_failure(states: list[str], timeout: float) -> None:
    advice = "Check that the ranks can reach each other on the interface in GLOO_SOCKET_IFNAME."
    failures = [
        f"rank {rank} could not connect to the others over Gloo: {state}."
        for rank, state in enumerate(states)
        if state not in (_CONNECTING, _CONNECTED, _TIMED_OUT)
    ]
    if failures:
        raise TrainingError(f"{' '.join(failures[:3])} {advice}")
    if _TIMED_OUT in states:
        late = [f"rank {rank}" for rank, state in enumerate(states) if state != _CONNECTED]
        raise DeadlineError(
            f"{' and '.join(late)} did not connect over Gloo within {timeout:g} s. {advice}"
        )
