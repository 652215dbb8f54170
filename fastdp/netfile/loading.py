"""From a net file, or its text, to a Definition."""

import os
from collections.abc import Sequence
from pathlib import Path

from fastdp import files
from fastdp.netfile.definition import Definition


def from_file(path: str | os.PathLike[str], folders: Sequence[Path] = ()) -> Definition:
    """Its paths start in the working directory, then beside it, then in `folders`."""
    from fastdp.netfile import reader  # late, since it imports protobuf

    bases = (Path(), Path(path).parent, *folders)
    return Definition(reader.read_file(path), files.shown(path), bases)


def from_text(text: str, source: str, folders: Sequence[Path] = ()) -> Definition:
    from fastdp.netfile import reader

    return Definition(reader.read_text(text, source), source, (Path(), *folders))
