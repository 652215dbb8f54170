"""Decides, from inside autograd, when a reduction begins and ends."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fastdp import _C, torch_compat
from fastdp.errors import InputError
from fastdp.parallel.gradients.reducer import Reducer
from fastdp.tensors import tensors_in

T = TypeVar("T")


class Owner(Protocol):
    @property
    def reducer(self) -> Reducer: ...
    def require_idle(self) -> None: ...
    def begin_reduction(self) -> None: ...
    def finish_reduction(self) -> None: ...


def _gradient_accumulator(parameter: Tensor) -> Any:
    """Its hooks run after the script's own, survive freezing, and leave the Parameter untouched."""
    required = parameter.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
    parameter.requires_grad_(required)
    return node


def _weakly(method: Callable[[], T]) -> Callable[..., T | None]:
    """The garbage collector cannot see into autograd's nodes, so a hook must not own its owner."""
    reference = weakref.WeakMethod(method)

    def hook(*_: Any) -> T | None:
        alive = reference()
        return alive() if alive else None

    return torch_compat.never_compiled(hook)


def _nothing() -> None:
    return None


class BackwardHooks:
    """The parameters' own hooks are native. They call `on_first_gradient` once in each pass."""

    def __init__(self, owner: Owner) -> None:
        self._owner = weakref.proxy(owner)
        self._handles: dict[Any, Any] = {}
        self.on_first_gradient = _weakly(self._begin)
        self._on_output_gradient = _weakly(self._enter_from_output)
        self._on_end = _weakly(self._end)
        # The latest forward pass asked for averaging, and has not had it.
        self._expected = False
        # Every forward pass since the last reduction has a graph that shows all it will do.
        self._graphs_are_complete = True
        # This backward pass must take part in a reduction even if it reaches no parameter.
        self._must_reduce = False
        self._has_trainable = False
        # The queued end-of-backward callback. It dies with a pass that raises.
        self._queued: Callable[[], object] = _nothing
        # A backward pass has left gradients that are this rank's alone.
        self.unreduced = False

    def attach(self, reducer: Reducer) -> None:
        hooked = self.detach()
        for info in reducer.layout.averaged:
            node = _gradient_accumulator(info.parameter)
            if node not in hooked and info.parameter.grad is not None:  # it arrived unseen
                self.unreduced = True
            self._handles[node] = node.register_hook(reducer.table.make_hook(info.index, node))

    def restore(self) -> None:
        """After fastdp itself has changed some parameters' dtypes and back, which drops hooks."""
        if self._handles:
            unreduced = self.unreduced
            self.attach(self._owner.reducer)
            self.unreduced = unreduced

    def detach(self) -> set[Any]:
        """Returns the nodes that were hooked."""
        handles, self._handles = self._handles, {}
        for handle in handles.values():
            handle.remove()
        return set(handles)

    def reset(self) -> None:
        """Outside a reduction."""
        self._queued, self._must_reduce = _nothing, False
        self._owner.reducer.table.reset()

    def after_forward(self, output: Any, synchronise: bool, has_trainable: bool) -> None:
        self._expected = synchronise and bool(self._handles)
        self._has_trainable = has_trainable
        if not self._expected:
            return
        outputs = [tensor for tensor in tensors_in(output) if tensor.grad_fn is not None]
        for tensor in outputs:
            tensor.register_hook(self._on_output_gradient)
        # A Python function, such as reentrant checkpointing, may reach parameters by a backward
        # pass of its own. Looking for one is worth it only if some parameter has gone unused.
        self._graphs_are_complete &= self._owner.reducer.table.had_unused and not (
            _C.graph_has_node([tensor.grad_fn for tensor in outputs], BackwardCFunction)
        )

    def _enter_from_output(self) -> None:
        if self._enter() and torch_compat.backward_accumulates():
            self._must_reduce = self._expected and self._has_trainable
            if self._graphs_are_complete:
                self._owner.reducer.table.find_absent()

    def _enter(self) -> bool:
        """Queues the end-of-backward callback. False if this pass has done so already.

        The outputs' hooks get here first as a rule. From a parameter's hook under reentrant
        checkpointing, the callback would run at the end of the inner backward pass.
        """
        if self._queued() is not None:
            return False
        if torch_compat.in_compiled_autograd():
            raise InputError(
                "fastdp cannot average gradients under compiled autograd. Leave "
                "torch._dynamo.config.compiled_autograd off; torch.compile(model) works without it."
            )
        self._owner.require_idle()
        self.reset()
        callback = functools.partial(self._on_end)
        self._queued = weakref.ref(callback)
        torch_compat.at_end_of_backward(callback)
        return True

    def _begin(self) -> bool:
        if not (self._expected or self._queued()):
            self.unreduced = True
            return False
        self._enter()
        self._owner.begin_reduction()
        return True

    def _end(self) -> None:
        engine, must_reduce = self._owner.reducer.layout.engine, self._must_reduce
        self._queued, self._must_reduce = _nothing, False
        if must_reduce and not engine.in_backward:
            self._owner.begin_reduction()
        if engine.in_backward:  # autograd.grad(), for one, fires no parameter's hook
            self._owner.finish_reduction()

    def reduction_ended(self) -> None:
        self._expected = self.unreduced = False
        self._graphs_are_complete = True
