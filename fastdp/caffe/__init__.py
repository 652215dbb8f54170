"""pycaffe's nets, solvers and calls for several devices: `import fastdp.caffe as caffe`.

docs/pycaffe.md lists what differs from Caffe.
"""

import importlib
import sys
from typing import TYPE_CHECKING

from fastdp.caffe import imports
from fastdp.caffe.nccl import NCCL, has_nccl
from fastdp.caffe.net import Net
from fastdp.caffe.process import (
    Timer,
    init_log,
    log,
    set_device,
    set_mode_cpu,
    set_mode_gpu,
    set_multiprocess,
    set_random_seed,
    set_solver_count,
    set_solver_rank,
    solver_count,
    solver_rank,
)
from fastdp.caffe.solvers import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    get_solver,
)
from fastdp.netfile.layers import BUILT_IN, registered_types
from fastdp.netfile.layers.python_layer import TEST, TRAIN
from fastdp.netfile.layers.python_layer import UserLayer as Layer

if TYPE_CHECKING:
    from fastdp.caffe import coord_map, io, proto
    from fastdp.caffe.classifier import Classifier
    from fastdp.caffe.net_spec import NetSpec, layers, params, to_proto

# The release of Caffe whose interface this is.
__version__ = "1.0.0"

__all__ = [
    "NCCL",
    "TEST",
    "TRAIN",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Classifier",
    "Layer",
    "NesterovSolver",
    "Net",
    "NetSpec",
    "RMSPropSolver",
    "SGDSolver",
    "Timer",
    "coord_map",
    "get_solver",
    "has_nccl",
    "init_log",
    "io",
    "layer_type_list",
    "layers",
    "log",
    "params",
    "proto",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_multiprocess",
    "set_random_seed",
    "set_solver_count",
    "set_solver_rank",
    "solver_count",
    "solver_rank",
    "to_proto",
]

# These need protobuf, which is slow to import.
_LATE_MODULES = ("classifier", "coord_map", "io", "net_spec", "proto")
_LATE_NAMES = {"Classifier": "classifier"} | dict.fromkeys(
    ("NetSpec", "layers", "params", "to_proto"), "net_spec"
)


def layer_type_list() -> list[str]:
    return sorted({*BUILT_IN, *registered_types()})


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name in _LATE_MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _LATE_NAMES:
            raise AttributeError(imports.lacking(name))
        return getattr(__getattr__(_LATE_NAMES[name]), name)


sys.meta_path.insert(0, imports.Finder())
