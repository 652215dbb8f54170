"""Data-parallel training with the optimizer update fused into the allreduce."""

from fastdp.errors import FastdpError
from fastdp.parallel.launch import spawn
from fastdp.parallel.wrapper import FusedDataParallel, fuse

__all__ = [
    "FastdpError",
    "FusedDataParallel",
    "fuse",
    "spawn",
]
