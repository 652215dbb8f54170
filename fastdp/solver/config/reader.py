"""Makes a SolverConfig of a solver file and of the command line's `field=value` settings."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar

from google.protobuf import json_format

from fastdp import prototxt
from fastdp.errors import InputError
from fastdp.messages import printable, quoted, warn
from fastdp.prototxt import Field
from fastdp.solver.config import checks, forks
from fastdp.solver.config.fields import SolverFields
from fastdp.solver.config.message import SolverMessage

MAX_SIZE = 1 << 20

_INLINE_NETS = ("net_param", "train_net_param", "test_net_param")
_NET_FILE_FIELDS = ("name", "layer", "layers", "input")

Config = TypeVar("Config", bound=SolverFields)


def read_file(
    cls: type[Config], path: str | os.PathLike[str], settings: Sequence[str] = ()
) -> Config:
    """Each of `settings`, a `field=value`, replaces what the file says about that field."""
    path = os.fspath(path)
    values, places = _values(prototxt.read(path, "solver file", MAX_SIZE))
    for setting in settings:
        new_values, new_places = _values(_parse_setting(setting))
        values = {name: value for name, value in values.items() if name not in new_places}
        values |= new_values
        places |= new_places
    if not places:
        raise InputError(f"{printable(path)} sets no field: it is empty, or all comments.")
    return _config(cls, values, places, path)


def read_text(cls: type[Config], text: str) -> Config:
    prototxt.check_size(len(text), "<text>", "solver file", MAX_SIZE)
    return _config(cls, *_values(prototxt.parse(text, "<text>")), None)


def _parse_setting(setting: str) -> list[Field]:
    name, equals, value = (part.strip() for part in setting.partition("="))
    if not equals or not name.isidentifier():
        raise InputError(f"--set takes field=value, like base_lr=0.01; got {quoted(setting)}.")
    field = SolverMessage.DESCRIPTOR.fields_by_name.get(name)
    # The shell has taken the quotes, and brackets are a nuisance to get past it.
    if field and not value.startswith(("[", '"', "'")):
        if field.type == field.TYPE_STRING:
            value = _in_quotes(value)
        elif field.is_repeated:
            value = f"[{value}]"
    return prototxt.parse(f"{name}: {value}", f"--set {setting}", numbered=False)


def _in_quotes(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _with_net_as_text(field: Field) -> Field:
    if field.name not in _INLINE_NETS:
        return field
    nets = [n if isinstance(n, str) else _in_quotes(prototxt.to_text(n)) for n in field.values]
    return field._replace(values=[*nets])


def _values(fields: list[Field]) -> tuple[dict[str, Any], dict[str, str]]:
    """The value of each field that is set, and the place to name in an error about it."""
    for field in fields:
        if field.name in _NET_FILE_FIELDS:
            raise InputError(
                f"{field.place}: unknown field {quoted(field.name)}. This looks like a net file, "
                "not a solver file."
            )
    message = prototxt.fill(SolverMessage(), [_with_net_as_text(field) for field in fields])
    values = json_format.MessageToDict(message, preserving_proto_field_name=True)
    places = {field.name: field.place for field in reversed(fields)}
    # JSON has no infinity or NaN, so MessageToDict gives those as strings.
    for descriptor, value in message.ListFields():
        if descriptor.type == descriptor.TYPE_DOUBLE:
            values[descriptor.name] = list(value) if descriptor.is_repeated else value
    if len(values.get("device_id", ())) == 1:
        (values["device_id"],) = values["device_id"]
    if "solver_type" in values:
        if "type" in values:
            raise InputError(
                f"{places['solver_type']}: solver_type: this is the old name of type, which is "
                "also set. Remove solver_type."
            )
        values["type"], places["type"] = values.pop("solver_type"), places["solver_type"]
    return values, places


def _config(
    cls: type[Config], values: dict[str, Any], places: dict[str, str], path: str | None
) -> Config:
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
