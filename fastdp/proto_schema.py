"""protobuf message types, declared as Python data so that building fastdp needs no protoc."""

import typing
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto

_SCALARS = {
    bool: _Field.TYPE_BOOL,
    int: _Field.TYPE_INT32,
    float: _Field.TYPE_DOUBLE,
    str: _Field.TYPE_STRING,
    bytes: _Field.TYPE_BYTES,
    "int64": _Field.TYPE_INT64,
    "uint32": _Field.TYPE_UINT32,
    "float32": _Field.TYPE_FLOAT,
}


def message_classes(
    messages: Mapping[str, Mapping[int, tuple[str, Any]]],
    enums: Mapping[str, Sequence[str] | Mapping[int, str]] | None = None,
) -> dict[str, Any]:
    """Makes a class for each message, which is given as {number: (name, kind)}.

    A kind is a key of _SCALARS or the name of a message or enum, bare or inside `list[...]`.
    """
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", syntax="proto2")
    for enum_name, values in (enums or {}).items():
        # Each in a scope of its own, or no two could have a value of the same name.
        enum = file.message_type.add(name=enum_name).enum_type.add(name="Value")
        for number, value in values.items() if isinstance(values, Mapping) else enumerate(values):
            enum.value.add(name=value, number=number)
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for number, (name, kind) in fields.items():
            field = message.field.add(name=name, number=number, label=_Field.LABEL_OPTIONAL)
            if typing.get_origin(kind) is list:
                field.label = _Field.LABEL_REPEATED
                (kind,) = typing.get_args(kind)
                if kind in (float, "float32", "int64"):
                    field.options.packed = True
            if kind in _SCALARS:
                field.type = _SCALARS[kind]
            else:
                field.type = _Field.TYPE_MESSAGE if kind in messages else _Field.TYPE_ENUM
                field.type_name = f".{kind}" if kind in messages else f".{kind}.Value"
    # A pool of our own can't clash with a real caffe_pb2 in the same process.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in messages}


def repeated(kind: Any) -> Any:
    """`list[kind]`, for a kind that is a name and so would not pass as a type."""
    return list[kind]
