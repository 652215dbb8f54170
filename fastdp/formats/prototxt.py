"""Reads protobuf's text format as people really save and type it, for any schema.

`read` and `parse` give a tree of fields that know their lines, and `fill` puts such a tree into a
protobuf message. In between, a caller can take out the fields that it wants to treat itself.
protobuf's own parser would not do: it forgets lines, and refuses what has only one reading, such as
`1e5` for an integer or a string without quotes.
"""

import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from google.protobuf import text_format

from fastdp.errors import InputError
from fastdp.formats import prototxt_values, spelling
from fastdp.messages import printable, quoted

MAX_DEPTH = 32

_UNKNOWN = " If it comes from a fork of Caffe, fastdp cannot tell what it changes there."
_BRACES = {"{": "}", "<": ">"}
_PUNCTUATION = frozenset(":,;=[]{}<>")

# What browsers, terminals and word processors put into text. Each \udcXX is a byte of Windows-1252.
_DECORATION = re.compile(r"\x1b\[[\d;]*[mK]|^```\w*\s*$|[\ufeff\u200b-\u200f\u2060\u00ad\x1a]")
_NO_BREAK_SPACE = re.compile("[\u00a0\u2007\u2009\u202f\udca0]")
_LOOKALIKES = {
    '"': "\u201c\u201d\u201e\u201f\u2033\u00ab\u00bb\uff02\udc84\udc93\udc94",
    "'": "\u2018\u2019\u201a\u2032\udc91\udc92",
    "-": "\u2010\u2011\u2012\u2013\u2212\udc96",
    ":": "\uff1a",
    ",": "\uff0c",
    ";": "\uff1b",
}
_TO_ASCII = {ord(other): plain for plain, others in _LOOKALIKES.items() for other in others}
# Text in straight quotes keeps its characters, unless a curly quote before a comment closes it.
_IN_STRAIGHT_QUOTES = re.compile(
    r"""(?<!\\)("(?:\\.|(?!\u201d\s*#)[^"\\])*"|'(?:\\.|(?!\u2019\s*#)[^'\\])*')"""
)


class Field(NamedTuple):
    """One `name: value`, `name: [values]` or `name { block }`."""

    name: str
    # Each is a scalar as it was written, with any quotes, or the fields of a block.
    values: "list[str | list[Field]]"
    in_brackets: bool
    line: int
    place: str  # the file and line, for error messages

    def fail(self, problem: str) -> NoReturn:
        raise InputError(f"{self.place}: {self.name}: {problem}") from None


