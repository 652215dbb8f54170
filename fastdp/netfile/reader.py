"""From a net file's text to blocks of settings, with the old forms brought up to date."""

import contextlib
import functools
import itertools
import os
from typing import Any

from fastdp import prototxt, prototxt_values
from fastdp.errors import InputError
from fastdp.messages import printable, quoted
from fastdp.netfile import layers
from fastdp.netfile.schema import BLOCKS, OLD_TRANSFORM, SIGNED, Block, Choice, Of
from fastdp.proto_schema import message_classes, repeated
from fastdp.prototxt import Field

MAX_SIZE = 16 << 20
MAX_LAYERS = 50_000

_LAYER_BLOCKS = {"layer": "Layer", "layers": "OldLayer"}
_SOLVER_FIELDS = ("net", "train_net", "base_lr", "lr_policy", "max_iter", "test_iter")
_OLD_TYPES = {name.upper(): name for name in layers.BUILT_IN} | {"SOFTMAXLOSS": "SoftmaxWithLoss"}


def read_file(path: str | os.PathLike[str]) -> Block:
    return _net(prototxt.read(path, "net file", MAX_SIZE), printable(os.fspath(path)))


def read_text(text: str, source: str) -> Block:
    return _net(prototxt.parse(text, source, numbered=False), printable(source))


def _net(fields: list[Field], source: str) -> Block:
    """Its `layer` has every layer in today's form, each with its `place` in the file."""
    for field in fields:
        if field.name in _SOLVER_FIELDS:
            raise InputError(
                f"{field.place}: unknown field {quoted(field.name)}. This looks like a solver "
                "file, not a net file."
            )
    net = _read("Net", [field for field in fields if field.name not in _LAYER_BLOCKS])
    written = [(f, value) for f in fields if f.name in _LAYER_BLOCKS for value in f.values]
    if not written:
        raise InputError(f"{source} has no layer. Is it the right file?")
    if len(written) > MAX_LAYERS:
        raise InputError(f"{source} has more than the limit of {MAX_LAYERS:,} layers.")
    return net.changed(layer=[*_inputs(net, source), *itertools.starmap(_layer, written)])


def _inputs(net: Block, source: str) -> list[Block]:
    """The layer that the net's `input` fields stand for."""
    sizes = net.input_dim
    shapes = [Block("Shape", dim=sizes[i : i + 4]) for i in range(0, len(sizes), 4)]
    shapes += net.input_shape
    if len(shapes) != len(net.input) or len(sizes) % 4:
        raise InputError(f"{source}: give each input one input_shape, or four input_dim.")
    section = Block("input_param", shape=shapes)
    given = {"name": "input", "type": "Input", "top": net.input, "input_param": section}
    return [Block("Layer", **given, place=source)] if shapes else []


def _layer(field: Field, fields: str | list[Field]) -> Block:
    if isinstance(fields, str):
        field.fail("takes a block in braces, not a value.")
    kind, is_old = _LAYER_BLOCKS[field.name], field.name == "layers"
    if is_old and any(each.name == "layer" for each in fields):
        field.fail(
            "a layer block inside it is the form of Caffe's first version. Convert the file with "
            "Caffe's upgrade_net_proto_text."
        )
    head = _read(kind, [each for each in fields if each.name in ("name", "type")])
    layer_type = _OLD_TYPES.get(head.type.replace("_", "").upper()) if is_old else None
    layer_type = layer_type or head.type
    # The settings of another type of layer follow no schema that we know.
    is_known = layer_type in layers.BUILT_IN
    foreign = [] if is_known else [each for each in fields if each.name.endswith("_param")]
    try:
        layer = _read(kind, [each for each in fields if each not in foreign])
    except InputError as error:
        raise InputError(f"{error} It is in the layer {quoted(head.name)}.") from None
    layer = layer.changed(type=layer_type, place=field.place, **_without_schema(foreign))
    return _upgraded(layer) if is_old else layer


def _upgraded(old: Block) -> Block:
    given = dict(old.given)
    columns = {"name": "param", "share_mode": "blob_share_mode"}
    columns |= {"lr_mult": "blobs_lr", "decay_mult": "weight_decay"}
    given["param"] = [
        Block("Param", **{k: v for k, v in zip(columns, row, strict=True) if v is not None})
        for row in itertools.zip_longest(*(given.pop(name, []) for name in columns.values()))
    ]
    for name in {"Data": ["data_param"], "ImageData": ["image_data_param"]}.get(old.type, []):
        section = dict(getattr(old, name).given)
        moved = {key: section.pop(key) for key in OLD_TRANSFORM if key in section}
        given[name] = Block(name, **section)
        given["transform_param"] = old.transform_param.changed(**moved)
    return Block("Layer", **given)


def _read(kind: str, fields: list[Field]) -> Block:
    return _block(prototxt.fill(_messages()[kind](), fields))


def _block(message: Any) -> Block:
    def plain(field: Any, value: Any) -> Any:
        if field.enum_type:
            return field.enum_type.values_by_number[value].name
        return _block(value) if field.message_type else value

    given = {
        field.name: [plain(field, x) for x in value] if field.is_repeated else plain(field, value)
        for field, value in message.ListFields()
    }
    return Block(message.DESCRIPTOR.name, **given)


def _without_schema(fields: list[Field]) -> dict[str, Any]:
    """Numbers, booleans, strings and dicts. A field that repeats, or has brackets, is a list."""

    def plain(field: Field, value: str | list[Field]) -> Any:
        if not isinstance(value, str):
            return _without_schema(value)
        for convert in (int, float, {"true": True, "false": False}.__getitem__):
            with contextlib.suppress(ValueError, KeyError):
                return convert(value)
        try:
            return prototxt_values.unquoted(value)
        except ValueError as error:
            field.fail(str(error))

    found: dict[str, list[Any]] = {}
    for field in fields:
        for value in field.values:
            # The parser leaves the [1,2] of a list in one piece.
            is_joined = field.in_brackets and isinstance(value, str) and value[0] not in "\"'"
            parts: list[Any] = str(value).split(",") if is_joined else [value]
            found.setdefault(field.name, []).extend(plain(field, part) for part in parts)
    lists = {field.name for field in fields if field.in_brackets}
    return {name: x if len(x) > 1 or name in lists else x[0] for name, x in found.items()}


@functools.cache
def _messages() -> dict[str, Any]:
    enums: dict[str, dict[int, str]] = {}

    def kind_of(block: str, name: str, default: Any) -> Any:
        if isinstance(default, list):
            return repeated(kind_of(block, name, default[0]))
        if isinstance(default, Choice):
            enums[f"{block}_{name}"] = dict(enumerate(default.names, default.first_number))
            return f"{block}_{name}"
        if isinstance(default, Of):
            return default.block
        return "uint32" if type(default) is int and name not in SIGNED else type(default)

    messages = {
        block: {
            number: (name, kind_of(block, name, default))
            for number, (name, default) in enumerate(fields.items(), 1)
        }
        for block, fields in BLOCKS.items()
    }
    return message_classes(messages, enums)
