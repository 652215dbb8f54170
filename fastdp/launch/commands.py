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
    listener = socket.create_server((_HOST, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    defaults = LOOPBACK | {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // size))}
    shared = defaults | dict(os.environ) | _store_variables(port)
    prepare = functools.partial(_die_with_parent, ctypes.CDLL(None), os.getpid())
    with Supervisor() as supervisor:
        for rank in range(size):
            variables = shared | rank_variables(rank, size)
            # In a session of its own, a rank gets the terminal's Ctrl-C only once: from us.
            process = subprocess.Popen(
                command, env=variables, start_new_session=True, preexec_fn=prepare
            )
            supervisor.add(process.pid, process.poll)
        supervisor.forward(_FORWARDED)
        store = dist.TCPStore(
            _HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        codes = supervisor.wait()
    del store  # only now, since the ranks need it to the end
    return next((code for code in codes if code), 0)


def _store_variables(port: int) -> dict[str, str]:
    return {
        "MASTER_ADDR": _HOST,
        "MASTER_PORT": str(port),
        "GROUP_RANK": "0",
        # With these, rank 0 hosts no store, and libraries know not to start ranks themselves.
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_RUN_ID": secrets.token_hex(8),
    }


def _die_with_parent(libc: ctypes.CDLL, parent: int) -> None:
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL.value)
    if os.getppid() != parent:  # it has died already
        os._exit(1)
