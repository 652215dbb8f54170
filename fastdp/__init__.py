"""Data-parallel training with the optimizer update fused into the allreduce."""

from fastdp.errors import FastdpError

__all__ = [
    "FastdpError",
]
