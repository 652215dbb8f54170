"""LARS and LARC: each tensor's rate follows the ratio of its weight's norm to its gradient's.

Everything here stays on the device, so a GPU's host does not wait.
"""

import torch
from torch import Tensor

from fastdp.solver.config import SolverConfig


def are_on(config: SolverConfig) -> bool:
    return config.local_lr_auto or config.larc


def factors(config: SolverConfig, rate: float, weights: Tensor, gradients: Tensor) -> Tensor:
    """What takes the place of each tensor's lr_mult, given its two norms and the global rate."""
    if config.local_lr_auto:
        trust = config.local_gw_ratio * weights / (gradients + config.weight_decay * weights)
    else:
        trust = (1 - config.momentum) * config.larc_eta * weights / gradients
    trust = torch.where((weights > 0) & (gradients > 0), trust, 1.0)
    if config.larc and config.larc_policy == "clip":  # so the tensor's rate is min(rate, trust)
        return torch.where(trust < rate, trust / rate, 1.0)
    return trust
