"""A net file for the command's tests. $FAULT plants a fault at the sixth pass."""

import functools
import os
import signal

import fastdp
from fastdp.cli import train as command
from tests.solver import nets


def net(rank, world_size):
    return _with_faults(nets.golden(rank, world_size), rank, world_size)


def noisy(rank, world_size):
    return _with_faults(nets.noisy(rank), rank, world_size)


def _with_faults(net, rank, world_size):
    if transport := os.getenv("TRANSPORT"):  # the command has no option for it
        command.Solver = functools.partial(fastdp.Solver, transport=transport)
    passes, sound_loss = 0, net.loss

    def loss(model, batch):
        nonlocal passes
        passes += 1
        fault = os.getenv("FAULT") if rank == world_size - 1 and passes >= 6 else None
        if fault == "raise":
            raise KeyError("planted")
        if fault == "signal the launcher" and passes == 6:
            os.kill(os.getppid(), signal.SIGTERM)
        if fault == "kill" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        return sound_loss(model, batch)

    net.loss = loss
    return net
