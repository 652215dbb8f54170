"""From a solver file's text, and the command line's `field=value` settings, to plain values."""

import os
from collections.abc import Sequence
from typing import Any

from fastdp import files
from fastdp.errors import InputError
from fastdp.formats import dialects, prototxt
from fastdp.formats.block import Block
from fastdp.formats.prototxt import Field
from fastdp.messages import quoted

MAX_SIZE = 1 << 20

_INLINE_NETS = ("net_param", "train_net_param", "test_net_param")
_NET_FILE_FIELDS = ("name", "layer", "layers", "input")

# The value of each field that is set, and the place to name in an error about it.
Found = tuple[dict[str, Any], dict[str, str]]


def read_file(path: str | os.PathLike[str], settings: Sequence[str] = ()) -> Found:
    """Each of `settings`, a `field=value`, replaces what the file says about that field."""
    values, places = _values(prototxt.read(path, "solver file", MAX_SIZE))
    for setting in settings:
        new_values, new_places = _values(_parse_setting(setting))
        values = {name: value for name, value in values.items() if name not in new_places}
        values |= new_values
        places |= new_places
    if not places:
        raise InputError(f"{files.shown(path)} sets no field: it is empty, or all comments.")
    return values, places


def read_text(text: str, source: str) -> Found:
    prototxt.check_size(len(text), source, "solver file", MAX_SIZE)
    return _values(prototxt.parse(text, source))


def _message() -> Any:
    return dialects.text()["SolverParameter"]


def _parse_setting(setting: str) -> list[Field]:
    name, equals, value = (part.strip() for part in setting.partition("="))
    if not equals or not name.isidentifier():
        raise InputError(f"--set takes field=value, like base_lr=0.01; got {quoted(setting)}.")
    field = _message().DESCRIPTOR.fields_by_name.get(name)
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


def _values(fields: list[Field]) -> Found:
    for field in fields:
        if field.name in _NET_FILE_FIELDS:
            raise InputError(
                f"{field.place}: unknown field {quoted(field.name)}. This looks like a net file, "
                "not a solver file."
            )
    message = prototxt.fill(_message()(), [_with_net_as_text(field) for field in fields])
    values = Block.of(message).as_dict()
    places = {field.name: field.place for field in reversed(fields)}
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
