"""What Caffe's forks can ask of a solver, and fastdp does not implement."""

from collections.abc import Mapping
from typing import Any

from fastdp.formats.block import Block

# The feature that each of these fields turns on, unless it has its default.
SWITCHES = {
    "disabled_update": "training without updates, from Intel's Caffe",
    "larc_turbo": "a variant of LARC, from NVIDIA's Caffe",
    "momentum_policy": "a momentum schedule, from NVIDIA's Caffe",
    "weight_decay_policy": "a decay schedule, from NVIDIA's Caffe",
    "solver_data_type": "state in another precision, from NVIDIA's Caffe",
    "max_lr": "a cyclical rate",
    "plateau_winsize": "dropping the rate on a plateau, from SSD's Caffe",
}

REFUSED_CHOICES = {"lr_policy": ("triangular", "plateau"), "type": ("sag",)}


def turned_on(values: Mapping[str, Any]) -> list[str]:
    """The switches among `values` that would change the maths."""
    defaults = Block("SolverParameter")
    return [name for name in values if name in SWITCHES and values[name] != getattr(defaults, name)]
