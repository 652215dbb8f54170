"""Gives every rank rank 0's buffers when DDP would, while letting one rank evaluate alone.

DDP broadcasts them before the forward pass that follows a synchronised one. So do we, if that pass
is for training. An evaluation must not communicate, so it takes a copy that came with the last
bucket of the latest backward pass.
"""

import zlib
from itertools import zip_longest
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from fastdp import _C, torch_compat
from fastdp.parallel.plan.broadcast import Packer
from fastdp.parallel.plan.layout import Layout
from fastdp.parallel.plan.parameters import shared_buffers
from fastdp.parallel.plan.watch import Contents

_form_of = attrgetter("shape", "dtype", "device")


class BufferSync:
    def __init__(self, module: nn.Module, device: torch.device, rank: int) -> None:
        """The ranks' buffers must be alike in shape."""
        self._module = module
        self._device = device
        self._rank = rank
        self.is_due = True
        self.is_enabled = True  # off inside join(), or if the script says so
        # This rank's and rank 0's packed values at the end of the latest backward pass.
        self._snapshot: tuple[list[Tensor], Tensor, Tensor] | None = None
        self._forms: list[Any] = []
        self.find_buffers()
        self._agree(list(self._buffers.values()))

    def find_buffers(self) -> None:
        """Call when the model's structure has changed."""
        self._watch = Contents(list(map(torch_compat.own_buffers, self._module.modules())))
        found = shared_buffers(self._module).items()
        self._buffers = {name: buffer for name, buffer in found if buffer.layout == torch.strided}

    def has_any(self) -> bool:
        return bool(self._current())

    def _current(self) -> list[Tensor]:
        if self._watch.changed():  # modules often assign new tensors to their buffers
            self.find_buffers()
        return list(self._buffers.values())

    def _agree(self, buffers: list[Tensor]) -> None:
        """Takes these shapes as those of every rank, which the next broadcast checks."""
        forms: list[Any] = list(map(_form_of, buffers))
        pairs = enumerate(zip_longest(forms, self._forms))
        resized = next((position for position, (new, old) in pairs if new != old), -1)
        self._names, self._forms = list(self._buffers), forms
        digest = zlib.crc32(repr([(b.shape, b.dtype) for b in buffers]).encode())
        self._layout = _C.BufferLayout(self._names, digest, -1)
        self._first_layout = _C.BufferLayout(self._names, digest, resized)
        # The last tensor of a packed set says which of the others have the agreed shape.
        self._all_valid = torch.ones(len(buffers), dtype=torch.bool, device=self._device)
        self._packer = Packer([*buffers, self._all_valid], self._device)

    def before_training(self, layout: Layout, synchronised: bool) -> None:
        """Collective."""
        is_due, self.is_due = self.is_due, synchronised
        if not is_due:
            return
        self._snapshot, buffers, described = None, self._current(), self._layout
        if list(map(_form_of, buffers)) != self._forms or list(self._buffers) != self._names:
            self._agree(buffers)
            described = self._first_layout
        if not buffers:
            return
        buffers.append(self._all_valid)
        packed = self._packer.pack(buffers)
        layout.ranks.note_exchange()
        layout.engine.broadcast_buffers(
            packed.data_ptr(), packed.nbytes, described, layout.stream()
        )
        if self._rank:
            self._packer.unpack(packed, buffers)

    def take_snapshot(self) -> Tensor | None:
        """Bytes for rank 0's to replace. Their number is the same on every rank."""
        if not (self._forms and self.is_enabled):
            return None
        buffers, valid = self._current(), self._all_valid
        if list(map(_form_of, buffers)) != self._forms or list(self._buffers) != self._names:
            buffers, valid = self._with_agreed_shapes()
        tensors = [*buffers, valid]
        ours = self._packer.pack(tensors)
        if self._rank == 0:
            return ours
        self._snapshot = tensors, ours, ours.clone()
        return self._snapshot[2]

    def _with_agreed_shapes(self) -> tuple[list[Tensor], Tensor]:
        """A pass may resize a buffer on one rank alone, such as a cache. That one is left out."""
        buffers, valid = [], []
        for name, form in zip(self._names, self._forms, strict=True):
            buffer = self._buffers.get(name)
            valid.append(buffer is not None and _form_of(buffer) == form)
            shape, dtype, device = form
            buffers.append(buffer if valid[-1] else torch.zeros(shape, dtype=dtype, device=device))
        return buffers, torch.tensor(valid, device=self._device)  # type: ignore[return-value]

    def forget_snapshot(self) -> None:
        self._snapshot = None

    def before_evaluation(self) -> None:
        """Local. A buffer that the script has changed since, say by averaging, is left alone."""
        snapshot, self._snapshot = self._snapshot, None
        if snapshot is None:
            return
        tensors, ours, first = snapshot
        if list(map(_form_of, tensors[:-1])) != self._forms:
            return
        with torch.inference_mode():
            before, wanted = ([torch.empty_like(t) for t in tensors] for _ in range(2))
            self._packer.unpack(ours, before)
            self._packer.unpack(first, wanted)
            for buffer, was, value, valid in zip(tensors, before, wanted, wanted[-1], strict=False):
                takes = (buffer == was).all() & valid.to(buffer.device)
                buffer.data.copy_(torch.where(takes, value, buffer))
