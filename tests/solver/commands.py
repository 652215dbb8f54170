"""Runs `fastdp train` on ranks that have a process group already, which saves importing torch."""

import os
from pathlib import Path

import pytest

from fastdp import cli

NET = Path(__file__).with_name("golden_net.py")

transports = pytest.mark.parametrize("transport", ["peer", "gloo"])


def train_as_rank(rank, world_size, folder, transport, solver, options=()):
    """Returns the exit status. Snapshots are folder/solver_iter_*."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), TRANSPORT=transport)
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
    # In memory, since the folder may be full, and must hold nothing but what the command leaves.
    file = os.memfd_create("solver")
    os.write(file, f'net: "{NET}" snapshot_prefix: "{folder}/solver" {solver}'.encode())
    return cli.main(["train", f"/proc/self/fd/{file}", *options])
