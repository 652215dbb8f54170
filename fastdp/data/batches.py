"""Walks nested batches, and moves them to a device."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    """Keeps the containers' types. A container in which nothing changes is not copied."""
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, MutableMapping):
        return _with(batch, dict(batch), function, type(batch).__setitem__)
    if hasattr(batch, "to"):  # it knows best: a PackedSequence keeps one field on the CPU
        return function(batch)
    if isinstance(batch, list):
        return _with(batch, dict(enumerate(batch)), function, list.__setitem__)
    if isinstance(batch, tuple):
        items = map_leaves(function, originals := list(batch))
        return batch if items is originals else getattr(batch, "_make", type(batch))(items)
    if dataclasses.is_dataclass(batch):
        fields = {f.name: getattr(batch, f.name, None) for f in dataclasses.fields(batch)}
        return _with(batch, fields, function, object.__setattr__)  # it may be frozen
    return function(batch)


def _with(
    container: Any,
    items: dict[Any, Any],
    function: Callable[[Any], Any],
    assign: Callable[[Any, Any, Any], None],
) -> Any:
    result = container
    for key, item in items.items():
        if (mapped := map_leaves(function, item)) is not item:
            if result is container:
                result = copy.copy(container)
            assign(result, key, mapped)
    return result


def count_samples(batch: Any) -> int:
    """The length of the first array in `batch`, or 0."""
    lengths: list[int] = []

    def note(leaf: Any) -> Any:
        if not lengths and getattr(leaf, "ndim", 0) > 0:
            lengths.append(leaf.size(0) if isinstance(leaf, Tensor) else len(leaf))
        return leaf

    map_leaves(note, batch)
    return sum(lengths)


class Mover:
    """`send` runs on the loading thread, and `receive` on the consumer's."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def enter_thread(self) -> None:
        pass

    def send(self, batch: Any) -> Any:
        return map_leaves(self._move, batch)

    def receive(self, sent: Any) -> Any:
        return sent

    def _move(self, leaf: Any) -> Any:
        return leaf.to(self.device) if hasattr(leaf, "to") else leaf


class CudaMover(Mover):
    """Copies from pinned memory on a stream of its own. Neither thread waits for the GPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)

    def enter_thread(self) -> None:
        # A new thread starts on GPU 0, where pinning would create a context.
        torch.cuda.set_device(self.device)

    def send(self, batch: Any) -> Any:
        # What the loader made on the GPU, it made on this thread's stream: the default one, which
        # also holds the step. So the consumer waits for that, and the copies do not.
        loaded = torch.cuda.current_stream(self.device).record_event()
        with torch.cuda.stream(self._stream):
            return map_leaves(self._copy, batch), (loaded, self._stream.record_event())

    def _copy(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.layout != torch.strided:
            return leaf
        if not leaf.is_cpu:
            return leaf.to(self.device)
        # torch keeps pinned memory from reuse until the copies from it have run. Pinning refuses
        # a tensor whose elements overlap, as an expanded one's do.
        pinned = (leaf.contiguous() if 0 in leaf.stride() else leaf).pin_memory()
        return pinned.to(self.device, non_blocking=True)

    def receive(self, sent: Any) -> Any:
        batch, events = sent
        stream = torch.cuda.current_stream(self.device)
        for event in events:
            stream.wait_event(event)

        def take_over(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or leaf.layout != torch.strided:
                return self._move(leaf)  # only now, since its memory cannot be marked as below
            # Otherwise a later copy could reuse the memory while this stream still reads it.
            leaf.record_stream(stream)
            return leaf

        return map_leaves(take_over, batch)
