"""Makes a SolverConfig of a solver file and of the command line's `field=value` settings."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar

from fastdp.errors import InputError
from fastdp.formats import solver_text
from fastdp.messages import printable, warn
from fastdp.solver.config import checks, forks
from fastdp.solver.config.fields import SolverFields, field_types

Config = TypeVar("Config", bound=SolverFields)


def read_file(
    cls: type[Config],
    path: str | os.PathLike[str],
    settings: Sequence[str] = (),
    default_type: str | None = None,
) -> Config:
    """Each of `settings`, a `field=value`, replaces what the file says about that field."""
    values, places = solver_text.read_file(path, settings)
    defaults = {"type": default_type} if default_type else {}
    return _config(cls, defaults | values, places, os.fspath(path))


def read_text(cls: type[Config], text: str) -> Config:
    return _config(cls, *solver_text.read_text(text, "<text>"), None)


def _config(
    cls: type[Config], values: dict[str, Any], places: dict[str, str], path: str | None
) -> Config:
    source = printable(path or "<text>")
    if refused := forks.turned_on(values):
        raise InputError(
            "\n".join(
                f"{places[name]}: {name}: turns on {forks.SWITCHES[name]}, which fastdp "
                "does not implement. So it cannot train as this file says."
                for name in refused
            )
        )
    implemented = field_types()
    ignored = [name for name in values if name not in implemented]
    try:
        config = cls(**{n: v for n, v in values.items() if n not in ignored}, _path=path)
    except checks.FieldError as error:
        # A field that is blamed without being written is one that the policy needs.
        place = places.get(error.field) or places.get("lr_policy", source)
        raise InputError(f"{place}: {error}") from None
    if ignored:
        warn(
            f"{source}: ignoring {', '.join(ignored)}: these fields of Caffe's forks have no "
            "effect on training."
        )
    return config
