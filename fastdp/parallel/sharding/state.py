"""Optimizer state of which each rank holds a piece, and any rank can read the whole.

A value knows where its pieces are, so it depends on no plan and no optimizer. Pieces change only
inside operations that need every rank, and a rank has left one only once all have done their part.
So between two such operations, a rank may ask the others' side channels without telling them.
"""

import contextlib
import functools
import os
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp import _C
from fastdp.errors import FastdpError, TrainingError
from fastdp.parallel import heap
from fastdp.parallel.digest import digest
from fastdp.parallel.peers import Peers, log
from fastdp.parallel.sharding import checkpoint
from fastdp.parallel.sharding.pending import wait_for_everything
from fastdp.parallel.sharding.tensor import ShardedTensor, ShardedValue, Shards, whole
from fastdp.tensors import flat

# What one round trip fetches, at first and at most, unless a single value is larger.
_FIRST_BATCH_BYTES, _BATCH_BYTES = 1 << 20, 32 << 20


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
        self.last_number = 0
        self.is_changing = False
        # With overlap="update", from the start of a backward pass until it has succeeded.
        self.updates_in_backward = False
        self._device, self._process = device, os.getpid()
        # Vectors on the CPU: those that were fetched ahead, and those from `consolidate`.
        self._ahead: dict[int, Tensor] = {}
        self._kept: dict[int, Tensor] = {}
        self._already_read: set[int] = set()
        self._bytes_used = 0  # of the latest fetch
        self._bytes_freed = 0  # since the system last got memory back
        self._is_closed = False
        self._service = peers.serve(functools.partial(_provide, self.pieces), "optimizer state")
        if self._service is None and peers.rank == 0:
            log.warning(
                "One rank alone cannot read the sharded optimizer state. Save on every rank, or "
                "call consolidate_state_dict() on every rank first."
            )

    # Changing

    def before_change(self) -> None:
        self._ahead, self._kept, self._already_read, self._bytes_used = {}, {}, set(), 0
        super().before_change()

    @contextlib.contextmanager
    def writing(self, subject: object) -> Iterator[None]:
        self.require_readable()
        with self.changing(), super().writing(subject):
            yield

    def begin_change(self) -> None:
        self.before_change()
        self.is_changing = True

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        self.begin_change()
        try:
            yield
        finally:
            self.is_changing = False

    def free_dropped(self) -> None:
        """Once every rank has begun a change, none is reading a value that we have dropped."""
        if len(self.pieces) > len(self.values):
            self.wait_for_gpu()
            for number in self.pieces.keys() - self.values.keys():
                self._bytes_freed += self.pieces.pop(number).nbytes
        if self._bytes_freed > _FIRST_BATCH_BYTES:
            self._bytes_freed = 0
            heap.return_freed_memory()

    def wait_for_gpu(self) -> None:
        """Its host runs ahead of the operations that it has queued."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _barrier(self, subject: int = 0) -> None:
        self.engine.barrier(_C.Operation.SAVE_STATE, self.stream(), subject)
        self.wait_for_gpu()
        self.engine.check()

    def cut(self, tensor: Tensor, pieces: Sequence[Piece], value: "StateValue") -> Tensor:
        """A copy of this rank's piece of a tensor that has the value's shape."""
        like, own = value.like, self.own_piece(pieces)
        order = sorted(range(like.dim()), key=like.stride, reverse=True)
        part = tensor.detach().permute(order).reshape(-1)[own.start : own.start + own.length]
        self._bytes_freed += tensor.nbytes
        with torch.inference_mode(False):
            return part.to(value.device, like.dtype, copy=True)

    def move(self, pieces_for: Callable[["StateValue"], Sequence[Piece] | None]) -> None:
        """Collective: gives each value these pieces, or makes it whole for None."""
        wanted = {value: pieces_for(value) for value in self._common_values()}
        moving = deque(value for value, pieces in wanted.items() if pieces != value.pieces)
        while moving:  # in batches, so that the old and the new pieces never all exist together
            first = moving.popleft()
            batch = [first, *_as_many_as_fit(moving, _BATCH_BYTES - first.like.nbytes)]
            self._move_together({value: wanted[value] for value in batch})
            for _ in batch[1:]:
                moving.popleft()

    def _move_together(self, wanted: dict["StateValue", Sequence[Piece] | None]) -> None:
        ranges = []
        for value, pieces in wanted.items():
            own = Piece(0, 0, value.like.numel()) if pieces is None else self.own_piece(pieces)
            ranges.append((value, own.start, own.start + own.length))
        found = self._assemble(ranges)
        with self.changing():
            self._barrier()
            for (value, pieces), part in zip(wanted.items(), found, strict=True):
                vector = value.require(part)
                if pieces is None:
                    value.keep_whole(value.shaped(vector))
                else:
                    with torch.inference_mode(False):
                        value.keep_piece(vector.to(value.device), pieces)
            self._barrier()
        self.free_dropped()

    def own_piece(self, pieces: Sequence[Piece]) -> Piece:
        rank = self.peers.rank
        return next((piece for piece in pieces if piece.owner == rank), Piece(rank, 0, 0))

    def _common_values(self) -> list["StateValue"]:
        """Collective: those that no rank has dropped, in the order of their making."""
        ours = dict(self.values)
        common = set(ours).intersection(*self.peers.all_gather_json(list(ours)))
        return [value for number, value in ours.items() if number in common]

    def close(self) -> None:
        """A tensor that the script keeps must not keep the engine. The pieces may be asked for."""
        self._ahead, self._kept, self.lent, self._is_closed = {}, {}, {}, True
        self.pieces, self._service = {}, None
        vars(self).pop("engine", None)

    def recover(self) -> None:
        """Local, after a failure: makes whole whatever can still be read."""
        with contextlib.suppress(FastdpError):
            for value in list(self.values.values()) if self._service else ():
                value.keep_whole(value.read())

    # Reading

    def has_whole_weights(self) -> bool:
        if self.updates_in_backward and self.engine.buckets_sent:
            return False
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
        if self._is_closed:
            raise TrainingError("this state had left its optimizer, and was lost at close().")
        if self.is_changing:
            raise TrainingError(
                "the sharded optimizer state cannot be read while a step is under way, or after "
                "one was interrupted. In a signal handler or another thread, set a flag, and save "
                "between steps."
            )
        if not self.has_whole_weights():
            raise TrainingError(
                "an update was interrupted, so the optimizer state is a mix of two steps. Save "
                "between steps, and after an error resume from the last checkpoint."
            )

    def read(self, value: "StateValue") -> Tensor:
        """A new vector on the CPU. Values are mostly read in turn, so it fetches some ahead."""
        if value.number in self._kept:  # with a side channel, a second read can fetch it again
            return (
                self._kept.pop(value.number) if self._service else self._kept[value.number].clone()
            )
        self.require_readable()
        if value.number in self._already_read:  # the script has begun another round
            self._already_read = set()
        self._already_read.add(value.number)
        ahead = self._ahead
        if (vector := ahead.pop(value.number, None)) is None:
            ahead.clear()
            others = self._likely_after(value) if self._service else []
            vector, *found = self._assemble([(v, 0, v.like.numel()) for v in (value, *others)])
            if ahead is not self._ahead:
                raise TrainingError("the optimizer stepped while another thread read its state.")
            ahead.update({v.number: t for v, t in zip(others, found, strict=True) if t is not None})
            self._bytes_used = 0
        self._bytes_used += value.like.nbytes
        self._bytes_freed += value.like.nbytes
        return value.require(vector)

    def _likely_after(self, value: "StateValue") -> list["StateValue"]:
        values = list(self.values.values())
        position = values.index(value)
        in_turn = values[position + 1 :] + values[:position]
        unread = (other for other in in_turn if other.number not in self._already_read)
        room = min(max(4 * self._bytes_used, _FIRST_BATCH_BYTES), _BATCH_BYTES)
        return list(_as_many_as_fit(unread, room))

    def _assemble(self, ranges: Sequence[tuple["StateValue", int, int]]) -> list[Tensor | None]:
        """Those elements of each value, in one round trip. None if some owner has dropped it."""
        if self._service is None:
            return [self._broadcast(value)[start:end].clone() for value, start, end in ranges]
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
        """Collective: until the next step, rank `to` needs no other to save these."""
        self.require_readable()
        self._kept = {}
        self._barrier(to)
        for value in values if self.peers.rank == to or self._service is None else ():
            vector = self.read(value)
            if self.peers.rank == to:
                self._kept[value.number] = vector
        self._barrier(to)


def sample_of(tensor: Tensor | None) -> list[float] | None:
    """Enough to tell one checkpoint from another, without reading all of a file that is mapped."""
    if tensor is None or not tensor.numel():
        return None
    positions = torch.arange(0, tensor.numel(), tensor.numel() // 61 + 1, device=tensor.device)
    return tensor.detach().take(positions).tolist()


def _as_many_as_fit(values: Iterable["StateValue"], room: int) -> Iterator["StateValue"]:
    for value in values:
        if (room := room - value.like.nbytes) < 0:
            return
        yield value


class StateValue(ShardedValue):
    """Every rank must make the same ones in the same order, and then give each its piece."""

    shards: StateShards
    pieces: Sequence[Piece] = ()
    # All of it, once it is no longer in these pieces. That tensor may later be sharded in its turn.
    plain: Tensor | None = None

    def __init__(
        self,
        shards: StateShards,
        name: str,
        like: Tensor,
        device: torch.device,
        parameter: Tensor,
        origin: object = None,
    ) -> None:
        super().__init__(shards, name, like, device)
        self.parameter_id = id(parameter)
        # Ranks that have made other values, or from another `origin`, share no later number.
        self.number = shards.last_number = digest((shards.last_number, name, origin))
        shards.values[self.number] = self

    @property
    def is_in_shards(self) -> bool:
        return self.plain is None

    def keep_piece(self, piece: Tensor | None, pieces: Sequence[Piece]) -> None:
        """`piece` is this rank's. None stands for zeros."""
        if piece is None:
            length = self.shards.own_piece(pieces).length
            with torch.inference_mode(False):
                piece = torch.zeros(length, dtype=self.like.dtype, device=self.device)
        self.pieces, self.shards.pieces[self.number] = pieces, flat(piece)

    def keep_whole(self, tensor: Tensor) -> None:
        self.plain = tensor
        self.shards.values.pop(self.number, None)

    def own_piece(self) -> tuple[int, Tensor]:
        return self.shards.own_piece(self.pieces).start, self.shards.pieces[self.number]

    def require(self, vector: Tensor | None) -> Tensor:
        if vector is None:
            raise TrainingError(
                f"{self.name} is not in every rank's optimizer, so some of it is missing. To keep "
                "old state on one rank, clone() it."
            )
        return vector

    def shaped(self, vector: Tensor, device: torch.device | None = None) -> Tensor:
        with torch.inference_mode(False):  # not a view, which torch.save would record as one
            return vector.to(device or self.device).as_strided_(self.like.shape, self.like.stride())

    def read(self, device: torch.device | None = None) -> Tensor:
        if self.plain is None:
            return self.shaped(self.shards.read(self), device)
        return whole(self.plain)

    def write(self, tensor: Tensor) -> None:
        if self.plain is None:
            super().write(tensor)
        elif tensor is not self.plain:
            self.plain.copy_(tensor)

    def lend(self) -> Tensor:
        if isinstance(self.plain, ShardedTensor):
            return self.plain.sharded_value.lend()
        return super().lend() if self.plain is None else self.plain

    def blocks(self) -> list[checkpoint.Block] | None:
        if self.plain is not None or not self.like.numel():
            return None
        self.shards.require_readable()
        return checkpoint.blocks_of(self.like, *self.own_piece())
