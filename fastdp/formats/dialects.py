"""Where fastdp reads a file otherwise than caffe.proto says: once for text, once for binaries."""

import functools
from collections.abc import Collection
from typing import Any

from fastdp.formats import schema

_TYPES_IN_TEXT = {
    # Sizes, which the reader then refuses with their line if they are negative or absurd.
    "BlobProto": dict.fromkeys(("num", "channels", "height", "width"), "uint32"),
    "BlobShape": {"dim": "int32"},
    "NetParameter": {"input_dim": "uint32"},
    "TileParameter": {"tiles": "uint32"},
    # A SolverConfig keeps its inline nets as text.
    "SolverParameter": dict.fromkeys(("net_param", "train_net_param", "test_net_param"), "string"),
    # Forks add types of their own to this enum.
    "V1LayerParameter": {"type": "string"},
}
# A fork's file may use any other number for a field of another type, which would not parse.
_ONLY_IN_BINARIES = {
    "BlobProto": "num channels height width data shape double_data",
    "LayerParameter": "name type param blobs",
    "NetParameter": "layer layers",
    "ParamSpec": "name",
    "V0LayerParameter": "name blobs",
    "V1LayerParameter": "layer name param blobs",
}
_FREE_NUMBERS = 100_000


@functools.cache
def text() -> dict[str, Any]:
    """The classes for solver files and net files, by name."""
    file = schema.descriptor()
    messages = {message.name: message for message in file.message_type}
    for name, kinds in _TYPES_IN_TEXT.items():
        for field_name, kind in kinds.items():
            _set_type(_fields(messages[name])[field_name], kind)
    # So that a rate of 0.1 reaches Python as 0.1.
    _replace_type(file, "float", "double")
    # TSN's fork lists its GPUs here.
    devices = _fields(messages["SolverParameter"])["device_id"]
    devices.label = devices.LABEL_REPEATED
    _add_newer_settings(messages["V1LayerParameter"], messages["LayerParameter"])
    return schema.classes(file)


@functools.cache
def binary() -> dict[str, Any]:
    """The classes for weights, solver states, blobs and records, by name."""
    return schema.classes(_binary_file())


@functools.cache
def for_writing() -> dict[str, Any]:
    """Like `binary`, but a blob's values are raw bytes, which is how packed numbers are stored.

    An array then goes into a file in one copy, and not number by number.
    """
    file = _binary_file()
    blob = next(message for message in file.message_type if message.name == "BlobProto")
    for name in ("data", "double_data"):
        field = _fields(blob)[name]
        _set_type(field, "bytes")
        field.label = field.LABEL_OPTIONAL
        field.ClearField("options")
    return schema.classes(file)


def _binary_file() -> Any:
    file = schema.descriptor()
    for message in file.message_type:
        if message.name in _ONLY_IN_BINARIES:
            _keep(message, _ONLY_IN_BINARIES[message.name].split())
    # Caffe never checks that a name is UTF-8.
    _replace_type(file, "string", "bytes")
    return file


def _add_newer_settings(old_layer: Any, layer: Any) -> None:
    """Forks that kept the old form of a layer use it for the newer types too."""
    present = _fields(old_layer)
    for name, field in _fields(layer).items():
        if name.endswith("_param") and name not in present:
            old_layer.field.append(field)
            old_layer.field[-1].number += _FREE_NUMBERS


def _fields(message: Any) -> dict[str, Any]:
    return {field.name: field for field in message.field}


def _keep(message: Any, names: Collection[str]) -> None:
    for index in reversed(range(len(message.field))):
        if message.field[index].name not in names:
            del message.field[index]


def _replace_type(file: Any, old: str, new: str) -> None:
    for message in file.message_type:
        for field in message.field:
            if field.type == _type_number(field, old):
                _set_type(field, new)


def _set_type(field: Any, kind: str) -> None:
    field.type = _type_number(field, kind)
    field.ClearField("type_name")


def _type_number(field: Any, kind: str) -> int:
    number: int = field.Type.Value(f"TYPE_{kind.upper()}")
    return number
