"""Puts a script's own subclass of torch's DistributedDataParallel on top of fastdp's wrapper."""

import functools
import inspect
import re
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from fastdp.parallel.wrapper import DistributedDataParallel


@functools.cache
def on_fastdp(cls: type[TorchDDP]) -> type[TorchDDP]:
    """A class with the methods of `cls`, in which `super()` leads to fastdp's wrapper."""
    if cls is TorchDDP:
        return DistributedDataParallel

    def reduce(wrapper: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle could not find the new class by its name.
        return _blank, (cls,), wrapper.__getstate__()

    members = {"__module__": cls.__module__, "__reduce_ex__": reduce}
    return type(cls.__name__, (cls, DistributedDataParallel), members)


def _blank(cls: type[TorchDDP]) -> TorchDDP:
    return object.__new__(on_fastdp(cls))


def internals_used(cls: type[TorchDDP]) -> list[str]:
    """The private members of DDP that the subclass overrides or names. They need its reducer."""
    methods = {name for name, _ in inspect.getmembers(TorchDDP, callable)} - set(dir(nn.Module))
    private = {name for name in methods if re.match("_[^_]", name)} | {"reducer"}
    names: set[str] = set()
    for base in set(cls.__mro__) - set(TorchDDP.__mro__):
        for name, member in vars(base).items():
            code = getattr(inspect.unwrap(member), "__code__", None) if callable(member) else None
            names.update([name], code.co_names if code else ())
    return sorted(names & private)
