"""`per_tensor`: vouches for optimizers by the names of their classes, for a script that cannot."""

import pkgutil
import re
from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer

from fastdp.errors import InputError
from fastdp.messages import quoted
from fastdp.parallel.update.rules import VOUCHER

_FIX = "Name it with its module, as in timm.optim.Muon, or __main__.Muon for one in the script."


def checked_names(classes: Any, shard: object) -> list[str]:
    """Imports nothing, since only the script's own process may be able to."""
    if shard is False:
        raise InputError("per_tensor is for splitting an optimizer. Leave sharding on.")
    names = [
        f"{each.__module__}.{each.__qualname__}" if isinstance(each, type) else each
        for each in (classes if isinstance(classes, list | tuple) else [classes])
    ]
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"\w+(\.\w+)+", name):
            raise InputError(f"per_tensor takes an optimizer's class; got {name!r}. {_FIX}")
    return names


def vouch_for(names: Iterable[str]) -> None:
    for name in names:
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"per_tensor cannot find {quoted(name)}: {error}. {_FIX}") from None
        if not (isinstance(found, type) and issubclass(found, Optimizer)):
            raise InputError(f"per_tensor names {quoted(name)}, which is no optimizer. {_FIX}")
        setattr(found, VOUCHER, True)
