"""The solver's fields that fastdp implements, as Python types. A test holds them to caffe.proto."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


class Unset(float):
    """Caffe's default of zero, told apart from a zero that somebody chose."""


UNSET = Unset()

CHOICES = {
    "type": ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam", "AdamW"),
    "lr_policy": (
        *("fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid"),
        *("multifixed", "cosine"),
    ),
    "regularization_type": ("L1", "L2"),
    "larc_policy": ("scale", "clip"),
    "solver_mode": ("CPU", "GPU"),
    "snapshot_format": ("HDF5", "BINARYPROTO"),
}
TRAIN_NET_FIELDS = ("net", "train_net", "net_param", "train_net_param")


@dataclass(kw_only=True, slots=True)
class SolverFields:
    """What a SolverConfig holds, without its checks. docs/solver.md explains each field."""

    net: str | None = None
    train_net: str | None = None
    test_net: list[str] = field(default_factory=list)
    # Nets written inside the solver file are kept as text.
    net_param: str | None = None
    train_net_param: str | None = None
    test_net_param: list[str] = field(default_factory=list)
    train_state: dict[str, Any] | None = None
    test_state: list[dict[str, Any]] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)

    type: str = "SGD"
    momentum: float = UNSET
    momentum2: float = 0.999
    rms_decay: float = 0.99
    delta: float = 1e-8
    weight_decay: float = 0.0
    regularization_type: str = "L2"
    clip_gradients: float = -1.0
    iter_size: int = 1
    max_iter: int = 0

    base_lr: float = UNSET
    lr_policy: str | None = None
    gamma: float = UNSET
    power: float = UNSET
    stepsize: int = 0
    stepvalue: list[int] = field(default_factory=list)
    # From Intel's Caffe.
    stagelr: list[float] = field(default_factory=list)
    stageiter: list[int] = field(default_factory=list)
    warmup_iter: int = 0
    warmup_start_lr: float = 0.0
    local_lr_auto: bool = False
    local_gw_ratio: float = 0.001
    # From NVIDIA's Caffe.
    rampup_interval: int = 0
    rampup_lr: float = 0.0
    min_lr: float = 0.0
    larc: bool = False
    larc_policy: str = "scale"
    larc_eta: float = 0.001

    display: int = 0
    average_loss: int = 1
    debug_info: bool = False
    test_iter: list[int] = field(default_factory=list)
    test_interval: int = 0
    test_initialization: bool = True
    test_compute_loss: bool = False

    snapshot: int = 0
    snapshot_prefix: str | None = None
    snapshot_after_train: bool = True
    snapshot_format: str = "BINARYPROTO"
    snapshot_diff: bool = False

    solver_mode: str | None = None
    device_id: int | list[int] = 0
    random_seed: int = -1
    layer_wise_reduce: bool = True

    # Where the file was, for the paths that are relative to it.
    _path: str | None = field(default=None, compare=False, repr=False)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A pickle from an earlier release lacks the newer fields, which get their defaults."""
        SolverFields.__init__(self, **state[1])


def field_types() -> Mapping[str, Any]:
    """The annotation of each field that a solver file can set."""
    return {f.name: f.type for f in dataclasses.fields(SolverFields) if not f.name.startswith("_")}
