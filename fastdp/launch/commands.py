"""Runs a program once for each rank on this machine, with the variables that torchrun would set.

torchrun itself would not do: it turns every exit status into 1, answers signals in the program's
place, and listens on all interfaces.
"""

import ctypes
import functools
import os
import secrets
import signal
import socket
import subprocess
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fastdp.launch.supervisor import Supervisor
from fastdp.launch.torchrun import LOOPBACK, rank_variables

_HOST = "127.0.0.1"
_FORWARDED = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2),
)
_PR_SET_PDEATHSIG = 1


def run_ranks(command: Sequence[str], size: int) -> int:
    """Returns 0, or the return code of the first rank that fails, after ending the others.

    For the main thread: it takes over the signals meanwhile, to pass them on.
    """
    meeting = Meeting()
    with Supervisor() as supervisor:
        for variables in local_ranks(size, meeting.port):
            process = start(command, variables)
            supervisor.add(process.pid, process.poll)
        supervisor.forward(_FORWARDED)
        meeting.serve()
        codes = supervisor.wait()
    return next((code for code in codes if code), 0)


class Meeting:
    """The store at which the ranks of one run meet. They need it to their end."""

    def __init__(self, is_local: bool = True) -> None:
        """For ranks on other machines it listens on all interfaces, as torchrun's store does."""
        has_both = not is_local and socket.has_dualstack_ipv6()
        self._listener = socket.create_server(
            (_HOST if is_local else "", 0),
            family=socket.AF_INET6 if has_both else socket.AF_INET,
            backlog=socket.SOMAXCONN,
            dualstack_ipv6=has_both,
        )
        self.port: int = self._listener.getsockname()[1]

    def serve(self) -> None:
        """Best after the ranks have been forked, since it starts a thread."""
        descriptor = self._listener.detach()
        self._store = dist.TCPStore(
            _HOST, self.port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
        )


def local_ranks(size: int, port: int) -> list[dict[str, str]]:
    """The whole environment of each rank, when all are on this machine."""
    defaults = LOOPBACK | {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // size))}
    shared = defaults | dict(os.environ) | store_variables(port) | {"GROUP_RANK": "0"}
    shared["TORCHELASTIC_RUN_ID"] = secrets.token_hex(8)  # so libraries start no ranks themselves
    return [shared | rank_variables(rank, size) for rank in range(size)]


def store_variables(port: int, host: str = _HOST) -> dict[str, str]:
    return {
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
        # With these, rank 0 hosts no store.
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
    }


def start(
    command: Sequence[str], variables: dict[str, str], **streams: Any
) -> "subprocess.Popen[bytes]":
    """In a session of its own, where it gets the terminal's Ctrl-C only if we pass it on."""
    prepare = functools.partial(_die_with_parent, ctypes.CDLL(None), os.getpid())
    return subprocess.Popen(
        command, env=variables, start_new_session=True, preexec_fn=prepare, **streams
    )


def _die_with_parent(libc: ctypes.CDLL, parent: int) -> None:
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL.value)
    if os.getppid() != parent:  # it has died already
        os._exit(1)
