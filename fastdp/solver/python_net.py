"""Finds and runs the Python file that a solver file's `net:` names."""

import importlib.util
import sys
from pathlib import Path

from fastdp import files
from fastdp.errors import InputError
from fastdp.solver import randomness
from fastdp.solver.config import SolverConfig
from fastdp.solver.net import Net

_ADVICE = """\
Write the net in Python, say in net.py:

    import fastdp, torch
    import torch.nn.functional as F

    def net(rank, world_size):
        return fastdp.Net(
            model=torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10)),
            loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
            train=...,    # this rank's batches: a DataLoader or a list
            tests=[...],  # the same for each test set
        )

Then put net: "net.py" in the solver file, or pass --net net.py."""


def find(config: SolverConfig) -> Path:
    """Looks beside the solver file, and only then, as Caffe does, in the working directory.

    The other order would train whichever net.py happens to lie where the command is run.
    """
    source = files.shown(config._path) if config._path else "The solver"
    if config.net_param is not None or config.train_net_param is not None:
        raise InputError(
            f"{source} has a Caffe net inline, and fastdp runs torch models. {_ADVICE}"
        )
    name = config.net or config.train_net
    if not name:
        raise InputError(f"{source} names no net. {_ADVICE}")
    if not name.endswith(".py"):
        raise InputError(
            f"{source}: the net {files.shown(name)} is not a Python file. fastdp runs torch "
            f"models, and cannot read a Caffe net file. {_ADVICE}"
        )
    given = Path(name).expanduser()
    candidates = dict.fromkeys([Path(config._path or "").parent / given, given])
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    tried = " or ".join(files.shown(candidate.absolute()) for candidate in candidates)
    raise InputError(f"{source}: there is no net file at {tried}.")


def build(config: SolverConfig, rank: int, world_size: int) -> Net:
    path = find(config).absolute()
    # Before the file runs, so that the seed fixes the initial weights.
    seed(config, rank)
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
    make = getattr(module, "net", None)
    if not callable(make):
        raise InputError(f"{files.shown(path)} defines no function net(rank, world_size).")
    net = make(rank, world_size)
    if not isinstance(net, Net):
        raise InputError(
            f"net() in {files.shown(path)} must return a fastdp.Net, not {type(net).__name__}."
        )
    return net


def seed(config: SolverConfig, rank: int) -> None:
    if config.random_seed >= 0:
        randomness.seed(config.random_seed + rank)
