"""Averages the gradients of one plan, and keeps `.grad` behaving as it does under DDP.

The native table sends each gradient and puts the result in its place: a ShardedGrad, or a view of
the bucket in which a collective library averaged it. This file handles what the table finds
irregular, which is mostly a gradient that the script has another reference to. Such a tensor
receives the average if DDP would have written it there, and keeps its value if DDP would not.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fastdp import _C, torch_compat
from fastdp.parallel.gradients.sharded_grad import ShardedGrad, is_consumed, whole
from fastdp.parallel.gradients.shards import CONSUMED, GradientShards, ShardedValue, read_average
from fastdp.parallel.plan.aliases import release_arena
from fastdp.parallel.plan.layout import Layout
from fastdp.parallel.plan.parameters import ParameterInfo


def _new_table(layout: Layout, begin: Callable[[], bool | None]) -> _C.ParameterTable:
    parameters = layout.parameters

    def what_to_send(index: int) -> Tensor | None:
        grad = parameters[index].parameter.grad
        if isinstance(grad, ShardedGrad):
            return grad.sharded_value.addend
        return grad if grad is None or grad.is_sparse else parameters[index].conform(grad)

    calls = _C.TorchCalls(
        plain_tensor_type=Tensor,
        tensor_use_count=torch_compat.tensor_use_count,
        storage_handle=torch_compat.storage_handle,
        storage_use_count=torch_compat.storage_use_count,
        will_backward_run=torch_compat.will_backward_run,
        current_stream=layout.stream,
    )
    probe = torch.zeros(1, device="cpu")
    probe.grad = torch.zeros(1, device="cpu")
    tensors = [info.parameter for info in parameters]
    return _C.ParameterTable(layout.engine, tensors, calls, probe, begin, what_to_send)


class Reducer:
    def __init__(self, layout: Layout, begin: Callable[[], bool | None]) -> None:
        """`begin` is called for the first gradient of a backward pass: see BackwardHooks."""
        self.layout = layout
        self.table = _new_table(layout, begin)
        self.shards = GradientShards(layout)
        self._values: dict[int, ShardedValue] = {}
        # Plain tensors in the `.grad` of sharded parameters, that hold the average.
        self._averaged_in_place: dict[int, Tensor] = {}
        # During a reduction: gathered copies that must follow it, since the script refers to them.
        self._followers: dict[int, Tensor] = {}
        # A view that the script has kept must be moved out of the bucket, which older torch cannot.
        has_views = torch_compat.CAN_MOVE_STORAGE
        has_views &= layout.backend.compression == _C.Compression.NONE
        self._buckets = layout.transport.averages if layout.transport and has_views else None
        if self._buckets is not None:
            layout.engine.leave_averages_in_place()
        for info in layout.averaged:
            self._renew_result(info)
            if layout.backend.options.overlap == "update":
                marker = ShardedGrad.make(ShardedValue(self.shards, info, CONSUMED))
                self.table.set_consumed(info.index, marker)

    def _renew_result(self, info: ParameterInfo) -> None:
        """Leaves the old one to whoever still refers to it."""
        if info.sharded:
            if info.index in self._values:
                self._values[info.index].expire()
            self._values[info.index] = ShardedValue(self.shards, info)
            self.table.set_result(info.index, ShardedGrad.make(self._values[info.index]))
        elif self._buckets is not None:
            start = self.layout.bucket_of(info).gradient_offset
            self.table.set_result(info.index, self.layout.tensor_in(self._buckets, start, info))

    def _own_value(self, index: int, grad: Tensor | None) -> ShardedValue | None:
        """The value behind `grad`, if that is the latest result for this very parameter."""
        value = self._values.get(index)
        return value if isinstance(grad, ShardedGrad) and grad.sharded_value is value else None

    def begin(self, overlap: _C.Overlap, step: _C.Step) -> None:
        """`step` is the update that runs during backward, if any."""
        self.layout.ranks.note_exchange()
        irregular = set(self.table.find_irregular())
        self._averaged_in_place.clear()
        carried = [
            index
            for index in sorted(irregular | self.shards.touched)
            if self._prepare(self.layout.parameters[index], index in irregular)
        ]
        self.table.begin_backward(overlap, carried, step)

    def _prepare(self, info: ParameterInfo, irregular: bool) -> bool:
        """Returns whether the new gradient is to be added to the shares of the last one."""
        index, parameter = info.index, info.parameter
        value = self._own_value(index, parameter.grad)
        # With create_graph=True autograd adds out of place, for which it needs a plain tensor.
        creates_graph = torch_compat.in_backward() and torch.is_grad_enabled()
        if value and not creates_graph and value.is_current():
            if value.whole_is_aliased() and value.whole is not None:
                self._followers[index] = value.whole
            value.whole, parameter.grad = None, self.table.result(index)
            return True
        if isinstance(parameter.grad, ShardedGrad) and not is_consumed(parameter.grad):
            parameter.grad = whole(parameter.grad)
        if info.sharded:
            value = self._values[index]
            # Under DDP this would be the same tensor as before, so its aliases go on following it.
            continues = value.whole is not None and parameter.grad is value.whole
            if irregular and not continues:
                self._renew_result(info)
            else:
                value.reset()
        elif self._buckets is not None:
            old = self.table.result(index)
            self._renew_result(info)
            if old.numel() and old.data_ptr() == self.table.result(index).data_ptr():
                torch_compat.move_storage(old)
        return False

    def finish(self, buffers: Tensor | None) -> None:
        """Rank 0's `buffers` replace the other ranks'."""
        layout, shards = self.layout, self.shards
        address, size = (0, 0) if buffers is None else (buffers.data_ptr(), buffers.nbytes)
        referenced, lacking = self.table.finish_backward(address, size)
        shards.reduction_ended()
        while shards.touched:
            self._values[shards.touched.pop()].reset()
        while self._followers:
            index, copy = self._followers.popitem()
            self._values[index].reset(read_average(layout, layout.parameters[index], copy))
        for index in referenced:
            self._write_average(layout.parameters[index])
        for index in lacking:
            info = layout.parameters[index]
            info.parameter.grad = read_average(layout, info)

    def _write_average(self, info: ParameterInfo) -> None:
        """Into the tensor that is still in `.grad`, since the script refers to it."""
        grad = info.parameter.grad
        assert grad is not None
        if self.layout.transport:
            read_average(self.layout, info, grad)
        if self.table.was_updated(info.index):
            info.parameter.grad = self.table.consumed(info.index)
        elif info.sharded:
            self._values[info.index].reset(grad)
            if grad.requires_grad:
                self._averaged_in_place[info.index] = grad
            else:
                info.parameter.grad = self.table.result(info.index)

    def assigned(self) -> list[ParameterInfo]:
        """The sharded parameters in whose `.grad` the script has put a tensor of its own.

        Such tensors may differ between the ranks, and each owner reads only its part, so they must
        be averaged first.
        """
        return [
            info
            for info in map(self.layout.parameters.__getitem__, self.table.find_assigned())
            if info.parameter.grad is not self._averaged_in_place.get(info.index)
            and not self._own_value(info.index, info.parameter.grad)
        ]

    def take_as_averaged(self) -> None:
        """For gradients that were averaged in some other way, such as by an earlier plan."""
        grads = {info.index: info.parameter.grad for info in self.layout.sharded}
        self._averaged_in_place = {i: grad for i, grad in grads.items() if grad is not None}

    def gradient_for_step(self, index: int) -> Tensor | None:
        """What the kernel must read for an irregular `.grad`. None stands for the shares."""
        info = self.layout.parameters[index]
        grad = info.parameter.grad
        assert grad is not None
        value = self._own_value(index, grad)
        return None if value and value.is_in_shards() else info.conform(whole(grad))

    def release(self) -> None:
        """Takes the gradients out of the transport's memory. Collective unless it is one-sided."""
        for info in self.layout.averaged:
            grad = info.parameter.grad
            if isinstance(grad, ShardedGrad):
                lost = grad.sharded_value.error and grad.sharded_value.whole is None
                info.parameter.grad = None if lost else whole(grad).to(info.parameter)
        if self._buckets is not None:
            irregular = self.table.find_irregular()
            unsharded = (info for info in self.layout.averaged if not info.sharded)
            views = ((info, self.table.result(info.index)) for info in unsharded)
            in_use = [v for i, v in views if i.index in irregular or i.parameter.grad is v]
            release_arena(self._buckets, in_use)
        for value in self._values.values():
            value.expire()
