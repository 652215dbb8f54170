"""Solver files and schedules."""

import os
from dataclasses import dataclass

from fastdp.solver.config import checks
from fastdp.solver.config.fields import SolverFields


# Defined here because pickles name it fastdp.solver.config.SolverConfig.
@dataclass(kw_only=True, slots=True)
class SolverConfig(SolverFields):
    """The settings of a Solver. docs/solver.md explains each field.

    Values are checked on construction, and again when a Solver takes its own copy.
    """

    def __post_init__(self) -> None:
        checks.check(self)
        checks.warn_of_bad_defaults(self)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "SolverConfig":
        """Reads a solver file. A fault in it raises an error with file, line and field."""
        # protobuf is imported only by those who read a file.
        from fastdp.solver.config import reader

        return reader.read_file(cls, path)

    @classmethod
    def from_text(cls, text: str) -> "SolverConfig":
        """Reads the text of a solver file."""
        from fastdp.solver.config import reader

        return reader.read_text(cls, text)
