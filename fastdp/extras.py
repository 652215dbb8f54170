"""Libraries that only Caffe's projects need, and that are therefore installed as an extra."""

import importlib
from typing import Any

from fastdp.errors import InputError


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        # plyvel has wheels for few platforms, so the extra `caffe` has it only on those.
        extra = "leveldb" if name == "plyvel" else "caffe"
        raise InputError(
            f'fastdp needs the module {name} for this: pip install "fastdp[{extra}]".'
        ) from None