def read(path: str | os.PathLike[str], kind: str, max_size: int) -> list[Field]:
    """The fields of a file. `kind`, such as "solver file", is what errors call it."""
    name = printable(os.fspath(path))
    try:
        with open(path, "rb") as file:
            data = file.read(max_size + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {kind} {name}: {error.strerror}.") from None
    check_size(len(data), name, kind, max_size)
    try:
        # Bytes that are not UTF-8 become lone surrogates, which do no harm in a comment.
        text = data.decode(json.detect_encoding(data), errors="surrogateescape")
    except UnicodeDecodeError:
        raise _not_text(name) from None
    return parse(text, name)


def check_size(size: int, source: str, kind: str, max_size: int) -> None:
    if size > max_size:
        raise InputError(
            f"{source} is larger than the limit of {max_size >> 20} MiB for a {kind}. "
            "Is it the right file?"
        )


def parse(text: str, source: str, *, numbered: bool = True) -> list[Field]:
    """`source` names the text in errors, followed by a line number if `numbered`."""
    text = text.rstrip("\0")
    if "\0" in text:
        raise _not_text(printable(source))
    return _Parser(text, printable(source), numbered).block(None, "", depth=0)


def fill(message: Any, fields: list[Field], unknown: str = _UNKNOWN) -> Any:
    """Sets `fields` in a protobuf message, and returns the message.

    `unknown` ends the error about a field that the message lacks.
    """
    known, lines = message.DESCRIPTOR.fields_by_name, dict[str, int]()
    for field in fields:
        if field.name not in known:
            advice = spelling.correction(field.name, known) or unknown
            raise InputError(f"{field.place}: unknown field {quoted(field.name)}.{advice}")
        descriptor = known[field.name]
        if not descriptor.is_repeated:
            if field.in_brackets:
                field.fail("takes one value, not a list.")
            if field.name in lines:
                field.fail(f"already set on line {lines[field.name]}. Remove one.")
        lines[field.name] = field.line
        for value in field.values:
            _set(message, descriptor, field, value, unknown)
    return message


def to_text(fields: list[Field]) -> str:
    """One line that `parse` reads as the same fields."""

    def written(field: Field) -> str:
        values = ", ".join(v if isinstance(v, str) else f"{{ {to_text(v)} }}" for v in field.values)
        return f"{field.name}: [{values}]" if field.in_brackets else f"{field.name}: {values}"

    return " ".join(map(written, fields))


def _set(
    message: Any, descriptor: Any, field: Field, value: str | list[Field], unknown: str
) -> None:
    target = getattr(message, field.name)
    if descriptor.message_type:
        if isinstance(value, str):
            field.fail("takes a block in braces, not a value.")
        child = target.add() if descriptor.is_repeated else target
        child.SetInParent()  # an empty block counts as set
        fill(child, value, unknown)
        return
    if not isinstance(value, str):
        field.fail("takes a value, not a block in braces.")
    try:
        scalars = prototxt_values.convert(value, descriptor, field.in_brackets)
    except ValueError as error:
        field.fail(str(error))
    if descriptor.is_repeated:
        target.extend(scalars)
    else:
        setattr(message, field.name, *scalars)


def _not_text(source: str) -> InputError:
    return InputError(f"{source} is not text: it is damaged, or a binary file.")


def _plain_lines(text: str) -> Iterator[str]:
    for line in re.split(r"(?<!\r)\r+\n|\r|\n", text):
        parts = _IN_STRAIGHT_QUOTES.split(_NO_BREAK_SPACE.sub(" ", _DECORATION.sub("", line)))
        parts[::2] = [part.translate(_TO_ASCII) for part in parts[::2]]
        yield "".join(parts)


class _Token(NamedTuple):
    text: str
    line: int
    column: int

    def touches(self, following: "_Token") -> bool:
        return (self.line, self.column + len(self.text)) == (following.line, following.column)


def _tokens(text: str) -> Iterator[_Token]:
    """After the last one, it goes on giving empty ones."""
    tokenizer: Any = text_format.Tokenizer(_plain_lines(text))
    while True:
        token = tokenizer.token
        tokenizer.NextToken()
        # The tokenizer tells positions only in its errors.
        position = tokenizer.ParseErrorPreviousToken("")
        yield _Token(token, position.GetLine() or 0, position.GetColumn() or 0)


class _Parser:
    def __init__(self, text: str, source: str, numbered: bool) -> None:
        self._tokens = _tokens(text)
        self._source = source
        self._numbered = numbered
        self._token, self._next = next(self._tokens), next(self._tokens)

    def block(self, owner: Field | None, closing: str, depth: int) -> list[Field]:
        """The fields up to `closing`. `owner` is the top-level field that the block is in."""
        fields: list[Field] = []
        while not self._accept(closing):
            if owner and not self._token.text:
                owner.fail("a brace is never closed. Add the closing brace.")
            field = self._name(fields[-1] if fields else None)
            has_colon = self._accept(":")
            field = field._replace(in_brackets=self._accept("["))
            while not (field.in_brackets and self._accept("]")):
                field.values.append(self._value(field, owner or field, has_colon, depth))
                if not field.in_brackets:
                    break
                if self._token.text != "]" and not self._accept(","):
                    field.fail("expected a comma or a closing bracket after each value.")
            if self._token.text in (",", ";"):
                self._advance()
            fields.append(field)
        return fields

    def _name(self, previous: Field | None) -> Field:
        line = self._token.line
        place = f"{self._source}:{line}" if self._numbered else self._source
        word = self._word() or self._token.text
        if word.isidentifier():
            return Field(word, [], False, line, place)
        if word.startswith(("//", "/*", "%")):
            raise InputError(f"{place}: unexpected {quoted(word)}. Comments begin with #.")
        if previous and previous.line == line and word not in _PUNCTUATION:
            previous.fail(
                f"unexpected {quoted(word)} after the value. A value has no spaces in it, and "
                "several go in brackets, like [100, 200]."
            )
        raise InputError(f"{place}: unexpected {quoted(word)}. Write each field as name: value.")

    def _value(self, field: Field, owner: Field, has_colon: bool, depth: int) -> str | list[Field]:
        if self._token.text in _BRACES:
            if depth == MAX_DEPTH:
                owner.fail(f"nested deeper than the limit of {MAX_DEPTH}.")
            return self.block(owner, _BRACES[self._advance().text], depth + 1)
        if not has_colon:
            field.fail('expected ":". Write each field as name: value.')
        strings = []
        while self._token.text.startswith(('"', "'")):
            strings.append(self._advance().text)
            if not prototxt_values.is_closed(strings[-1]):
                field.fail("a quote is never closed. Add the closing quote.")
        if strings:
            return " ".join(strings)
        is_on_later_line = self._token.line > field.line
        word = self._word()
        if word in ("+", "-"):
            word += self._word()
        if not word or (is_on_later_line and self._token.text in (":", *_BRACES)):
            field.fail("has no value. Add one, or remove the field.")
        return word

    def _word(self) -> str:
        """Joins tokens that touch, as in a path without quotes or a number with a comma."""
        parts: list[_Token] = []
        while (token := self._token).text[:1] not in ("", '"', "'"):
            is_in_number = (
                token.text == ","
                and bool(parts)
                and parts[-1].text[-1].isdigit()
                and self._next.text[:1].isdigit()
                and token.touches(self._next)
            )
            if token.text in _PUNCTUATION and not is_in_number:
                break
            if parts and not parts[-1].touches(token):
                break
            parts.append(self._advance())
        return "".join(part.text for part in parts)

    def _accept(self, text: str) -> bool:
        if found := self._token.text == text:
            self._advance()
        return found

    def _advance(self) -> _Token:
        """Returns the token that it moves past."""
        passed, self._token, self._next = self._token, self._next, next(self._tokens)
        return passed
