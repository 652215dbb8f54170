"""Decides, from inside autograd, when a round begins and ends."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from fastdp.parallel.layout import Slot
from fastdp.parallel.rounds import Rounds


class RoundOwner(Protocol):
    rounds: Rounds

    def begin_round(self) -> None: ...
    def finish_round(self) -> None: ...


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, f.name, None) for f in dataclasses.fields(value)])


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _gradient_accumulator(parameter: Tensor) -> Any:
    """Its hooks run after the script's own, survive freezing, and leave the Parameter untouched."""
    required = parameter.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
    parameter.requires_grad_(required)
    return node


def _weakly(method: Callable[..., None], *args: Any) -> Callable[..., None]:
    """The garbage collector cannot see into autograd's nodes, so a hook must not own its owner."""
    owner, function = weakref.ref(method.__self__), method.__func__  # type: ignore[attr-defined]

    def hook(*_: Any) -> None:
        if (alive := owner()) is not None:
            function(alive, *args)

    disabled: Callable[..., None] = torch.compiler.disable(hook)
    return disabled


class Hooks:
    def __init__(self, owner: RoundOwner) -> None:
        self._owner = weakref.proxy(owner)
        self._handles: list[tuple[Any, Any]] = []
        self._on_output = _weakly(self._arm)
        self._on_end = _weakly(self._end)
        # The latest forward pass asked for averaging, and has not had it.
        self._expected = False
        # The end-of-backward callback is queued.
        self.armed = False
        # A backward pass has left gradients that are this rank's alone.
        self.unreduced = False

    def attach(self, slots: list[Slot]) -> None:
        hooked, self._handles = dict(self._handles), []
        for handle in hooked.values():
            handle.remove()
        for slot in slots:
            node = _gradient_accumulator(slot.parameter)  # kept: autograd holds it only weakly
            if node not in hooked and slot.parameter.grad is not None:  # it arrived unseen
                self.unreduced = True
            self._handles.append((node, node.register_hook(_weakly(self._on_gradient, slot))))

    def after_forward(self, output: Any, synchronise: bool) -> None:
        self._expected = synchronise and bool(self._handles)
        if self._expected:
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(self._on_output)

    def _arm(self) -> None:
        # The outputs' hooks get here first as a rule. From a parameter's hook under reentrant
        # checkpointing, the callback would run at the end of the inner backward pass.
        if not self.armed:
            self.armed = True
            torch.autograd.Variable._execution_engine.queue_callback(self._on_end)

    def _on_gradient(self, slot: Slot) -> None:
        if not slot.parameter.requires_grad:  # frozen since the forward pass
            return
        rounds = self._owner.rounds
        if not rounds.active:
            if not (self.armed or self._expected):
                self.unreduced = True
                return
            self._arm()
            self._owner.begin_round()
        rounds.offer(slot)

    def _end(self) -> None:
        self.armed = False
        if self._owner.rounds.active:  # autograd.grad(), for one, fires no parameter's hook
            self._owner.finish_round()

    def round_ended(self) -> None:
        self._expected = self.unreduced = False
