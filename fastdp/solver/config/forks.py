"""Solver fields of Caffe's forks that fastdp knows and does not implement."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Switch(NamedTuple):
    """A field that changes the maths unless it has the value `off`."""

    kind: Any
    off: Any
    feature: str


SWITCHES = {
    "disabled_update": Switch(bool, False, "training without updates, from Intel's Caffe"),
    "larc_turbo": Switch(bool, False, "a variant of LARC, from NVIDIA's Caffe"),
    "momentum_policy": Switch(str, "fixed", "a momentum schedule, from NVIDIA's Caffe"),
    "weight_decay_policy": Switch(str, "fixed", "a decay schedule, from NVIDIA's Caffe"),
    "solver_data_type": Switch(str, "FLOAT", "state in another precision, from NVIDIA's Caffe"),
    "max_lr": Switch(float, 0.0, "a cyclical rate"),
    "plateau_winsize": Switch(list[int], [], "dropping the rate on a plateau, from SSD's Caffe"),
}

HARMLESS: dict[str, Any] = {
    "eval_type": str,
    "ap_version": str,
    "show_per_class_result": bool,
    "richness": int,
    "engine": str,
    "test_offset": int,
    "test_and_snapshot_last_epochs": int,
    "store_blobs_in_old_format": bool,
    # These only tune what one of the switches turns on.
    "max_momentum": float,
    "momentum_power": float,
    "max_weight_decay": float,
    "weight_decay_power": float,
}

FIELD_TYPES = HARMLESS | {name: switch.kind for name, switch in SWITCHES.items()}

REFUSED_CHOICES = {"lr_policy": ("triangular", "plateau"), "type": ("sag",)}


def turned_on(values: Mapping[str, Any]) -> list[str]:
    """The switches among `values` that would change the maths."""
    return [name for name in values if name in SWITCHES and values[name] != SWITCHES[name].off]
