"""From a net file's text to blocks of settings, with the old forms brought up to date."""

import contextlib
import itertools
import os
from collections.abc import Collection, Mapping
from typing import Any

from fastdp.errors import InputError
from fastdp.formats import dialects, prototxt, prototxt_values
from fastdp.formats.block import OLD_TRANSFORM, Block
from fastdp.formats.prototxt import Field
from fastdp.messages import printable, quoted

MAX_SIZE = 16 << 20
MAX_LAYERS = 50_000

_LAYER_BLOCKS = {"layer": "LayerParameter", "layers": "V1LayerParameter"}
_SOLVER_FIELDS = ("net", "train_net", "base_lr", "lr_policy", "max_iter", "test_iter")


def read_file(path: str | os.PathLike[str], types: Collection[str]) -> Block:
    """The settings of a layer whose type is not among `types` are read without the schema."""
    return _net(prototxt.read(path, "net file", MAX_SIZE), printable(os.fspath(path)), types)


def read_text(text: str, source: str, types: Collection[str]) -> Block:
    return _net(prototxt.parse(text, source, numbered=False), printable(source), types)


def _net(fields: list[Field], source: str, types: Collection[str]) -> Block:
    """Its `layer` has every layer in today's form, each with its `place` in the file."""
    for field in fields:
        if field.name in _SOLVER_FIELDS:
            raise InputError(
                f"{field.place}: unknown field {quoted(field.name)}. This looks like a solver "
                "file, not a net file."
            )
    net = _read("NetParameter", [field for field in fields if field.name not in _LAYER_BLOCKS])
    written = [(f, value) for f in fields if f.name in _LAYER_BLOCKS for value in f.values]
    if not written:
        raise InputError(f"{source} has no layer. Is it the right file?")
    if len(written) > MAX_LAYERS:
        raise InputError(f"{source} has more than the limit of {MAX_LAYERS:,} layers.")
    old_types = {name.upper(): name for name in types} | {"SOFTMAXLOSS": "SoftmaxWithLoss"}
    layers = (_layer(field, value, types, old_types) for field, value in written)
    return net.changed(layer=[*_inputs(net, source), *layers])


def _inputs(net: Block, source: str) -> list[Block]:
    """The layer that the net's `input` fields stand for."""
    sizes = net.input_dim
    shapes = [Block("BlobShape", dim=sizes[i : i + 4]) for i in range(0, len(sizes), 4)]
    shapes += net.input_shape
    if len(shapes) != len(net.input) or len(sizes) % 4:
        raise InputError(f"{source}: give each input one input_shape, or four input_dim.")
    section = Block("InputParameter", shape=shapes)
    given = {"name": "input", "type": "Input", "top": net.input, "input_param": section}
    return [Block("LayerParameter", **given, place=source)] if shapes else []


def _layer(
    field: Field, fields: str | list[Field], types: Collection[str], old_types: Mapping[str, str]
) -> Block:
    if isinstance(fields, str):
        field.fail("takes a block in braces, not a value.")
    kind, is_old = _LAYER_BLOCKS[field.name], field.name == "layers"
    if is_old and any(each.name == "layer" for each in fields):
        field.fail(
            "a layer block inside it is the form of Caffe's first version. Convert the file with "
            "Caffe's upgrade_net_proto_text."
        )
    head = _read(kind, [each for each in fields if each.name in ("name", "type")])
    layer_type = old_types.get(head.type.replace("_", "").upper()) if is_old else None
    layer_type = layer_type or head.type
    # The settings of another type of layer follow no schema that we know.
    is_known = layer_type in types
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
        Block("ParamSpec", **{k: v for k, v in zip(columns, row, strict=True) if v is not None})
        for row in itertools.zip_longest(*(given.pop(name, []) for name in columns.values()))
    ]
    for name in {"Data": ["data_param"], "ImageData": ["image_data_param"]}.get(old.type, []):
        section = dict(getattr(old, name).given)
        moved = {key: section.pop(key) for key in OLD_TRANSFORM if key in section}
        given[name] = Block(getattr(old, name).kind, **section)
        given["transform_param"] = old.transform_param.changed(**moved)
    return Block("LayerParameter", **given)


def _read(kind: str, fields: list[Field]) -> Block:
    return Block.of(prototxt.fill(dialects.text()[kind](), fields))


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
