"""Turns a solver file's text into field values, with protobuf's text-format parser.

That parser is stricter than people type, and forgets where each field stood. So one pass over the
tokens comes first: it respells values, notes lines and enforces the limits. It moves no token to
another line, and leaves the grammar to protobuf.
"""

import re
import types
import typing
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from google.protobuf import json_format, text_encoding, text_format

from fastdp.errors import InputError
from fastdp.messages import did_you_mean, printable, quoted
from fastdp.solver import checks, forks, schema, spelling
from fastdp.solver.config import field_types
from fastdp.solver.text import Token, tokens

MAX_SIZE = 1 << 20
MAX_DEPTH = 32

_INLINE_NETS = ("net_param", "train_net_param", "test_net_param")
_NET_FILE_FIELDS = ("name", "layer", "layers", "input")
_OPENING, _CLOSING = ("{", "<"), ("}", ">")


def _solver_message() -> Any:
    kinds = {
        name: typing.get_args(kind)[0] if isinstance(kind, types.UnionType) else kind
        for name, kind in field_types().items()
    }
    kinds |= forks.FIELD_TYPES | {
        "train_state": "NetState",
        "test_state": schema.repeated("NetState"),
        "device_id": list[int],
        "solver_mode": "SolverMode",
        "snapshot_format": "SnapshotFormat",
        "solver_type": "SolverType",
    }
    net_state = {1: ("phase", "Phase"), 2: ("level", int), 3: ("stage", list[str])}
    enums = {
        "Phase": ("TRAIN", "TEST"),
        "SolverMode": checks.CHOICES["solver_mode"],
        "SnapshotFormat": checks.CHOICES["snapshot_format"],
        "SolverType": [name.upper() for name in checks.CHOICES["type"] if name != "AdamW"],
    }
    messages = {"NetState": net_state, "Solver": dict(enumerate(kinds.items(), 1))}
    return schema.message_classes(messages, enums)["Solver"]


SolverMessage = _solver_message()


@dataclass
class Fields:
    """The fields that a text sets, and for each the place to name in an error."""

    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)


def parse(text: str, source: str, *, numbered: bool = True) -> Fields:
    """`source` names the text in errors, followed by a line number if `numbered`."""
    check_size(len(text), source)
    if "\0" in text.rstrip("\0"):
        raise InputError(
            f"{printable(source)} has zero bytes in it, so it is damaged or a binary file. "
            "A solver file is text."
        )
    scan = _Scan(text.rstrip("\0"), source, numbered)
    message = SolverMessage()
    try:
        text_format.Parse(scan.respelled(), message)
    except text_format.ParseError as error:
        scan.explain(error)
    values = json_format.MessageToDict(message, preserving_proto_field_name=True)
    places = {name: scan.place(line) for name, line in scan.first_lines.items()}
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
    return Fields(values, places)


def check_size(size: int, source: str) -> None:
    if size > MAX_SIZE:
        raise InputError(
            f"{printable(source)} is larger than the limit of {MAX_SIZE >> 20} MiB for a solver "
            "file. Is it the right file?"
        )


