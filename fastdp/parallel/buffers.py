"""Gives every rank rank 0's buffers when DDP would, while letting rank 0 evaluate alone.

DDP broadcasts them before the forward pass that follows a synchronised one. Before a training pass
we do just that. Before an evaluation, rank 0 only puts a copy aside, and any other rank that
evaluates too fetches it. The ranks cannot know which of them did, so all take part in the next
training pass's broadcast, and those that have had the buffers already ignore it.
"""

import json
from collections import Counter
from itertools import zip_longest
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from fastdp import _C, torch_compat
from fastdp.errors import TrainingError
from fastdp.parallel.broadcast import Packer
from fastdp.parallel.digest import digest
from fastdp.parallel.parameters import shared_buffers
from fastdp.parallel.peers import Peers
from fastdp.parallel.watch import Contents
from fastdp.tensors import is_plain

_form_of = attrgetter("shape", "dtype", "device")
# The end of the work that made a tensor on a GPU, or None on a CPU.
Event = torch.cuda.Event | None


def _now(device: torch.device) -> Event:
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


def _has_passed(event: Event) -> bool:
    return event is None or event.query()


class _Offers:
    """Rank 0's copies. A round is the time between two operations that need every rank."""

    def __init__(self) -> None:
        self.round = 0
        # By round, and then by model: for each evaluation in turn, its layout and its bytes.
        self.copies: dict[int, dict[str, list[tuple[Tensor, Tensor, Event]]]] = {}

    def __call__(self, request: list[Any]) -> list[Tensor] | None:
        """On the side channel's thread. [] means that rank 0 has gone on without evaluating."""
        asked_round, model, position = request
        has_gone_on = self.round > asked_round  # read first: it is raised after the last copy
        copies = self.copies.get(asked_round, {}).get(model, [])
        if position >= len(copies):
            return [] if has_gone_on else None
        layout, packed, event = copies[position]
        return [layout, packed] if _has_passed(event) else None


class Evaluations:
    """Carries rank 0's buffers to the ranks that evaluate a model, or a copy of it."""

    def __init__(self, peers: Peers, device: torch.device) -> None:
        """Collective."""
        self._rank, self._device = peers.rank, device
        self._offers = _Offers()
        self.service = peers.serve(self._offers if peers.rank == 0 else None, "buffers")
        self._counts: Counter[str] = Counter()  # in this round
        self._ends: dict[int, Event] = {}

    def name_a_copy(self) -> str:
        self._counts["copies"] += 1
        return f"copy {self._counts['copies']} of round {self._offers.round}"

    def end_round(self) -> None:
        """Before an operation that needs every rank."""
        self._offers.round += 1
        self._counts.clear()

    def forget_earlier_rounds(self) -> None:
        """After it. On a GPU, the other ranks have come to it only once our stream is past it."""
        copies = self._offers.copies
        for earlier in [number for number in copies if number < self._offers.round]:
            if _has_passed(self._ends.setdefault(earlier, _now(self._device))):
                del copies[earlier], self._ends[earlier]

    def exchange(self, model: str, named: dict[str, Tensor]) -> bool:
        """Local on rank 0. Returns whether the buffers are now rank 0's."""
        assert self.service is not None
        position, buffers = self._counts[model], list(named.values())
        self._counts[model] += 1
        if not any(buffer.numel() for buffer in buffers):
            return True
        packer = Packer(buffers, self._device)
        forms = [[name, [*b.shape], str(b.dtype)] for name, b in named.items()]
        if self._rank == 0:
            self._offer(model, json.dumps(forms), packer.pack(buffers))
            return True
        if not (answer := self.service.fetch({0: [self._offers.round, model, position]})[0]):
            return False
        for theirs, ours in zip_longest(json.loads(bytes(answer[0].numpy())), forms):
            if theirs != ours:
                raise TrainingError(
                    f"rank 0 has the buffer {theirs} where rank {self._rank} has {ours}. Resize "
                    "buffers alike on every rank, or pass forward_sync_buffers=False."
                )
        packer.unpack(answer[1], buffers)
        return True

    def _offer(self, model: str, forms: str, packed: Tensor) -> None:
        copies = self._offers.copies.setdefault(self._offers.round, {}).setdefault(model, [])
        layout = torch.frombuffer(bytearray(forms.encode()), dtype=torch.uint8)
        # With gradients enabled, every pass of a long evaluation gets here.
        is_same = copies and torch.equal(copies[-1][0], layout) and copies[-1][1].equal(packed)
        copies.append(copies[-1] if is_same else (layout, packed, _now(self._device)))


class BufferSync:
    def __init__(self, module: nn.Module, device: torch.device, peers: Peers) -> None:
        """Collective. The ranks' buffers must be alike in shape."""
        self._module = module
        self._device = device
        self._peers = peers
        self._forms: list[Any] = []
        self.find_buffers()
        self._agree(list(self._buffers.values()))
        self.evaluations = Evaluations(peers, device)
        # Unlike DDP's flag, evaluations leave this alone, so it is the same on every rank.
        self.is_broadcast_due = True
        self._has_missed = False

    def find_buffers(self) -> None:
        """Call when the model's structure has changed."""
        self._watch = Contents(list(map(torch_compat.own_buffers, self._module.modules())))
        self._buffers = plain_buffers(self._module)

    def current(self) -> list[Tensor]:
        if self._watch.changed():  # modules often assign new tensors to their buffers
            self.find_buffers()
        return list(self._buffers.values())

    def _agree(self, buffers: list[Tensor]) -> None:
        """Takes these shapes as those of every rank, which the next broadcast checks."""
        forms: list[Any] = list(map(_form_of, buffers))
        pairs = enumerate(zip_longest(forms, self._forms))
        resized = next((position for position, (new, old) in pairs if new != old), -1)
        self._names, self._forms = list(self._buffers), forms
        shapes = digest([(b.shape, b.dtype) for b in buffers])
        self._layout = _C.BufferLayout(self._names, shapes, -1)
        self._first_layout = _C.BufferLayout(self._names, shapes, resized)
        self._packer = Packer(buffers, self._device)
        self._is_empty = not any(buffer.numel() for buffer in buffers)

    def before_forward(self, engine: _C.Engine, is_wanted: bool, is_training: bool) -> None:
        """`is_wanted` says that DDP would broadcast now. Only a training pass is collective."""
        if not self.current():
            return
        if is_training and self.is_broadcast_due:
            self.broadcast(engine, takes=is_wanted or self._has_missed)
        elif is_wanted and self.evaluations.service:
            self._has_missed = not self.evaluations.exchange("model", self._buffers)
        elif is_wanted:  # with no side channel, every rank must evaluate, as under DDP
            self.broadcast(engine)

    def broadcast(self, engine: _C.Engine, takes: bool = True) -> None:
        """Collective."""
        buffers, described = self.current(), self._layout
        if list(map(_form_of, buffers)) != self._forms or list(self._buffers) != self._names:
            self._agree(buffers)
            described = self._first_layout
        if self._is_empty:
            return
        packed, self._has_missed = self._packer.pack(buffers), False
        self.evaluations.end_round()
        self._peers.note_exchange()
        stream = torch_compat.stream_getter(self._device)()
        engine.broadcast_buffers(packed.data_ptr(), packed.nbytes, described, stream)
        self.evaluations.forget_earlier_rounds()
        if takes and self._peers.rank:
            self._packer.unpack(packed, buffers)


def plain_buffers(module: nn.Module) -> dict[str, Tensor]:
    return {name: buffer for name, buffer in shared_buffers(module).items() if is_plain(buffer)}
