"""Tells a slip of the fingers from a name that a fork of Caffe has added.

A name that is only similar, as ReLU6 is to ReLU or kernel_d to kernel_h, stands for other maths.
Whoever took it for a correction would train another net.
"""

import difflib
from collections.abc import Iterable

from fastdp.messages import quoted

# In a shorter name, one letter makes another word.
_LEAST_LETTERS = 6


def correction(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a space in front, that offers the choice of which `word` is a typo."""
    meant = next((choice for choice in choices if _is_typo(word[:100], choice)), None)
    return f" Did you mean {quoted(meant)}?" if meant else ""


def _is_typo(word: str, choice: str) -> bool:
    typed, right = (name.lower().replace("_", "") for name in (word, choice))
    if sorted(typed) == sorted(right):
        return typed[:1] == right[:1]
    has_axis = word[-2:-1] == "_"
    if len(typed) < _LEAST_LETTERS or typed[0] != right[0] or has_axis:
        return False
    steps = difflib.SequenceMatcher(None, typed, right).get_opcodes()
    edits = [(typed[a:b], right[c:d]) for kind, a, b, c, d in steps if kind != "equal"]
    return len(edits) == 1 and all(len(part) <= 1 and not part.isdigit() for part in edits[0])