class _Scan:
    """The pass that comes before protobuf's."""

    def __init__(self, text: str, source: str, numbered: bool) -> None:
        self._tokens = tokens(text)
        self._source = printable(source)
        self._numbered = numbered
        self._output: defaultdict[int, list[str]] = defaultdict(list)
        self._field_names: dict[int, str] = {}
        self.first_lines: dict[str, int] = {}

    def place(self, line: int) -> str:
        return f"{self._source}:{line}" if self._numbered else self._source

    def respelled(self) -> str:
        self._block(SolverMessage.DESCRIPTOR, self.first_lines, depth=0)
        numbers = range(1, max(self._output, default=0) + 1)
        return "\n".join(" ".join(self._output[number]) for number in numbers)

    def explain(self, error: text_format.ParseError) -> NoReturn:
        last = max(self._output)
        line = min(error.GetLine() or last, last)
        # protobuf puts the position and the whole line in front of its reason.
        reason = re.sub(r"^[\d:]+ : ('.*': )?", "", str(error))
        before = [number for number in self._field_names if number <= line]
        name = f"{self._field_names[max(before)]}: " if before else ""
        self._fail(line, f"{name}{printable(reason[:200])} Write each field as name: value.")

    def _fail(self, line: int, problem: str) -> NoReturn:
        raise InputError(f"{self.place(line)}: {problem}") from None

    def _block(self, message: Any, first_lines: dict[str, int], depth: int) -> None:
        """Scans the fields of one message, up to its closing brace."""
        current: Any = None
        awaited: Token | None = None  # the name of a field that has no value yet
        in_list = False
        for token in self._tokens:
            text = token.text
            if token.kind == "unclosed":
                name = f"{current.name}: " if current else ""
                self._fail(token.line, f"{name}a quote is never closed. Add the closing quote.")
            elif token.kind == "mark":
                if text in _OPENING and current and (awaited or in_list):
                    self._nested(token, current, depth + 1)
                    awaited = None
                    continue
                if text in _CLOSING and depth:
                    self._output[token.line].append(text)
                    return
                if text in ("[", "]"):
                    if text == "[" and awaited and not current.is_repeated:
                        self._fail(token.line, f"{current.name}: takes one value, not a list.")
                    in_list, awaited = text == "[" and awaited is not None, None
            elif awaited and token.line > awaited.line and text in message.fields_by_name:
                break
            elif awaited or in_list or (token.kind == "string" and current):
                try:
                    text, awaited = spelling.respell(token, current, in_list), None
                except ValueError as error:
                    self._fail(token.line, f"{current.name}: {error}")
            else:
                current, awaited = self._field(token, message, current, first_lines), token
            self._output[token.line].append(text)
        if awaited:
            self._fail(awaited.line, f"{awaited.text}: has no value. Add one, or remove the field.")

    def _field(self, name: Token, message: Any, previous: Any, first_lines: dict[str, int]) -> Any:
        found = message.fields_by_name.get(name.text)
        if found is None:
            self._fail(name.line, _unknown_field(name.text, message, previous))
        if name.text in first_lines and not found.is_repeated:
            self._fail(
                name.line,
                f"{name.text}: already set on line {first_lines[name.text]}. Remove one.",
            )
        first_lines.setdefault(name.text, name.line)
        self._field_names[name.line] = name.text
        return found

    def _nested(self, brace: Token, owner: Any, depth: int) -> None:
        output = self._output[brace.line]
        if owner.message_type:
            output.append(brace.text)
            self._block(owner.message_type, {}, depth)
        elif owner.name in _INLINE_NETS:
            net = " ".join(self._inline_net(brace, owner.name, depth))
            if output[-1:] not in ([":"], ["["], [","]):
                output.append(":")
            output.append(f'"{text_encoding.CEscape(net.encode(errors="replace"), False)}"')
        else:
            self._fail(brace.line, f"{owner.name}: takes a value, not a block in braces.")

    def _inline_net(self, brace: Token, name: str, depth: int) -> Iterator[str]:
        outside = depth - 1
        for token in self._tokens:
            if token.kind == "mark":
                depth += (token.text in _OPENING) - (token.text in _CLOSING)
            if depth > MAX_DEPTH:
                self._fail(token.line, f"{name}: nested deeper than the limit of {MAX_DEPTH}.")
            if depth == outside:
                return
            yield f'"{token.text}"' if token.kind == "string" else token.text
        self._fail(brace.line, f"{name}: a brace is never closed. Add the closing brace.")


def _unknown_field(word: str, message: Any, previous: Any) -> str:
    if word.startswith(("//", "/*", "%")):
        return f"unexpected {quoted(word)}. Comments begin with #."
    if previous and not re.match(r"[^\W\d]", word):
        several = "Put several in brackets, like [100, 200]."
        advice = several if previous.is_repeated else "It takes one value, with no spaces in it."
        return f"{previous.name}: unexpected {quoted(word)} after the value. {advice}"
    if word in _NET_FILE_FIELDS:
        return f"unknown field {quoted(word)}. This looks like a net file, not a solver file."
    advice = did_you_mean(word, message.fields_by_name) or " Remove it, or put # before it."
    return f"unknown field {quoted(word)}.{advice}"
