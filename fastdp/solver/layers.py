"""A model seen as Caffe's list of layers, with calls around each one's forward and backward."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fastdp import clock
from fastdp.tensors import tensors_in
from fastdp.torch_compat import at_end_of_backward

Event = Literal["before_forward", "after_forward", "before_backward", "after_backward"]


class Layers:
    """A layer is a module that has no children, or has parameters of its own.

    Backward is followed through hooks on autograd's nodes, since a module's own backward hooks
    break in-place operations. A layer's backward begins at the node of its output, and ends when
    autograd reaches its input's node, another layer, or the end.
    """

    def __init__(self, model: nn.Module) -> None:
        found = {
            name: module
            for name, module in model.named_modules()
            if not list(module.children()) or list(module.parameters(recurse=False))
        }
        self.names = list(found)
        self.modules = list(found.values())
        self._listeners: dict[Event, list[Callable[[int], object]]] = {}
        self._input_nodes: list[set[Any]] = []  # of the forward calls that are under way
        self._in_backward: int | None = None
        # With a device here, each backward pass notes its end, before it waits for other ranks.
        self.timed_on: torch.device | None = None
        self.end_of_backward: clock.Mark | None = None

    def on(self, event: Event, listener: Callable[[int], object]) -> None:
        """`listener` gets the layer's index, in training passes only."""
        self._listeners.setdefault(event, []).append(listener)

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        # The hooks exist only here, so that the model can be tested, copied and pickled as ever.
        hooks: list[RemovableHandle] = []
        self._input_nodes, self._in_backward = [], None
        for index, module in enumerate(self.modules if self._listeners else ()):
            hooks.append(module.register_forward_pre_hook(functools.partial(self._enter, index)))
            hooks.append(module.register_forward_hook(functools.partial(self._leave, index)))
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def backward(self, loss: torch.Tensor) -> None:
        if self._listeners or self.timed_on:
            # Queued first, so it runs before the engine's wait for the other ranks. That
            # takes a tensor of our own, since the engine has a hook on the one that it returned.
            with torch.enable_grad():
                loss = loss.clone()
            loss.register_hook(lambda _: at_end_of_backward(self._end_pass))
        loss.backward()

    def _end_pass(self) -> None:
        self._end_backward(self._in_backward)
        if self.timed_on:
            self.end_of_backward = clock.mark(self.timed_on)

    def _emit(self, event: Event, index: int) -> None:
        for listener in self._listeners.get(event, ()):
            listener(index)

    def _enter(self, index: int, module: nn.Module, inputs: Any) -> None:
        self._input_nodes.append(_nodes(inputs))
        self._emit("before_forward", index)

    def _leave(self, index: int, module: nn.Module, inputs: Any, output: Any) -> None:
        self._emit("after_forward", index)
        input_nodes = self._input_nodes.pop()
        for node in _nodes(output) - input_nodes:
            node.register_prehook(lambda _: self._begin_backward(index))
        for node in input_nodes:
            node.register_prehook(lambda _: self._end_backward(index))

    def _begin_backward(self, index: int) -> None:
        if self._in_backward != index:
            self._end_backward(self._in_backward)
            self._in_backward = index
            self._emit("before_backward", index)

    def _end_backward(self, index: int | None) -> None:
        if index is not None and self._in_backward == index:
            self._in_backward = None
            self._emit("after_backward", index)


def _nodes(values: Any) -> set[Any]:
    return {tensor.grad_fn for tensor in tensors_in(values) if tensor.grad_fn is not None}
