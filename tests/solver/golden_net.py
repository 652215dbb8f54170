"""A net file for the command's tests. $FAULT plants a fault at the sixth pass."""

import os
import signal

from tests.solver import nets


def net(rank, world_size):
    passes = 0

    def loss(model, batch):
        nonlocal passes
        passes += 1
        fault = os.getenv("FAULT") if rank == world_size - 1 and passes >= 6 else None
        if fault == "raise":
            raise KeyError("planted")
        if fault == "signal the launcher" and passes == 6:
            os.kill(os.getppid(), signal.SIGTERM)
        return nets.squared_error(model, batch)

    return nets.golden(rank, world_size, loss=loss)
