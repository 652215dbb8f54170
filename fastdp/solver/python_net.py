"""Finds and runs the Python file that a solver file's `net:` names."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from fastdp import files
from fastdp.errors import InputError
from fastdp.solver.config import SolverConfig
from fastdp.solver.net import Net

ADVICE = """\
Put net: "train_val.prototxt" in the solver file, or write the net in Python, say in net.py:

    import fastdp, torch
    import torch.nn.functional as F

    def net(rank, world_size):
        return fastdp.Net(
            model=torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10)),
            loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
            train=...,    # this rank's batches: a DataLoader or a list
            tests=[...],  # the same for each test set
        )

Either kind can also be passed with --net."""


def find(config: SolverConfig) -> Path:
    """Looks beside the solver file, and only then, as Caffe does, in the working directory.

    The other order would train whichever net.py happens to lie where the command is run.
    """
    source = files.shown(config._path) if config._path else "The solver"
    given = Path(config.net or config.train_net or "").expanduser()
    candidates = dict.fromkeys([Path(config._path or "").parent / given, given])
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    tried = " or ".join(files.shown(candidate.absolute()) for candidate in candidates)
    raise InputError(f"{source}: there is no net file at {tried}.")


def run_file(path: Path) -> ModuleType:
    path = path.absolute()
    # As for a script: the file can import its neighbours, and pickle can find its classes.
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    namesake = sys.modules.get(path.stem)
    taken = namesake is not None and getattr(namesake, "__file__", None) != str(path)
    name = f"fastdp_{path.stem}" if taken else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader, "every .py file has a loader"
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build(config: SolverConfig, rank: int, world_size: int) -> Net:
    path = find(config).absolute()
    make = getattr(run_file(path), "net", None)
    if not callable(make):
        raise InputError(f"{files.shown(path)} defines no function net(rank, world_size).")
    net = make(rank, world_size)
    if not isinstance(net, Net):
        raise InputError(
            f"net() in {files.shown(path)} must return a fastdp.Net, not {type(net).__name__}."
        )
    return net
