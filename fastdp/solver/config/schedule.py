"""The learning rate and momentum of an iteration. Iterations count finished updates, from 0."""

import math
import struct

from fastdp.errors import TrainingError
from fastdp.solver.config import SolverConfig


def as_float32(value: float) -> float:
    """Caffe holds its settings as float32. That shows where one is raised to a high power."""
    rounded: float = struct.unpack("f", struct.pack("f", value))[0]
    return rounded


def drops_at(config: SolverConfig, iteration: int, drops: int) -> int:
    """How often "multistep" has dropped, given the count at the iteration before.

    As in Caffe it drops once per iteration at most, so repeated or unsorted values act late.
    """
    due = drops < len(config.stepvalue) and iteration >= config.stepvalue[drops]
    return drops + (due and config.lr_policy == "multistep")


def rate(config: SolverConfig, iteration: int, drops: int) -> float:
    if iteration < config.warmup_iter:
        value = _between(config.warmup_start_lr, config.base_lr, iteration / config.warmup_iter)
    elif iteration < config.rampup_interval:
        part = iteration / config.rampup_interval
        value = _between(config.rampup_lr, config.base_lr, part**2)
    else:
        try:
            value = _policy_rate(config, iteration, drops)
        except (OverflowError, ZeroDivisionError):
            raise TrainingError(
                f'lr_policy "{config.lr_policy}" gives an infinite rate at iteration {iteration}. '
                "Check gamma and power."
            ) from None
    return max(value, config.min_lr)


def momentum(config: SolverConfig, iteration: int) -> float:
    """SGD's history holds the old rate, so Intel's warm-up scales it up to the new one."""
    if config.type == "SGD" and 0 < iteration < config.warmup_iter:
        before = rate(config, iteration - 1, 0)
        if before:
            return config.momentum * rate(config, iteration, 0) / before
    return config.momentum


def _between(start: float, end: float, part: float) -> float:
    return start + (end - start) * part


def _policy_rate(config: SolverConfig, iteration: int, drops: int) -> float:
    base, gamma, power = config.base_lr, as_float32(config.gamma), as_float32(config.power)
    match config.lr_policy:
        case "step":
            return base * math.pow(gamma, iteration // config.stepsize)
        case "exp":
            return base * math.pow(gamma, iteration)
        case "inv":
            return base * math.pow(1 + gamma * iteration, -power)
        case "multistep":
            return base * math.pow(gamma, drops)
        case "sigmoid":
            exponent = -gamma * (iteration - config.stepsize)
            return base / (1 + math.exp(min(exponent, 700)))  # exp overflows beyond 709
        case "poly":
            return _between(config.min_lr, base, _part_left(config, iteration) ** power)
        case "cosine":
            angle = math.pi * _part_left(config, iteration)
            return _between(config.min_lr, base, (1 - math.cos(angle)) / 2)
        case "multifixed":
            stages = zip(config.stageiter, config.stagelr, strict=True)
            return next((lr for last, lr in stages if iteration <= last), config.stagelr[-1])
        case _:
            return base


def _part_left(config: SolverConfig, iteration: int) -> float:
    # Past max_iter Caffe's rate turns negative or NaN. Here it stays at its last value.
    return max(0.0, 1 - iteration / config.max_iter)
