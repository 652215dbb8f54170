"""Data-parallel training with the optimizer update fused into the allreduce."""

import importlib as _importlib
import typing as _typing

from fastdp import aliases as _aliases
from fastdp import old_pickles as _old_pickles
from fastdp.data.prefetcher import Prefetcher
from fastdp.dropin.patch import install
from fastdp.errors import FastdpError
from fastdp.launch.functions import spawn
from fastdp.monitor.environment import environment
from fastdp.monitor.monitor import Monitor
from fastdp.parallel.options import Averaging
from fastdp.parallel.wrapper import DistributedDataParallel, fuse

__version__ = "0.2.0"

if _typing.TYPE_CHECKING:
    from fastdp.solver.config import SolverConfig
    from fastdp.solver.net import Net
    from fastdp.solver.solver import Solver

__all__ = [
    "Averaging",
    "DistributedDataParallel",
    "FastdpError",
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

# Caffe's side is imported on first use, so it costs nothing to those who only train torch models.
_LATE = {
    "Net": "fastdp.solver.net",
    "Solver": "fastdp.solver.solver",
    "SolverConfig": "fastdp.solver.config",
}

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name == "netfile":
            return _importlib.import_module("fastdp.netfile")
        if name not in _LATE:
            raise AttributeError(f"module 'fastdp' has no attribute {name!r}")
        return getattr(_importlib.import_module(_LATE[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LATE, "netfile"})


# fastdp.caffe is built on net files, so the two are joined here, above both.
_aliases.modules["caffe"] = "fastdp.caffe"
_old_pickles.provide_names()
