"""Data-parallel training with the optimizer update fused into the allreduce."""

from fastdp import old_pickles as _old_pickles
from fastdp.data.prefetcher import Prefetcher
from fastdp.dropin.patch import install
from fastdp.errors import FastdpError
from fastdp.launch.functions import spawn
from fastdp.monitor.environment import environment
from fastdp.monitor.monitor import Monitor
from fastdp.netfile.layers import python as _python_layers
from fastdp.parallel.options import Averaging
from fastdp.parallel.wrapper import DistributedDataParallel, FusedDataParallel, fuse
from fastdp.solver.config import SolverConfig
from fastdp.solver.net import Net
from fastdp.solver.solver import Solver

__all__ = [
    "Averaging",
    "DistributedDataParallel",
    "FastdpError",
    "FusedDataParallel",
    "Monitor",
    "Net",
    "Prefetcher",
    "Solver",
    "SolverConfig",
    "environment",
    "fuse",
    "install",
    "spawn",
]

# fastdp.caffe is built on net files, so the two are joined here, above both.
_python_layers.aliases["caffe"] = "fastdp.caffe"
_old_pickles.provide_names()
