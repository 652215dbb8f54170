"""Makes a SolverConfig of a solver file and of the command line's `field=value` settings."""

import os
from collections.abc import Sequence

from fastdp.errors import InputError
from fastdp.messages import printable, quoted, warn
from fastdp.solver import checks, forks, prototxt
from fastdp.solver.config import SolverConfig
from fastdp.solver.text import decode


def read_file(path: str | os.PathLike[str], settings: Sequence[str] = ()) -> SolverConfig:
    """Each of `settings`, a `field=value`, replaces what the file says about that field."""
    path = os.fspath(path)
    try:
        with open(path, "rb") as file:
            data = file.read(prototxt.MAX_SIZE + 1)
    except OSError as error:
        raise InputError(
            f"Cannot read the solver file {printable(path)}: {error.strerror}."
        ) from None
    prototxt.check_size(len(data), path)
    fields = prototxt.parse(decode(data), path)
    for setting in settings:
        change = _parse_setting(setting)
        for name in change.places:
            fields.values.pop(name, None)
        fields.values |= change.values
        fields.places |= change.places
    if not fields.places:
        raise InputError(f"{printable(path)} sets no field: it is empty, or all comments.")
    return _config(fields, path)


def read_text(text: str) -> SolverConfig:
    return _config(prototxt.parse(text, "<text>"), None)


def _parse_setting(setting: str) -> prototxt.Fields:
    name, equals, value = (part.strip() for part in setting.partition("="))
    if not equals or not name.isidentifier():
        raise InputError(f"--set takes field=value, like base_lr=0.01; got {quoted(setting)}.")
    field = prototxt.SolverMessage.DESCRIPTOR.fields_by_name.get(name)
    # The shell has taken the quotes, and brackets are a nuisance to get past it.
    if field and not value.startswith(("[", '"', "'")):
        if field.type == field.TYPE_STRING:
            value = '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
        elif field.is_repeated:
            value = f"[{value}]"
    return prototxt.parse(f"{name}: {value}", f"--set {setting}", numbered=False)


def _config(fields: prototxt.Fields, path: str | None) -> SolverConfig:
    values, places = fields.values, fields.places
    source = printable(path or "<text>")
    if refused := forks.turned_on(values):
        raise InputError(
            "\n".join(
                f"{places[name]}: {name}: turns on {forks.SWITCHES[name].feature}, which fastdp "
                "does not implement. Remove the field to train without it; the rate may then "
                "need tuning."
                for name in refused
            )
        )
    ignored = [name for name in values if name in forks.FIELD_TYPES]
    try:
        config = SolverConfig(**{n: v for n, v in values.items() if n not in ignored}, _path=path)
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
