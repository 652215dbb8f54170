"""A net file as it was read, and the state that chooses among its layers."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fastdp import files
from fastdp.errors import InputError
from fastdp.formats.block import Block
from fastdp.messages import quoted


@dataclasses.dataclass(frozen=True)
class Definition:
    net: Block
    source: str  # for messages
    # Where its relative paths start, in order.
    folders: tuple[Path, ...]
    phase: str = "TEST"
    level: int = 0
    stages: tuple[str, ...] = ()
    # For the order and the augmentation of the data. All ranks must have the same.
    seed: int = 0

    def in_state(self, phase: str, override: Mapping[str, Any] | None = None) -> "Definition":
        """The file's own `state` counts over `phase`, and `override` over both. Stages add up."""
        states: tuple[Mapping[str, Any], ...] = (
            {"phase": phase, "level": 0},
            self.net.state.given,
            override or {},
        )
        merged = {name: value for state in states for name, value in state.items()}
        stages = tuple(stage for state in states for stage in state.get("stage", ()))
        return dataclasses.replace(
            self, phase=merged["phase"], level=merged["level"], stages=stages
        )

    def includes(self, layer: Block) -> bool:
        if layer.include and layer.exclude:
            raise InputError("it has both include and exclude rules. Keep one kind.")
        if layer.include:
            return any(map(self._meets, layer.include))
        return not any(map(self._meets, layer.exclude))

    def find(self, name: str) -> Path:
        return find(name, self.folders)

    def _meets(self, rule: Block) -> bool:
        return (
            ("phase" not in rule or rule.phase == self.phase)
            and ("min_level" not in rule or self.level >= rule.min_level)
            and ("max_level" not in rule or self.level <= rule.max_level)
            and all(stage in self.stages for stage in rule.stage)
            and not any(stage in self.stages for stage in rule.not_stage)
        )


def find(name: str, folders: Iterable[Path]) -> Path:
    """The absolute path of the first `name` that exists in one of the folders."""
    tried = []
    for folder in folders:
        path = (folder / os.path.expanduser(name)).absolute()
        if os.path.exists(path):
            return path
        tried.append(files.shown(path))
    raise InputError(
        f"{quoted(name, 200)} does not exist. Tried {' and '.join(dict.fromkeys(tried))}."
    )
