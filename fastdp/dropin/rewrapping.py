"""Lets a script wrap one model again, as Lightning does in each `fit()`.

DDP needs no closing, so such a script simply stops using the earlier wrapper. Its engine lives on
for as long as anything holds that wrapper or its optimizer, and must first release the parameters.
"""

import gc
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from fastdp.parallel.coordinator import Coordinator
from fastdp.parallel.open_models import is_fused, is_open
from fastdp.parallel.wrapper import DistributedDataParallel


class _Wrapped(NamedTuple):
    wrapper: "weakref.ref[DistributedDataParallel]"
    use_torchs: Callable[[Any], None]  # turns the closed wrapper into torch's own


# In the order of their making, which is the same on every rank.
_wrappers: "weakref.WeakKeyDictionary[Coordinator, _Wrapped]" = weakref.WeakKeyDictionary()


def remember(wrapper: DistributedDataParallel, use_torchs: Callable[[Any], None]) -> None:
    _wrappers[wrapper._open()] = _Wrapped(weakref.ref(wrapper), use_torchs)


def close_replaced(module: Any) -> None:
    """Collective: closes the engines that a new wrapper around `module` replaces.

    A live wrapper that only shares some parameters may still be in use, so it is left open.
    """
    if not isinstance(module, nn.Module) or not _sharing_parameters(module):
        return
    gc.collect()  # so that all ranks find the same engines and wrappers alive
    for coordinator in _sharing_parameters(module):
        if (wrapper := _wrappers[coordinator].wrapper()) is None:
            coordinator.close()
        elif wrapper.module in module.modules():
            wrapper.close()


def hand_sharers_to_torch(module: Any) -> bool:
    """Collective: a parameter can have one engine, or any number of torch's DDPs.

    Returns whether any wrapper was averaging a parameter of `module`.
    """
    if not isinstance(module, nn.Module) or not is_fused(module.parameters()):
        return False
    sharers = [_wrappers[coordinator] for coordinator in _sharing_parameters(module)]
    for reference, use_torchs in sharers:
        if (wrapper := reference()) is not None:
            wrapper.close()
            use_torchs(wrapper)
    return bool(sharers)


def _sharing_parameters(module: nn.Module) -> list[Coordinator]:
    parameters = set(module.parameters())
    return [
        coordinator
        for coordinator in _wrappers
        if is_open(coordinator) and not parameters.isdisjoint(coordinator.module.parameters())
    ]
