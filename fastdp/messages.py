"""Helpers for wording errors, warnings and log lines."""

import difflib
import os
import sys
import warnings
from collections.abc import Iterable

_PACKAGE = os.path.dirname(__file__) + os.sep


def printable(text: str) -> str:
    """Spells out control characters, so that a name can neither fake a line nor move the cursor."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quoted(text: str, limit: int = 60) -> str:
    return f'"{printable(text[:limit])}{"..." if len(text) > limit else ""}"'


def listed(names: Iterable[str], limit: int = 8) -> str:
    shown = [printable(name) for name in names]
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more


def size_of(size: float) -> str:
    """For a number of bytes."""
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a space in front, that offers the nearest choice; empty if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word[:100].lower(), by_lower_case, n=1)
    return f" Did you mean {quoted(by_lower_case[nearest[0]])}?" if nearest else ""


def warn(message: str) -> None:
    """Issues a warning that points at the first caller outside fastdp."""
    frame, level = sys._getframe(), 1
    # "<string>" is the __init__ that dataclasses write.
    while frame.f_back and frame.f_code.co_filename.startswith((_PACKAGE, "<string>")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def warn_plainly(prefix: str = "") -> None:
    """For a command, whose user has no use for the source line of a warning."""

    def plain(message: Warning | str, *_: object, **__: object) -> str:
        return f"fastdp: warning: {prefix}{message}\n"

    warnings.formatwarning = plain
