"""Makes `import caffe.io` and its like give fastdp's modules, or an error that says so."""

import importlib
import importlib.machinery
import pkgutil
import sys
from types import ModuleType
from typing import Any

_PACKAGE = __name__.rpartition(".")[0]


def lacking(name: str) -> str:
    return (
        f"fastdp's pycaffe has no caffe.{name}. docs/pycaffe.md in fastdp's repository lists what "
        "it has."
    )


class Finder:
    """Without it, Python would run each module a second time, under its other name."""

    def find_spec(self, name: str, path: Any, target: object = None) -> Any:
        package = sys.modules[_PACKAGE]
        is_alias = name.startswith("caffe.") and sys.modules.get("caffe") is package
        if not is_alias and not name.startswith(f"{_PACKAGE}."):
            return None
        inner = name.partition("caffe.")[2]
        if inner.partition(".")[0] not in (x.name for x in pkgutil.iter_modules(package.__path__)):
            # With a name, `from caffe import draw` would put a message of its own in its place.
            raise ModuleNotFoundError(lacking(inner))
        loader: Any = self
        return importlib.machinery.ModuleSpec(name, loader) if is_alias else None

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        real = _PACKAGE + module.__name__.removeprefix("caffe")
        sys.modules[module.__name__] = importlib.import_module(real)
