"""Decides, from inside autograd, whether a backward pass averages its gradients."""

import enum
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fastdp import _C, torch_compat
from fastdp.errors import InputError

T = TypeVar("T")

_places = itertools.count()


class Trait(enum.Flag):
    """What decides whether buckets may leave during a backward pass."""

    SYNC_BATCH_NORM = enum.auto()  # the pass runs collectives of its own
    UNUSED_PARAMETERS = enum.auto()  # the script says that the ranks' graphs may differ
    TORCHS_REDUCER = enum.auto()
    SHARED_PARAMETERS = enum.auto()  # with another wrapper, which reads the same `.grad`


def weakly(method: Callable[[], T]) -> Callable[..., T | None]:
    """The garbage collector cannot see into autograd's nodes, so a hook must not own its owner."""
    reference = weakref.WeakMethod(method)

    def hook(*_: Any) -> T | None:
        alive = reference()
        return alive() if alive else None

    return torch_compat.never_compiled(hook)


def _nothing() -> None:
    return None


class NextReduction:
    """What the passes since the last reduction say about the next."""

    def __init__(self) -> None:
        # A forward pass has asked for it.
        self.is_expected = False
        self.outputs: list[weakref.ref[Tensor]] = []  # of that pass
        # The latest forward pass was under no_sync().
        self.is_put_off = False
        # A backward pass has left gradients that are this rank's alone.
        self.has_local_gradients = False
        # Every forward pass has a graph that shows all that its backward pass will do.
        self.graphs_are_complete = True
        # This backward pass must take part even if it reaches no parameter.
        self.is_due = False
        # Only some ranks have made the latest step, so there is nothing to compare.
        self.follows_uneven_steps = False
        # The forward pass ran inside a backward pass, as reentrant checkpointing has it.
        self.is_nested = False
        # Of its callback among those of all models, and the thread that queued it.
        self.place = self.thread = 0
        # The queued end-of-backward callback. It dies with a pass that raises.
        self._queued: Callable[[], object] = _nothing
        # The callbacks of other models, which are to run after that one.
        self.deferred: list[Callable[[], object]] = []

    def note_forward(self, outputs: Sequence[Tensor], synchronises: bool, had_unused: bool) -> None:
        self.is_put_off = not synchronises
        self.is_nested |= torch_compat.in_backward() and not self.is_queued
        if synchronises:
            self.is_expected, self.outputs = True, list(map(weakref.ref, outputs))
        # A Python function, such as reentrant checkpointing, may reach parameters by a backward
        # pass of its own. Looking for one is worth it only if some parameter has gone unused.
        self.graphs_are_complete &= bool(had_unused and outputs) and not _C.graph_has_node(
            [tensor.grad_fn for tensor in outputs], BackwardCFunction
        )

    @property
    def is_queued(self) -> bool:
        return self._queued() is not None

    def defer_behind(self, other: "NextReduction") -> None:
        """From inside the callback, which then stays queued until `other` has had its own."""
        other.deferred.append(cast(Callable[[], object], self._queued()))

    def is_ahead_of(self, other: "NextReduction") -> bool:
        return self.is_queued and self.place < other.place

    def queue(self, at_end: Callable[[], None]) -> None:
        """Has the current backward pass call this when it ends.

        The outputs' hooks get here first as a rule. From a parameter's hook under reentrant
        checkpointing, the call would come at the end of the inner backward pass.
        """
        if torch_compat.in_compiled_autograd():
            raise InputError(
                "under compiled autograd, gradients can be averaged only by torch's Python "
                'reducer. Set torch._dynamo.config.optimize_ddp = "python_reducer" before the '
                "model is wrapped, as DDP needs too."
            )
        callback = functools.partial(at_end)
        self._queued, self.is_due = weakref.ref(callback), False
        self.place, self.thread = next(_places), threading.get_ident()
        torch_compat.at_end_of_backward(callback)

    def unqueue(self) -> bool:
        """Returns whether the reduction was due."""
        was_due, self._queued, self.is_due = self.is_due, _nothing, False
        self.deferred = []
        return was_due
