"""From a net file, or its text, to a Definition."""

import os
from collections.abc import Sequence
from pathlib import Path

from fastdp import files
from fastdp.netfile.definition import Definition
from fastdp.netfile.layers import BUILT_IN, registered_types


def from_file(path: str | os.PathLike[str], folders: Sequence[Path] = ()) -> Definition:
    """Its paths start in the working directory, then beside it, then in `folders`."""
    from fastdp.formats import net_text  # late, since it imports protobuf

    bases = (Path(), Path(path).parent, *folders)
    types = net_text.Types(BUILT_IN, registered_types())
    return Definition(net_text.read_file(path, types), files.shown(path), bases)


def from_text(text: str, source: str, folders: Sequence[Path] = ()) -> Definition:
    from fastdp.formats import net_text

    types = net_text.Types(BUILT_IN, registered_types())
    return Definition(net_text.read_text(text, source, types), source, (Path(), *folders))
