"""overlap="forward": `step()` returns before the weights are gathered, and their first use waits.

While a bucket is pending, each of its parameters has a subclass as its `__class__`. Whatever torch
is asked to do with one goes to that class's `__torch_function__`, which waits for the bucket and
then makes the call. A module also waits for its own parameters before it runs. A few calls ask
neither, so meanwhile the parameter has no memory, and they raise. A weight that the script has
another tensor over cannot be guarded like that, so `step()` waits for it.
"""

import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from itertools import repeat
from multiprocessing.util import Finalize
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from fastdp import torch_compat
from fastdp.errors import FastdpError
from fastdp.parallel import ordering, tracing
from fastdp.parallel.backward import weakly
from fastdp.parallel.parameters import ParameterInfo
from fastdp.parallel.peers import log
from fastdp.parallel.plan import Plan
from fastdp.tensors import tensors_in

_PROPERTIES = (
    *("grad", "shape", "dtype", "device", "layout", "ndim", "requires_grad", "grad_fn"),
    *("is_leaf", "is_cuda", "is_cpu", "is_sparse", "is_meta"),
)
_METHODS = "size", "dim", "numel", "stride", "element_size", "is_floating_point", "is_complex"
# These do not touch the weight's memory.
_NO_WAIT = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
    Tensor.grad.__set__,  # type: ignore[union-attr]
    torch_compat.VERSION_GETTER,
}

_data_of = attrgetter("data")
_lock = threading.RLock()
_guarded: list["PendingWeights"] = []


class _Guard:
    """Comes first among the bases of a pending parameter's class."""

    __slots__ = ()

    @classmethod
    @torch_compat.never_compiled
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NO_WAIT:
            with torch_compat.torch_function_disabled():
                return func(*args, **(kwargs or {}))
        if not _wait_for(tensors_in([args, kwargs])):  # in a container that we do not know
            wait_for_everything()
        return func(*args, **(kwargs or {}))

    # These two would look at the class first, and make a copy that has it.
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _wait_for([self])
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _wait_for([self])
        return self.__reduce_ex__(protocol)


@functools.cache
def _guarded_class(plain: type) -> type:
    return type(plain)(plain.__name__, (_Guard, plain), {"__slots__": ()})  # type: ignore[no-any-return]


def _set_each(parameters: Iterable[Tensor], name: str, values: Iterable[Any]) -> None:
    deque(map(setattr, parameters, repeat(name), values), maxlen=0)  # a loop in C


def _wait_for(tensors: Iterable[Any]) -> bool:
    """Returns whether any of them was guarded."""
    found = [tensor for tensor in tensors if isinstance(tensor, _Guard)]
    for tensor in found:
        for pending in list(_guarded):
            pending.wait_for(tensor)
        if isinstance(tensor, _Guard):  # a new tensor that was made by `type(p)(...)`
            tensor.__class__ = type(tensor).__bases__[1]
    return bool(found)


def wait_for_everything() -> None:
    for pending in list(_guarded):
        pending.wait_for_all()


@torch_compat.never_compiled
def _before_module(module: nn.Module, _: Any) -> None:
    """One whose `forward` is not its class's, such as a CUDA graph, may not call its children."""
    is_opaque = "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule)
    own, _ = torch_compat.parameters_and_children(module)
    _wait_for(module.parameters() if is_opaque else own.values())


def _without_memory(info: ParameterInfo) -> Tensor:
    stand_in = info.empty()
    torch_compat.make_reads_raise(
        stand_in,
        f"because of fastdp's overlap=\"forward\", parameter '{info.name}' is still on its way "
        "from the other ranks, and this call cannot wait for it. Pass it the parameter's .data, "
        'or use overlap="reduce".',
    )
    return stand_in


def _finish(wait: Callable[[], object], process: int) -> None:
    """Where an error cannot be raised."""
    try:
        if os.getpid() == process:
            wait()
    except FastdpError as error:
        log.error("the last step failed: %s", error)


@functools.cache
def _wait_before_fork_and_exit(process: int) -> None:
    """A child could not wait for itself, and the other ranks need our part of the last gather."""
    finish = functools.partial(_finish, wait_for_everything, process)
    os.register_at_fork(before=finish)
    Finalize(None, finish, exitpriority=20)  # unlike atexit, also in a multiprocessing child


class PendingWeights:
    """The weights of one plan."""

    def __init__(self, plan: Plan, stream: Callable[[], int]) -> None:
        self._engine, self._stream = plan.engine, stream
        buckets = {n: bucket for n, bucket in enumerate(plan.layout.buckets) if bucket.sharded}
        infos = {n: [plan.parameters[i] for i in b.parameters] for n, b in buckets.items()}
        self._parameters = {n: [info.parameter for info in each] for n, each in infos.items()}
        self._stand_ins = {n: list(map(_without_memory, each)) for n, each in infos.items()}
        self._bucket_of = {id(p): n for n, each in self._parameters.items() for p in each}
        # The guarded buckets in the order of their arrival, with their own classes and memory.
        self._taken: dict[int, tuple[list[type], list[Tensor]]] = {}
        self._hook: Any = None
        if plan.backend.device.type == "cuda":
            ordering.watch_collectives([plan.backend.peers.group, None])
            ordering.watch_transfers(self, plan, functools.partial(bool, self._taken))
        _wait_before_fork_and_exit(os.getpid())
        # Or else `_guarded` would keep the engine of a model that the script has dropped.
        weakref.finalize(plan, _finish, weakly(self.wait_for_all), os.getpid()).atexit = False

    @property
    def is_waiting(self) -> bool:
        return bool(self._taken)

    def guard(self, exposed: Iterable[Tensor]) -> None:
        """After the engine's step. Waits at once for the `exposed`, and for all before them."""
        with _lock:
            gathering = self._engine.gathering
            buckets = {self._bucket_of[id(parameter)] for parameter in exposed}
            count = max((n for n, b in enumerate(gathering, 1) if b in buckets), default=0)
            if count:
                self._engine.wait_for_weights(count, self._stream())
            for bucket in gathering[count:]:
                parameters = self._parameters[bucket]
                classes = list(map(type, parameters))
                self._taken[bucket] = classes, list(map(_data_of, parameters))
                _set_each(parameters, "data", self._stand_ins[bucket])
                _set_each(parameters, "__class__", map(_guarded_class, classes))
            if self._taken:
                _guarded.append(self)
                self._hook = nn.modules.module.register_module_forward_pre_hook(_before_module)

    def wait_for(self, parameter: Any) -> None:
        with _lock:
            if (bucket := self._bucket_of.get(id(parameter))) in self._taken:
                self._wait(list(self._taken).index(bucket) + 1)

    def wait_for_all(self) -> None:
        with _lock:
            if self._taken:
                self._wait(len(self._taken))

    def _wait(self, buckets: int) -> None:
        """If it raises, the weights stay guarded, and so every later use raises too."""
        with torch_compat.functorch_disabled():  # the use may be inside a transform
            with tracing.span("fastdp.wait_for_weights"):
                self._engine.wait_for_weights(buckets, self._stream())
            self._unguard(buckets)

    def give_up(self) -> None:
        """For close(), after an error."""
        with _lock:
            if self._taken:
                self._unguard(len(self._taken))

    def _unguard(self, buckets: int) -> None:
        for bucket in list(self._taken)[:buckets]:
            classes, memory = self._taken.pop(bucket)
            _set_each(self._parameters[bucket], "__class__", classes)
            _set_each(self._parameters[bucket], "data", memory)
        if not self._taken:
            _guarded.remove(self)
            self._hook.remove()
