"""The protobuf message of a solver file, derived from SolverConfig's fields."""

import types
import typing
from typing import Any

from fastdp.proto_schema import message_classes, repeated
from fastdp.solver.config import forks
from fastdp.solver.config.fields import CHOICES, field_types


def _solver_message() -> Any:
    kinds = {
        name: typing.get_args(kind)[0] if isinstance(kind, types.UnionType) else kind
        for name, kind in field_types().items()
    }
    kinds |= forks.FIELD_TYPES | {
        "train_state": "NetState",
        "test_state": repeated("NetState"),
        "device_id": list[int],
        "solver_mode": "SolverMode",
        "snapshot_format": "SnapshotFormat",
        "solver_type": "SolverType",
    }
    net_state = {1: ("phase", "Phase"), 2: ("level", int), 3: ("stage", list[str])}
    enums = {
        "Phase": ("TRAIN", "TEST"),
        "SolverMode": CHOICES["solver_mode"],
        "SnapshotFormat": CHOICES["snapshot_format"],
        "SolverType": [name.upper() for name in CHOICES["type"] if name != "AdamW"],
    }
    messages = {"NetState": net_state, "Solver": dict(enumerate(kinds.items(), 1))}
    return message_classes(messages, enums)["Solver"]


SolverMessage = _solver_message()
