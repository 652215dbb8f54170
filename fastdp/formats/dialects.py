"""Where fastdp reads a file otherwise than caffe.proto says: once for text, once for binaries."""

import functools
from collections.abc import Collection
from typing import Any

from fastdp.formats import schema

# fastdp does not implement these. As unknown fields they are refused, and not ignored in silence.
_NOT_IN_TEXT = {
    "BlobProto": "diff double_data double_diff",
    "LayerParameter": "clip_param hdf5_output_param recurrent_param swish_param window_data_param",
    "PoolingParameter": "round_mode",
    "V1LayerParameter": "hdf5_output_param layer window_data_param",
}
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
    "V1LayerParameter": "name param blobs",
}
_FREE_NUMBERS = 100_000


@functools.cache
def text() -> dict[str, Any]:
    """The classes for solver files and net files, by name."""
    file = schema.descriptor()
    messages = {message.name: message for message in file.message_type}
    for name, refused in _NOT_IN_TEXT.items():
        _keep(messages[name], _fields(messages[name]).keys() - refused.split())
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
    file = schema.descriptor()
    for message in file.message_type:
        if message.name in _ONLY_IN_BINARIES:
            _keep(message, _ONLY_IN_BINARIES[message.name].split())
    # Caffe never checks that a name is UTF-8.
    _replace_type(file, "string", "bytes")
    return schema.classes(file)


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
