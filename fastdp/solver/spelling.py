"""Respells one value the way protobuf wants it, where only one reading is possible."""

import re
from decimal import Decimal
from typing import Any

from google.protobuf import text_format

from fastdp.messages import did_you_mean, quoted
from fastdp.solver.text import Token

_DECIMAL = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)
_ESCAPE = re.compile(r"""\\(?:[abfnrtv\\'"0-7]|x[0-9a-fA-F]|u[0-9a-fA-F]{4})""")


def respell(token: Token, field: Any, in_list: bool) -> str:
    """`field` is the value's FieldDescriptor. ValueError says what to write instead."""
    if field.type == field.TYPE_STRING:
        return _string(token.text)
    word = token.text.replace(" ", "")
    if field.type == field.TYPE_ENUM:
        return _enum(word, [value.name for value in field.enum_type.values])
    if field.type == field.TYPE_BOOL:
        if word.lower() not in ("true", "t", "1", "false", "f", "0"):
            raise ValueError(f"expected true or false, got {quoted(word)}.")
        return word.lower()
    number = _integer if field.type == field.TYPE_INT32 else _real
    if "," not in word:
        return number(word)
    items = word.split(",")
    # [1,2] is two values, but nobody writes a value as 000 or 01.
    if in_list and not any(re.match(r"0\d", item) for item in items):
        return ",".join(map(number, items))
    if field.type != field.TYPE_INT32:
        raise ValueError(
            f"{quoted(word)} has a decimal comma. Write {quoted(word.replace(',', '.'))[1:-1]}."
        )
    raise ValueError(
        f"{quoted(word)} has a comma. Write one number as {quoted(''.join(items))[1:-1]}"
        + (", and several in brackets, like [100, 200]." if field.is_repeated else ".")
    )


def _string(text: str) -> str:
    if re.search("[\ud800-\udfff\ufffd]", text):
        raise ValueError(f"{quoted(text)} is not valid UTF-8. Save the file as UTF-8.")
    if "\\" in _ESCAPE.sub("", text):
        raise ValueError(f"{quoted(text)} has a backslash that escapes nothing. Use / in paths.")
    return '"' + re.sub(r'\\.|"', lambda m: '\\"' if m[0] == '"' else m[0], text) + '"'


def _enum(word: str, names: list[str]) -> str:
    if word.upper() in names or word in map(str, range(len(names))):
        return word.upper()
    raise ValueError(
        f"unknown value {quoted(word)}.{did_you_mean(word, names)} Use one of: {', '.join(names)}."
    )


def _integer(word: str) -> str:
    if re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", word):
        raise ValueError(
            f"{quoted(word)} is ambiguous. Write a whole number without points, like "
            f"{word.replace('.', '')[:20]}."
        )
    try:
        if _DECIMAL.fullmatch(word) and not word.lstrip("+-").isdigit():
            value = Decimal(word)
        else:
            value = Decimal(text_format.ParseInteger(word, is_signed=True, is_long=True))
    except ValueError:
        raise ValueError(f"expected a whole number like 5000, got {quoted(word)}.") from None
    if abs(value) >= 2**31:
        raise ValueError(f"{quoted(word)} is out of range. Use at most {2**31 - 1}.")
    if value != int(value):
        raise ValueError(f"expected a whole number, got {quoted(word)}.")
    return str(int(value))


def _real(word: str) -> str:
    try:
        return repr(text_format.ParseFloat(word))
    except ValueError:
        raise ValueError(f"expected a number like 0.01 or 1e-4, got {quoted(word)}.") from None
