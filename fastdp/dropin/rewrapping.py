"""Lets a script wrap one model again, as Lightning does in each `fit()`.

DDP needs no closing, so such a script simply stops using the earlier wrapper. Its engine lives on
for as long as anything holds that wrapper or its optimizer, and must first release the parameters.
"""

import gc
import weakref
from typing import Any

from torch import nn

from fastdp.parallel.coordinator import Coordinator
from fastdp.parallel.open_models import is_open
from fastdp.parallel.wrapper import DistributedDataParallel

# In the order of their making, which is the same on every rank.
_wrappers: "weakref.WeakKeyDictionary[Coordinator, weakref.ref[DistributedDataParallel]]" = (
    weakref.WeakKeyDictionary()
)


def remember(wrapper: DistributedDataParallel) -> None:
    _wrappers[wrapper._open()] = weakref.ref(wrapper)


def close_replaced(module: Any) -> None:
    """Collective: closes the engines that a new wrapper around `module` replaces.

    A live wrapper that only shares some parameters may still be in use, so it is left open.
    """
    if not isinstance(module, nn.Module) or not _sharing_parameters(module):
        return
    gc.collect()  # so that all ranks find the same engines and wrappers alive
    for coordinator in _sharing_parameters(module):
        if (wrapper := _wrappers[coordinator]()) is None:
            coordinator.close()
        elif wrapper.module in module.modules():
            wrapper.close()


def _sharing_parameters(module: nn.Module) -> list[Coordinator]:
    parameters = set(module.parameters())
    return [
        coordinator
        for coordinator in _wrappers
        if is_open(coordinator) and not parameters.isdisjoint(coordinator.module.parameters())
    ]
