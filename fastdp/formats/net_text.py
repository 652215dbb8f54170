"""From a net file's text to blocks of settings, with the old forms brought up to date."""

import contextlib
import os
from collections.abc import Collection
from typing import Any, NamedTuple

from fastdp.errors import InputError
from fastdp.formats import dialects, hints, old_forms, prototxt, prototxt_values, spelling
from fastdp.formats.block import Block
from fastdp.formats.prototxt import Field
from fastdp.messages import printable, quoted, warn

MAX_SIZE = 16 << 20
MAX_LAYERS = 50_000

_LAYER_BLOCKS = {"layer": "LayerParameter", "layers": "V1LayerParameter"}
_UNKNOWN = (
    " If it comes from a fork of Caffe, supply that fork's layer with "
    "fastdp.netfile.register_layer."
)
_SOLVER_FIELDS = ("net", "train_net", "base_lr", "lr_policy", "max_iter", "test_iter")


class Types(NamedTuple):
    """The types of layer that the caller has."""

    built_in: Collection[str]
    # The settings of these, like those of an unknown type, are read without the schema.
    registered: Collection[str] = ()


def read_file(path: str | os.PathLike[str], types: Types) -> Block:
    return _net(prototxt.read(path, "net file", MAX_SIZE), printable(os.fspath(path)), types)


def read_text(text: str, source: str, types: Types) -> Block:
    return _net(prototxt.parse(text, source, numbered=False), printable(source), types)


def _net(fields: list[Field], source: str, types: Types) -> Block:
    """Its `layer` has every layer in today's form, each with its `place` in the file."""
    for field in fields:
        if field.name in _SOLVER_FIELDS:
            raise InputError(
                f"{field.place}: unknown field {quoted(field.name)}. This looks like a solver "
                "file, not a net file."
            )
    reader = _Reader(types)
    net = reader.block("NetParameter", [x for x in fields if x.name not in _LAYER_BLOCKS])
    written = [(f, value) for f in fields if f.name in _LAYER_BLOCKS for value in f.values]
    if not written and not net.input:
        raise InputError(f"{source} has no layer. Is it the right file?")
    if len(written) > MAX_LAYERS:
        raise InputError(f"{source} has more than the limit of {MAX_LAYERS:,} layers.")
    layers = old_forms.upgraded([reader.layer(field, value) for field, value in written])
    if reader.hints:
        warn(
            f"{source}: ignoring {', '.join(sorted(reader.hints))}: these hints to Caffe's forks "
            "do not change the net."
        )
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


class _Reader:
    def __init__(self, types: Types) -> None:
        self.hints: set[str] = set()
        self._with_schema = set(types.built_in) - set(types.registered)
        names = (*types.built_in, *types.registered)
        self._old_types = {_folded(x): x for x in names} | {"SOFTMAXLOSS": "SoftmaxWithLoss"}
        for name, number in dialects.text()["V1LayerParameter"].LayerType.items():
            self._old_types[str(number)] = self._old_types.get(_folded(name), name)

    def block(self, kind: str, fields: list[Field], **options: str) -> Block:
        message = dialects.text()[kind]()
        fields = hints.without(fields, message.DESCRIPTOR, self.hints)
        return Block.of(prototxt.fill(message, fields, **options))

    def layer(self, field: Field, fields: str | list[Field]) -> Block:
        if isinstance(fields, str):
            field.fail("takes a block in braces, not a value.")
        kind = _LAYER_BLOCKS[field.name]
        head = self.block(kind, [each for each in fields if each.name in ("name", "type")])
        is_old = field.name == "layers"
        layer_type = self._old_types.get(_folded(head.type), head.type) if is_old else head.type
        own, foreign = fields, []
        if layer_type and layer_type not in self._with_schema:
            common = dialects.text()[kind].DESCRIPTOR.fields_by_name
            own = [x for x in fields if x.name in common and not x.name.endswith("_param")]
            foreign = [x for x in fields if x.name not in common or x.name.endswith("_param")]
            for each in foreign:  # a slip in `bottom` or `loss_weight` must not pass as a setting
                if not each.name.endswith("_param") and spelling.correction(each.name, common):
                    own.append(each)
        try:
            layer = self.block(kind, own, unknown=_UNKNOWN)
        except InputError as error:
            where = f" It is in the layer {quoted(head.name)}." if head.name else ""
            raise InputError(f"{error}{where}") from None
        return layer.changed(
            **_without_schema(foreign) | {"type": layer_type, "place": field.place}
        )


def _folded(layer_type: str) -> str:
    return layer_type.replace("_", "").upper()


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
