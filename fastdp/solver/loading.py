"""From a solver file to its Net, which is written in Python or in Caffe's net files."""

import torch

from fastdp import files
from fastdp.errors import InputError
from fastdp.launch import torchrun
from fastdp.solver import caffe_net, python_net, randomness
from fastdp.solver.config import SolverConfig
from fastdp.solver.config.fields import TRAIN_NET_FIELDS
from fastdp.solver.net import Net


def is_python(config: SolverConfig) -> bool:
    if not any(getattr(config, name) for name in TRAIN_NET_FIELDS):
        source = files.shown(config._path or "The solver")
        raise InputError(f"{source} names no net. {python_net.ADVICE}")
    return (config.net or config.train_net or "").endswith(".py")


def build(config: SolverConfig, rank: int, world_size: int, device: torch.device | None) -> Net:
    """Without a `device`, a Python net stays where it is, and a Caffe net follows solver_mode."""
    seed(config, rank)  # first, so that it fixes the initial weights
    if is_python(config):
        net = python_net.build(config, rank, world_size)
    else:
        net = caffe_net.build(config, rank, world_size)
        device = device or _device_of_mode(config, world_size)
    if device:
        net.model.to(device)
    return net


def seed(config: SolverConfig, rank: int) -> None:
    if config.random_seed >= 0:
        randomness.seed(config.random_seed + rank)


def _device_of_mode(config: SolverConfig, world_size: int) -> torch.device:
    if config.solver_mode != "GPU" or not torch.cuda.is_available():
        return torch.device("cpu")
    if torchrun.is_launched():
        return torch.device("cuda", torchrun.local_rank() % torch.cuda.device_count())
    if world_size == 1 and isinstance(config.device_id, int):
        return torch.device("cuda", config.device_id)
    return torch.device("cuda", torch.cuda.current_device())
