"""Optimizer state of which each rank holds a piece, and any rank can read the whole.

A value knows where its pieces are, so it depends on no plan and no optimizer. Pieces change only
inside operations that need every rank, and a rank has left one only once all have done their part.
So between two such operations, a rank may ask the others' side channels without telling them.
"""

import contextlib
import functools
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp import _C
from fastdp.errors import FastdpError, TrainingError
from fastdp.parallel import heap
from fastdp.parallel.peers import Peers, log
from fastdp.parallel.sharding.pending import wait_for_everything
from fastdp.parallel.sharding.tensor import ShardedValue, Shards
from fastdp.tensors import flat

_READ_AHEAD_BYTES = 1 << 20, 64 << 20  # at first, and at most


class Piece(NamedTuple):
    owner: int
    start: int  # elements, in the order of the tensor's memory
    length: int


def _provide(pieces: dict[int, Tensor], wanted: list[list[int]]) -> list[Tensor]:
    """On the side channel's thread. One that we no longer have comes back empty."""
    nothing = torch.empty(0, device="cpu")
    return [pieces.get(number, nothing)[start:end] for number, start, end in wanted]


class StateShards(Shards):
    """Those of one model, through all its plans. Making one is collective."""

    def __init__(self, peers: Peers, device: torch.device) -> None:
        super().__init__(device)
        self.peers = peers
        self.pieces: dict[int, Tensor] = {}  # this rank's, by their value's number
        self.values: weakref.WeakValueDictionary[int, StateValue] = weakref.WeakValueDictionary()
        self.made = 0  # the same on every rank
        self.is_changing = False
        self._device, self._process = device, os.getpid()
        # Vectors on the CPU: those that were fetched ahead, and those from `consolidate`.
        self._ahead: dict[int, Tensor] = {}
        self._kept: dict[int, Tensor] = {}
        self._bytes_used = 0  # of the latest fetch
        self._has_freed_much = False
        self._service = peers.serve(functools.partial(_provide, self.pieces), "optimizer state")
        if self._service is None and peers.rank == 0:
            log.warning(
                "One rank alone cannot read the sharded optimizer state. Save on every rank, or "
                "call consolidate_state_dict() on every rank first."
            )

    # Changing

    def before_change(self) -> None:
        self._ahead, self._kept, self._bytes_used = {}, {}, 0
        super().before_change()

    @contextlib.contextmanager
    def writing(self, subject: object) -> Iterator[None]:
        self.require_readable()
        with super().writing(subject):
            yield

    def begin_step(self) -> None:
        self.before_change()
        self.is_changing = True

    def end_step(self) -> None:
        """Every rank has begun it, so none is still reading a value that this one has dropped."""
        self.is_changing = False
        if len(self.pieces) > len(self.values):
            self.wait_for_gpu()
            for number in self.pieces.keys() - self.values.keys():
                del self.pieces[number]
            self._has_freed_much = True
        if self._has_freed_much:
            self._has_freed_much = False
            heap.return_freed_memory()

    def wait_for_gpu(self) -> None:
        """Its host runs ahead of the operations that it has queued."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _barrier(self, subject: int = 0) -> None:
        self.engine.barrier(_C.Operation.SAVE_STATE, self.stream(), subject)
        self.wait_for_gpu()
        self.engine.check()

    def cut(self, whole: Tensor, pieces: Sequence[Piece], value: "StateValue") -> Tensor:
        """A copy of this rank's piece of a tensor that has the value's shape."""
        like, own = value.like, own_piece(pieces, self.peers.rank)
        order = sorted(range(like.dim()), key=like.stride, reverse=True)
        part = whole.detach().permute(order).reshape(-1)[own.start : own.start + own.length]
        self._has_freed_much = True
        with torch.inference_mode(False):
            return part.to(value.device, like.dtype, copy=True)

    def move(self, pieces_for: Callable[["StateValue"], Sequence[Piece] | None]) -> None:
        """Collective: gives each value these pieces, or makes it whole for None."""
        moves: list[tuple[StateValue, Sequence[Piece] | None, Tensor]] = []
        for value in self._common_values():
            pieces = pieces_for(value)
            if pieces is None:
                moves.append((value, None, value.read()))
            elif pieces != value.pieces:
                own = own_piece(pieces, self.peers.rank)
                (piece,) = self._assemble([(value, own.start, own.start + own.length)])
                moves.append((value, pieces, value.require(piece).to(value.device)))
        if moves:
            self._barrier()
            for value, pieces, tensor in moves:
                value.keep_whole(tensor) if pieces is None else value.keep_piece(tensor, pieces)
            self._barrier()
            self.before_change()
            self.end_step()

    def _common_values(self) -> list["StateValue"]:
        """Collective: those that no rank has dropped."""
        ours = dict(self.values)
        common = set(ours).intersection(*self.peers.all_gather_json(list(ours)))
        return [ours[number] for number in sorted(common)]

    def recover(self) -> None:
        """Local, after a failure: makes whole whatever can still be read."""
        with contextlib.suppress(FastdpError):
            for value in list(self.values.values()) if self._service else ():
                value.keep_whole(value.read())

    # Reading

    def has_whole_weights(self) -> bool:
        if os.getpid() != self._process:  # a child cannot ask a GPU
            return not self.is_changing
        wait_for_everything()  # an owner has finished its update once its weights have arrived
        return self.engine.intact

    def require_readable(self) -> None:
        if os.getpid() != self._process:
            raise TrainingError(
                "a forked process cannot read sharded optimizer state. Before the fork, take "
                "copy.deepcopy(optimizer.state_dict())."
            )
        if self.is_changing:
            raise TrainingError(
                "the sharded optimizer state cannot be read in the middle of a step. In a signal "
                "handler or another thread, set a flag, and save between steps."
            )
        if not self.has_whole_weights():
            raise TrainingError(
                "an update was interrupted, so the optimizer state is a mix of two steps. Save "
                "between steps, and after an error resume from the last checkpoint."
            )

    def read(self, value: "StateValue") -> Tensor:
        """A new vector on the CPU. Values are mostly read in turn, so it fetches some ahead."""
        if value.number in self._kept:
            return self._kept[value.number].clone()
        self.require_readable()
        ahead = self._ahead
        if value.number not in ahead:
            batch = [value, *self._following(value)] if self._service else [value]
            found = self._assemble([(each, 0, each.like.numel()) for each in batch])
            if ahead is not self._ahead:
                raise TrainingError("the optimizer stepped while another thread read its state.")
            ahead.clear()
            ahead.update({v.number: t for v, t in zip(batch, found, strict=True) if t is not None})
            self._bytes_used = 0
        self._bytes_used += value.like.nbytes
        self._has_freed_much = True
        return value.require(ahead.pop(value.number, None))

    def _following(self, value: "StateValue") -> Iterator["StateValue"]:
        least, most = _READ_AHEAD_BYTES
        room = min(max(4 * self._bytes_used, least), most)
        for other in list(self.values.values()):
            if other.number > value.number:
                if (room := room - other.like.nbytes) < 0:
                    return
                yield other

    def _assemble(self, ranges: Sequence[tuple["StateValue", int, int]]) -> list[Tensor | None]:
        """Those elements of each value, in one round trip. None if some owner has dropped it."""
        if self._service is None:
            return [self._broadcast(value)[start:end] for value, start, end in ranges]
        requests, places = defaultdict(list), defaultdict(list)
        with torch.inference_mode(False):
            found: list[Tensor | None] = [
                torch.empty(end - start, dtype=value.like.dtype, device="cpu")
                for value, start, end in ranges
            ]
        for position, (value, start, end) in enumerate(ranges):
            for owner, begins, length in value.pieces:
                first, last = max(start, begins), min(end, begins + length)
                if first < last:
                    requests[owner].append([value.number, first - begins, last - begins])
                    places[owner].append((position, first - start, last - start))
        for owner, parts in self._service.fetch(requests).items():
            for part, (position, first, last) in zip(parts, places[owner], strict=True):
                if (vector := found[position]) is None or len(part) != last - first:
                    found[position] = None
                else:
                    vector[first:last] = part
        return found

    def _broadcast(self, value: "StateValue") -> Tensor:
        """Collective, for ranks that have no side channel."""
        self._barrier(value.number)
        vector = torch.empty(value.like.numel(), dtype=value.like.dtype, device="cpu")
        for owner, start, length in value.pieces:
            part = vector[start : start + length]
            if owner == self.peers.rank:
                part.copy_(self.pieces[value.number])
            self.peers.broadcast(part.view(torch.uint8), owner)
        return vector

    def consolidate(self, values: Sequence["StateValue"], to: int) -> None:
        """Collective: until the next step, rank `to` needs no other to read these."""
        self.require_readable()
        self._barrier(to)
        for value in values if self.peers.rank == to or self._service is None else ():
            vector = self.read(value)
            if self.peers.rank == to:
                self._kept[value.number] = vector
        self._barrier(to)


def own_piece(pieces: Sequence[Piece], rank: int) -> Piece:
    return next((piece for piece in pieces if piece.owner == rank), Piece(rank, 0, 0))


class StateValue(ShardedValue):
    """Every rank must make the same ones in the same order, and then give each its piece."""

    shards: StateShards
    pieces: Sequence[Piece] = ()
    # All of it, once it is no longer sharded.
    plain: Tensor | None = None

    def __init__(
        self, shards: StateShards, name: str, like: Tensor, device: torch.device, parameter: Tensor
    ) -> None:
        super().__init__(shards, name, like, device)
        self.parameter_id = id(parameter)
        self.number, shards.made = shards.made, shards.made + 1
        shards.values[self.number] = self

    @property
    def is_in_shards(self) -> bool:
        return self.plain is None

    def keep_piece(self, piece: Tensor | None, pieces: Sequence[Piece]) -> None:
        """`piece` is this rank's. None stands for zeros."""
        if piece is None:
            length = own_piece(pieces, self.shards.peers.rank).length
            with torch.inference_mode(False):
                piece = torch.zeros(length, dtype=self.like.dtype, device=self.device)
        self.pieces, self.shards.pieces[self.number] = pieces, flat(piece)

    def keep_whole(self, whole: Tensor) -> None:
        self.plain = whole
        self.shards.values.pop(self.number, None)

    def own_piece(self) -> tuple[int, Tensor]:
        return own_piece(self.pieces, self.shards.peers.rank).start, self.shards.pieces[self.number]

    def require(self, vector: Tensor | None) -> Tensor:
        if vector is None:
            raise TrainingError(
                f"{self.name} is no longer in the optimizer, and another rank has freed its piece. "
                "To keep old state on one rank, clone() it."
            )
        return vector

    def read(self, device: torch.device | None = None) -> Tensor:
        if self.plain is not None:
            return self.plain
        with torch.inference_mode(False):
            vector = self.shards.read(self).to(device or self.device)
            # Not a view, which torch.save would record as one.
            return vector.as_strided_(self.like.shape, self.like.stride())
