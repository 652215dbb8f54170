"""Undoes what editors, browsers and word processors do to a solver file's characters."""

import codecs
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

_BYTE_ORDER_MARKS = (
    # UTF-32 first: its little-endian mark begins with UTF-16's.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)

# The \udcXX are Windows-1252's forms of the same characters, as `decode` leaves them.
_SPACES = "\u00a0\u2007\u2009\u202f\udca0"
_INVISIBLE = "\ufeff\u200b\u200c\u200d\u200e\u200f\u2060\u00ad\x1a"
_DOUBLE_QUOTES = '"\u201c\u201d\u201e\u201f\u2033\u00ab\u00bb\uff02\udc84\udc93\udc94'
_SINGLE_QUOTES = "'\u2018\u2019\u201a\u2032\udc91\udc92"
_DASHES = "\u2010\u2011\u2012\u2013\u2212\udc96"

_PLAIN_SPACES = str.maketrans(dict.fromkeys(_SPACES, " ") | dict.fromkeys(_INVISIBLE))
_PLAIN_DASHES = str.maketrans(dict.fromkeys(_DASHES, "-"))
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*[mK]")
_MARKS = r":,;=\[\]{}<>\uff1a\uff0c\uff1b"
_QUOTES = _DOUBLE_QUOTES + _SINGLE_QUOTES
_TOKEN = re.compile(
    rf"""
    (?P<comment> \#.* | ^```\w*\s*$ )
    # Straight quotes first, so that a path may hold curly ones, unless a comment follows those.
  | (?P<string> "(?: \\. | (?![{_QUOTES}]\s*\#) [^"\\] )*"
      | '(?: \\. | (?![{_QUOTES}]\s*\#) [^'\\] )*'
      | [{_DOUBLE_QUOTES}] (?:\\.|[^{_DOUBLE_QUOTES}\\])* [{_DOUBLE_QUOTES}]
      | [{_SINGLE_QUOTES}] (?:\\.|[^{_SINGLE_QUOTES}\\])* [{_SINGLE_QUOTES}] )
  | (?P<unclosed> [{_QUOTES}].* )
  | (?P<mark> [{_MARKS}] )
    # A comma between digits stays in the word: it may be a decimal comma.
  | (?P<word> (?: [+-][ ]+(?=[\d.]) )? (?: [^\s\#{_MARKS}{_QUOTES}] | (?<=\d),(?=\d) )+ )
    """,
    re.VERBOSE,
)


class Token(NamedTuple):
    kind: str  # "word", "mark", "string" (then `text` has no quotes) or "unclosed"
    text: str
    line: int


def decode(data: bytes) -> str:
    """Never fails: bytes that are not UTF-8 become lone surrogates, harmless in a comment."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return data.decode(encoding, errors="replace")
    # With no mark, UTF-16 shows in the zero half of each ASCII character.
    for zeros, encoding in ((data[1::2], "utf-16-le"), (data[::2], "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2:
            return data.decode(encoding, errors="replace")
    return data.decode("utf-8", errors="surrogateescape")


def tokens(text: str) -> Iterator[Token]:
    """The text without its comments, in plain quotes, dashes and punctuation."""
    text = _COLOUR_CODE.sub("", text).translate(_PLAIN_SPACES)
    for number, line in enumerate(re.split(r"\r*\n|\r", text), 1):
        for match in _TOKEN.finditer(line):
            kind, found = str(match.lastgroup), match.group()
            if kind == "string":
                yield Token(kind, found[1:-1], number)
            elif kind != "comment":
                plain = unicodedata.normalize("NFKC", found) if kind == "mark" else found
                yield Token(kind, plain.translate(_PLAIN_DASHES), number)
