"""A plan in which each rank keeps only its piece of a gradient's mean.

The native table frees each gradient once it is packed, and puts a ShardedTensor in its place. This
file handles what the table finds irregular, which is mostly a gradient that the script refers to.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp import _C, torch_compat
from fastdp.parallel.backend import Backend
from fastdp.parallel.options import Options
from fastdp.parallel.parameters import ParameterInfo
from fastdp.parallel.plan import Plan, what_to_send
from fastdp.parallel.sharding import shortcuts
from fastdp.parallel.sharding.gradients import (
    CONSUMED,
    GradientShards,
    GradientValue,
    is_consumed,
)
from fastdp.parallel.sharding.pending import PendingWeights
from fastdp.parallel.sharding.state import Piece
from fastdp.parallel.sharding.tensor import ShardedTensor, whole
from fastdp.tensors import norms_of


class Split(NamedTuple):
    """How a parameter is sharded. By default, by element."""

    # For one that must have a single owner: its optimizer's number, and the work of its step.
    optimizer: int = -1
    cost: float = 0


def _what_to_send(info: ParameterInfo) -> Tensor | None:
    value = getattr(info.parameter.grad, "whole_value", None)
    is_its_own = isinstance(value, GradientValue) and value.info() is info
    return value.take_addend() if value and is_its_own else what_to_send(info)


class ShardedPlan(Plan):
    table: _C.ShardedTable
    # A weight that the latest step had to wait for, despite overlap="forward".
    aliased_name: str | None = None

    def __init__(
        self,
        parameters: Sequence[ParameterInfo],
        splits: Mapping[int, Split],
        backend: Backend,
        options: Options,
        begin: Callable[[], bool | None],
    ) -> None:
        """`splits` has the parameters to shard, by index. The others are replicated."""
        self.splits = splits
        super().__init__(parameters, backend, options, begin)
        shortcuts.register()
        self.placements = self.layout.placements
        self.shards = GradientShards(self.engine, self._factors, backend.peers.size)
        self.values: dict[int, GradientValue] = {}
        for index in splits:
            self._renew_result(parameters[index])
            if options.overlap == "update":
                marker = GradientValue(self.shards, parameters[index], 0, CONSUMED)
                self.table.set_consumed(index, ShardedTensor.of(marker))
        # In a CPU's shared memory the ranks copy the weights themselves, so nothing can be hidden.
        defers = options.overlap == "forward" and splits and not backend.in_shared_memory
        self.pending = (
            PendingWeights(self, backend.stream)
            if defers and torch_compat.make_reads_raise
            else None
        )

    def _specs(self) -> list[_C.ParameterSpec]:
        return [
            info.spec(_C.Role.SHARDED, *split) if (split := self.splits.get(i)) else info.spec()
            for i, info in enumerate(self.parameters)
        ]

    def _start(self, begin: Callable[[], bool | None]) -> tuple[_C.Engine, _C.ShardedTable]:
        with torch.inference_mode(False):
            self._factors = torch.ones(
                len(self.parameters), dtype=torch.float32, device=self.backend.device
            )
            probe = torch.zeros(1, device="cpu")
            probe.grad = torch.zeros(1, device="cpu")
        engine = self._new_engine(self._factors.data_ptr())
        return engine, _C.ShardedTable(engine, *self._table_arguments(begin, _what_to_send), probe)

    def pieces(self, index: int) -> tuple[Piece, ...]:
        pieces = self.placements[index].pieces
        return tuple(Piece(p.owner, p.in_parameter, p.count) for p in pieces if p.count)

    def _renew_result(self, info: ParameterInfo) -> None:
        """Makes a new `.grad`, so that references to the old one do not see the next gradient."""
        if old := self.values.get(info.index):
            old.expire()
        rank = self.backend.peers.rank
        start = next((p.start for p in self.pieces(info.index) if p.owner == rank), 0)
        value = self.values[info.index] = GradientValue(self.shards, info, start)
        self.table.set_result(info.index, ShardedTensor.of(value))

    def own_value(self, index: int) -> GradientValue | None:
        """The value behind `.grad`, if that is the latest result for this very parameter."""
        value = self.values[index]
        grad = self.parameters[index].parameter.grad
        return value if getattr(grad, "whole_value", None) is value else None

    def begin_reduction(self, overlap: _C.Overlap, step: _C.Step) -> None:
        """`step` is the update that runs during backward, if any."""
        self.shards.before_change()
        irregular = sorted({*self.table.find_irregular(), *self.shards.touched})
        self.table.begin_backward(overlap, list(filter(self._is_carried, irregular)), step)

    def _is_carried(self, index: int) -> bool:
        """Readies `.grad`. Returns whether the new gradient is to be added to the last mean."""
        info, value = self.parameters[index], self.own_value(index)
        parameter = info.parameter
        # With create_graph=True autograd adds out of place, for which it needs a plain tensor.
        if value and not (torch_compat.in_backward() and torch.is_grad_enabled()):
            parameter.grad = self.table.result(index)
            return value.has_pieces
        if isinstance(parameter.grad, ShardedTensor) and not is_consumed(parameter.grad):
            parameter.grad = whole(parameter.grad)
        self._renew_result(info)
        self.shards.touched.discard(index)
        return False

    def finish_reduction(self) -> None:
        super().finish_reduction()
        self.shards.reduction_ended()
        while self.shards.touched:
            self.values[self.shards.touched.pop()].reset()
        # Under DDP, a tensor that the script refers to would get the mean and stay in `.grad`.
        for index in self.table.release_rest():
            parameter = self.parameters[index].parameter
            assert parameter.grad is not None
            parameter.grad.data.copy_(self.values[index].read())
            if self.table.was_updated(index):
                parameter.grad = self.table.consumed(index)

    def gradient_for_step(self, index: int) -> Tensor | None:
        """What the kernel must read for an irregular `.grad`. None stands for the shards."""
        info, value = self.parameters[index], self.own_value(index)
        assert info.parameter.grad is not None
        return None if value and value.is_in_shards else info.conform(whole(info.parameter.grad))

    def weight_norms(self, parameters: Sequence[Tensor]) -> Tensor:
        """Collective. Each rank sums only its own pieces."""
        indices = tuple(self.by_id[id(parameter)].index for parameter in parameters)
        norms = self.shards.weight_norms()
        if rest := tuple(index for index in indices if index not in self.splits):
            weights = [self.parameters[index].parameter.data for index in rest]
            norms[self.shards.indices(rest)] = norms_of(weights)
        return norms[self.shards.indices(indices)]

    def wait_for_weights(self) -> None:
        if self.pending:
            self.pending.wait_for_all()

    def gather_gradients(self) -> None:
        """Collective: makes every `.grad` plain. Only some ranks may have cleared theirs."""
        values = {index: self.own_value(index) for index in self.splits}
        ours = [index for index, value in values.items() if value and value.has_pieces]
        for index in sorted(set().union(*self.backend.peers.all_gather_json(ours))):
            if index not in ours:
                self.values[index].reset()
            self.values[index].keep_whole(self.values[index].read())

    def release(self) -> None:
        """A gradient that is still sharded is lost."""
        if self.pending:
            self.pending.give_up()
        for value in self.values.values():
            value.expire()
        for info in self.averaged:
            if isinstance(grad := info.parameter.grad, ShardedTensor):
                is_lost = getattr(grad.sharded_value, "has_pieces", False)
                info.parameter.grad = None if is_lost else whole(grad).to(info.parameter)
        self.pending = None
        del self.shards.engine  # a gradient that the script keeps must not keep its memory
        super().release()
