"""overlap="forward": `step()` returns before the weights are gathered, and their first use waits.

While a bucket is pending, each of its parameters has a subclass as its `__class__`. Whatever torch
is asked to do with one goes to that class's `__torch_function__`, which waits for the bucket, puts
the classes back and makes the call. A weight that can be reached without its Parameter, through an
alias or from C++, cannot be guarded like that, so `step()` waits for it.
"""

import functools
import os
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain, repeat
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch import Tensor

from fastdp import _C, torch_compat
from fastdp.errors import FastdpError
from fastdp.parallel.peers import log
from fastdp.parallel.plan.layout import Layout
from fastdp.parallel.plan.weights import Weights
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
# These can read a tensor without asking its class, so they are replaced while one is pending.
# A Function counts because it may hand the weight to a C++ extension.
_UNGUARDED_CALLS: list[tuple[Any, str]] = [
    *((torch, name) for name in ("tensor", "as_tensor", "asarray")),
    (torch.ScriptFunction, "__call__"),
    (torch.ScriptMethod, "__call__"),
    (torch.autograd.Function, "apply"),
    (torch.nn.Parameter, "__new__"),
    *torch_compat.FUNCTORCH_ENTRIES,
]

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
            _wait_for_everything()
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


def _set_classes(parameters: Iterable[Tensor], classes: Iterable[type]) -> None:
    deque(map(setattr, parameters, repeat("__class__"), classes), maxlen=0)  # a loop in C


def _wait_for(tensors: Iterable[Any]) -> bool:
    """Returns whether any of them was guarded."""
    found = [tensor for tensor in tensors if isinstance(tensor, _Guard)]
    for tensor in found:
        for pending in list(_guarded):
            pending.wait_for(tensor)
        if isinstance(tensor, _Guard):  # a new tensor that was made by `type(p)(...)`
            tensor.__class__ = type(tensor).__bases__[1]
    return bool(found)


def _wait_for_everything() -> None:
    for pending in list(_guarded):
        pending.wait_for_all()


def _among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments, and the items of those that are short: `torch.tensor` may get a long list."""
    given = [*args, *kwargs.values()]
    lists = (value for value in given if isinstance(value, list | tuple) and len(value) < 4096)
    return [*given, *chain.from_iterable(lists)]


def _waiting(call: Any) -> Any:
    if isinstance(call, classmethod | types.ClassMethodDescriptorType):
        return classmethod(_waiting(lambda cls, *args, **kw: call.__get__(None, cls)(*args, **kw)))

    @functools.wraps(call)
    def wait_then_call(*args: Any, **kwargs: Any) -> Any:
        if _guarded:
            _wait_for(_among(args, kwargs))
        return call(*args, **kwargs)

    return wait_then_call


@functools.cache
def _replacements() -> list[tuple[Any, str, Any, Any]]:
    """Each of _UNGUARDED_CALLS, with torch's own version and one that waits first."""
    with torch.device("cpu"):  # its first use notes torch's constructors, for good
        torch.empty(0)
    found = []
    for owner, name in _UNGUARDED_CALLS:
        own = vars(owner)[name]
        found.append((owner, name, own, _waiting(own)))
        if owner is torch:
            torch_compat.make_known_to_torchscript(found[-1][3], name)
    return found


@functools.cache
def _wait_before_fork_and_exit(process: int) -> None:
    """A child could not wait for itself, and the other ranks need our part of the last gather."""

    def finish() -> None:
        try:
            if os.getpid() == process:
                _wait_for_everything()
        except FastdpError as error:
            log.error("the last step failed: %s", error)

    os.register_at_fork(before=finish)
    Finalize(None, finish, exitpriority=20)  # unlike atexit, also in a multiprocessing child


class PendingWeights:
    """The weights of one plan."""

    def __init__(
        self,
        layout: Layout,
        table: _C.ParameterTable,
        weights: Weights,
        say_step_waits: Callable[[str], None],
    ) -> None:
        self._layout = layout
        self._table = table
        self._weights = weights
        self._say_step_waits = say_step_waits
        infos = [[layout.parameters[i] for i in bucket.parameters] for bucket in layout.buckets]
        self._parameters = [[info.parameter for info in bucket] for bucket in infos]
        self._bucket_of = {id(p): b for b, bucket in enumerate(self._parameters) for p in bucket}
        # The guarded buckets in the order of their arrival, each with its parameters' own classes.
        self._classes: dict[int, list[type]] = {}
        _wait_before_fork_and_exit(os.getpid())

    def wait_for_unguardable(self) -> None:
        """Call after the engine's step."""
        layout, gathering = self._layout, self._layout.engine.gathering
        exposed = [layout.parameters[index] for index in self._table.find_aliased_weights()]
        exposed += self._weights.mirrored
        if not exposed:
            return
        names = {layout.placements[info.index].bucket: info.name for info in exposed}
        for position, bucket in reversed(list(enumerate(gathering))):
            if bucket in names:
                self._say_step_waits(names[bucket])
                return layout.engine.wait_for_weights(position + 1, layout.stream())

    def guard(self) -> None:
        """Call when fastdp itself is done with the parameters."""
        with _lock:
            for bucket in self._layout.engine.gathering:
                classes = self._classes[bucket] = list(map(type, self._parameters[bucket]))
                _set_classes(self._parameters[bucket], map(_guarded_class, classes))
            if self._classes:
                _guarded.append(self)
                for owner, name, _, waiting in _replacements():
                    setattr(owner, name, waiting)

    def wait_for(self, parameter: Any) -> None:
        with _lock:
            if (bucket := self._bucket_of.get(id(parameter))) in self._classes:
                self._wait(list(self._classes).index(bucket) + 1)

    def wait_if_subclass_in(self, inputs: Any) -> None:
        """Its `__torch_function__` may be asked first, and need not ask a weight's."""
        if any(type(tensor) is not Tensor for tensor in tensors_in(inputs)):
            self.wait_for_all()

    def wait_for_all(self) -> None:
        with _lock:
            if self._classes:
                self._wait(len(self._classes))

    def _wait(self, buckets: int) -> None:
        """If it raises, the weights stay guarded, and so every later use raises too."""
        with torch_compat.functorch_disabled():  # the use may be inside a transform
            self._layout.engine.wait_for_weights(buckets, self._layout.stream())
        self._unguard(buckets)

    def give_up(self) -> None:
        """For close(), after an error."""
        with _lock:
            if self._classes:
                self._unguard(len(self._classes))

    def _unguard(self, buckets: int) -> None:
        for bucket in list(self._classes)[:buckets]:
            _set_classes(self._parameters[bucket], self._classes.pop(bucket))
        if not self._classes:
            _guarded.remove(self)
        if not _guarded:
            for owner, name, own, _ in _replacements():
                setattr(owner, name, own)
