"""Gives back the names that pickles of earlier releases refer to. No program should use them."""

import functools
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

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


def _block() -> type:
    from fastdp.formats.block import Block

    class OldBlock(Block):
        """In a pickled net. Its kind was a name of our own, or that of a layer's field."""

        def __setstate__(self, state: dict[str, Any]) -> None:
            kind = state["kind"]
            if kind.endswith("_param"):
                kind = getattr(Block("LayerParameter"), kind).kind
            vars(self).update(state, kind=_OLD_KINDS.get(kind, kind))
            self.__class__ = Block  # type: ignore[assignment]

    return OldBlock


def _moved(module: str, name: str) -> Callable[[], object]:
    return lambda: getattr(importlib.import_module(module), name)


# By module and name. Each function imports what it needs when a pickle asks for it.
_OLD_NAMES: dict[str, dict[str, Callable[[], object]]] = {
    "fastdp.netfile.schema": {"Block": _block},
    "fastdp.netfile.layers.python": {
        "BlobList": _moved("fastdp.netfile.layers.python_layer", "BlobList"),
        "Python": _moved("fastdp.netfile.layers.python_layer", "Python"),
        "Registered": _moved("fastdp.netfile.layers.registered", "Registered"),
    },
    "fastdp.solver.checks": {"_Unset": _moved("fastdp.solver.config.fields", "Unset")},
    "fastdp.parallel.wrapper": {
        "FusedDataParallel": _moved("fastdp.parallel.wrapper", "DistributedDataParallel")
    },
}


def provide_names() -> None:
    """A module that has not been imported by now is taken to be gone."""
    for path in _OLD_NAMES:
        module = sys.modules.setdefault(path, types.ModuleType(path))
        vars(module)["__getattr__"] = functools.partial(_find, path)


def _find(module: str, name: str) -> object:
    if name not in _OLD_NAMES[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return _OLD_NAMES[module][name]()
