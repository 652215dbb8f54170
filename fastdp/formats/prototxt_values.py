"""Converts a scalar of a prototxt file to its field's type, wherever it has only one reading."""

import re
from decimal import Decimal
from typing import Any

from google.protobuf import text_format

from fastdp.messages import did_you_mean, quoted

_DECIMAL = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)
_ESCAPE = re.compile(r"""\\(?:[abfnrtv\\'"0-7]|x[0-9a-fA-F]|u[0-9a-fA-F]{4})""")


def convert(written: str, field: Any, in_brackets: bool) -> list[Any]:
    """One value, or several for the `1,2` of `[1,2]`. A ValueError says what to write instead.

    `field` is protobuf's FieldDescriptor.
    """
    text = unquoted(written)
    if field.cpp_type == field.CPPTYPE_STRING:
        return [text.encode() if field.type == field.TYPE_BYTES else text]
    word = text.replace(" ", "")
    if field.cpp_type == field.CPPTYPE_ENUM:
        return [_enum(word, {value.name: value.number for value in field.enum_type.values})]
    if field.cpp_type == field.CPPTYPE_BOOL:
        try:
            return [text_format.ParseBool(word.lower())]
        except ValueError:
            raise ValueError(f"expected true or false, got {quoted(word)}.") from None
    is_real = field.cpp_type in (field.CPPTYPE_FLOAT, field.CPPTYPE_DOUBLE)
    items = word.split(",")
    # [1,2] is two values, but nobody writes a value as 000 or 01.
    if len(items) == 1 or (in_brackets and not any(re.match(r"0\d", item) for item in items)):
        return [_real(item) if is_real else _integer(item, field) for item in items]
    if is_real:
        raise ValueError(
            f"{quoted(word)} has a decimal comma. Write {quoted('.'.join(items))[1:-1]}."
        )
    raise ValueError(
        f"{quoted(word)} has a comma. Write one number as {quoted(''.join(items))[1:-1]}"
        + (", and several in brackets, like [100, 200]." if field.is_repeated else ".")
    )


def is_closed(string: str) -> bool:
    """Whether a token that begins with a quote also ends with one that is not escaped."""
    return re.sub(r"\\.", "", string[1:]).endswith(string[0])


def unquoted(written: str) -> str:
    """The text that a scalar stands for, whether or not it has quotes."""
    if re.search("[\ud800-\udfff]", written):
        raise ValueError(f"{_shown(written)} is not valid UTF-8. Save the file as UTF-8.")
    if "\\" in _ESCAPE.sub("", written):
        raise ValueError(f"{_shown(written)} has a backslash that escapes nothing. Use / in paths.")
    in_quotes = written if written.startswith(('"', "'")) else f'"{written}"'
    try:
        return text_format.Tokenizer([in_quotes]).ConsumeString()
    except text_format.ParseError:
        raise ValueError(f"{_shown(written)} has an escape that is not valid UTF-8.") from None


def _shown(written: str) -> str:
    return quoted(written.strip("\"'"))


def _enum(word: str, numbers: dict[str, int]) -> int:
    for name, number in numbers.items():
        if word.upper() in (name.upper(), str(number)):
            return number
    raise ValueError(
        f"unknown value {quoted(word)}.{did_you_mean(word, numbers)} "
        f"Use one of: {', '.join(numbers)}."
    )


def _integer(word: str, field: Any) -> int:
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
    least, most = {
        field.CPPTYPE_INT32: (-(2**31), 2**31 - 1),
        field.CPPTYPE_UINT32: (0, 2**32 - 1),
        field.CPPTYPE_INT64: (-(2**63), 2**63 - 1),
        field.CPPTYPE_UINT64: (0, 2**64 - 1),
    }[field.cpp_type]
    if not least <= value <= most:
        bound = f"at most {most}" if value > most else f"at least {least}"
        raise ValueError(f"{quoted(word)} is out of range. Use {bound}.")
    if value != int(value):
        raise ValueError(f"expected a whole number, got {quoted(word)}.")
    return int(value)


def _real(word: str) -> float:
    try:
        return text_format.ParseFloat(word)
    except ValueError:
        raise ValueError(f"expected a number like 0.01 or 1e-4, got {quoted(word)}.") from None
