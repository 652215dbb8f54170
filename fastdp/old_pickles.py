"""Gives back the names that pickles of earlier releases refer to. No program should use them."""

import sys
import types
from typing import Any

from fastdp.formats.block import Block
from fastdp.solver.config.fields import Unset


class _OldBlock(Block):
    """In a pickled net. Its kind was a name of our own, or that of a layer's field."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        kind = state["kind"]
        if kind.endswith("_param"):
            kind = getattr(Block("LayerParameter"), kind).kind
        vars(self).update(state, kind=_OLD_KINDS.get(kind, kind))
        self.__class__ = Block  # type: ignore[assignment]


_OLD_KINDS = {
    "Blob": "BlobProto",
    "Filler": "FillerParameter",
    "Layer": "LayerParameter",
    "Net": "NetParameter",
    "Param": "ParamSpec",
    "Rule": "NetStateRule",
    "Shape": "BlobShape",
    "State": "NetState",
}
_OLD_NAMES = {
    "fastdp.netfile.schema.Block": _OldBlock,
    "fastdp.solver.checks._Unset": Unset,
}


def provide_names() -> None:
    """Call it once all of fastdp is imported, since a module that is absent is taken to be gone."""
    for path, value in _OLD_NAMES.items():
        module, _, name = path.rpartition(".")
        setattr(sys.modules.setdefault(module, types.ModuleType(module)), name, value)
