"""Gives every rank rank 0's buffers when DDP would, while letting one rank evaluate alone.

DDP broadcasts them before the forward pass that follows a synchronised one. So do we, if that pass
is for training. An evaluation must not communicate, so it takes a copy that came at the end of the
last backward pass.
"""

import functools

import torch
from torch import Tensor

from fastdp.parallel.plan.layout import Layout
from fastdp.tensors import joined_by_kind, overwrite_through, split_back


def _broadcast(layout: Layout, data: Tensor) -> None:
    carried = data.to(layout.backend.device)
    layout.engine.broadcast(carried.data_ptr(), carried.nbytes, layout.stream())
    data.copy_(carried)


class BufferSync:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._due = True
        # For each run of buffers: the buffers, and this rank's and rank 0's values at the time.
        self._copies: list[tuple[list[Tensor], Tensor, Tensor]] = []

    def before_training(self, buffers: list[Tensor], layout: Layout, synchronised: bool) -> None:
        if self._due:
            self._copies = []
            overwrite_through(buffers, functools.partial(_broadcast, layout))
        self._due = synchronised

    def after_backward(self, buffers: list[Tensor], layout: Layout) -> None:
        self._copies = []
        for batch, ours in joined_by_kind(buffers):
            first = ours.clone() if self._rank else ours
            _broadcast(layout, first.view(torch.uint8))
            if self._rank:
                self._copies.append((batch, ours, first))

    def before_evaluation(self) -> None:
        """A buffer that the script has changed since, say by averaging it, is left as it is."""
        copies, self._copies = self._copies, []
        for batch, ours, first in copies:
            with torch.inference_mode():
                parts = zip(batch, split_back(ours, batch), split_back(first, batch), strict=True)
                for buffer, was, wanted in parts:
                    buffer.copy_(torch.where((buffer == was).all(), wanted, buffer))
