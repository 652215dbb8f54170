"""Other names under which a user's code, such as a Python layer, can import modules of fastdp."""

import importlib
import sys

# The real name for each alias.
modules: dict[str, str] = {}


def provide() -> None:
    sys.modules.update({alias: importlib.import_module(real) for alias, real in modules.items()})
