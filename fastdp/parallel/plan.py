"""One plan in force: its buckets, its engine, and autograd's hooks into that engine."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fastdp import _C
from fastdp.parallel.backend import Backend
from fastdp.parallel.broadcast import overwrite_through
from fastdp.parallel.options import Options
from fastdp.parallel.parameters import ParameterInfo
from fastdp.tensors import TORCH_CALLS, bytes_of

_requires_grad = attrgetter("requires_grad")


def _gradient_accumulator(parameter: Tensor) -> Any:
    """Its hooks run after the script's own, survive freezing, and leave the Parameter untouched."""
    required = parameter.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
    parameter.requires_grad_(required)
    return node


class Plan:
    """Each backward pass replaces `.grad` with the mean, in place. Making one is collective."""

    def __init__(
        self,
        parameters: Sequence[ParameterInfo],
        backend: Backend,
        options: Options,
        begin: Callable[[], bool | None],
    ) -> None:
        """`begin` is called for the first gradient of a backward pass, and must not own this."""
        self.parameters = parameters
        self.backend = backend
        self.by_id = {id(info.parameter): info for info in parameters}
        self.averaged = [info for info in parameters if info.trainable]
        self._averaged = [info.parameter for info in self.averaged]
        self._frozen = [info.parameter for info in parameters if not info.trainable]
        self.layout, self.transport = backend.connect(self._specs(), options.compress)
        self.engine, self.table = self._start(begin)
        self._handles: list[Any] = []
        self.attach_hooks()
        if options.gradient_as_bucket_view:
            self._make_views(is_compressed=options.compress is not None)

    def _specs(self) -> list[_C.ParameterSpec]:
        return [info.spec() for info in self.parameters]

    def _start(self, begin: Callable[[], bool | None]) -> tuple[_C.Engine, _C.ParameterTable]:
        engine = self._new_engine(pending=0)
        return engine, _C.ParameterTable(engine, *self._table_arguments(begin, what_to_send))

    def _new_engine(self, pending: int) -> _C.Engine:
        backend = self.backend
        return _C.Engine(
            self.layout, backend.native_device, self.transport, backend.peers.rank, pending
        )

    def _table_arguments(
        self, begin: Callable[[], bool | None], convert: Callable[[ParameterInfo], Tensor | None]
    ) -> tuple[list[Tensor], list[Tensor | None], int, _C.TableCalls]:
        infos, device = self.parameters, self.backend.device
        calls = _C.TableCalls(
            TORCH_CALLS,
            self.backend.stream,
            begin,
            convert=lambda index: convert(infos[index]),
            allocate=lambda index: infos[index].empty(),
            multiply=torch.mul,
        )
        layouts = [info.like if info.is_plain else None for info in infos]
        gpu = device.index if device.type == "cuda" else -1
        return [info.parameter for info in infos], layouts, gpu, calls

    def attach_hooks(self) -> None:
        """Again after a change of a weight's dtype or device, which drops them even if undone."""
        self._detach_hooks()
        for info in self.averaged:
            node = _gradient_accumulator(info.parameter)
            self._handles.append(node.register_hook(self.table.make_hook(info.index, node)))

    def _detach_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _make_views(self, is_compressed: bool) -> None:
        """Of the buckets that a collective library averages in, or else of new memory."""
        arena, placements = self.transport.averages, self.layout.placements
        for bucket in self.layout.buckets:
            if bucket.sharded:
                continue
            infos = [self.parameters[index] for index in bucket.parameters]
            like = infos[0].like
            with torch.inference_mode(False):
                if arena is None or is_compressed or not bucket.count:
                    memory = torch.empty(bucket.count, dtype=like.dtype, device=self.backend.device)
                else:
                    place = arena.slice(bucket.gradient_offset, bucket.count * like.itemsize)
                    memory = bytes_of(place).view(like.dtype)
                for info in infos:
                    offset = placements[info.index].offset
                    view = memory.as_strided(info.like.shape, info.like.stride(), offset)
                    self.table.set_view(info.index, view)

    def any_unfrozen(self) -> bool:
        """Whether a parameter that was planned as frozen now requires a gradient."""
        return any(map(_requires_grad, self._frozen))

    def any_trainable(self) -> bool:
        return any(map(_requires_grad, self._averaged))

    def begin_reduction(self, overlap: _C.Overlap, step: _C.Step) -> None:
        self.table.begin_backward(overlap, [], step)

    def finish_reduction(self) -> None:
        for index, mean in self.table.finish_backward():
            parameter = self.parameters[index].parameter
            if parameter.grad is None:  # only other ranks have used it
                parameter.grad = mean
            else:
                parameter.grad.data.copy_(mean)

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Collective: rank 0's values replace the others', over the gradients' transport."""

        def broadcast(packed: Tensor) -> None:
            carried = packed.to(self.backend.device)
            layout = _C.BufferLayout([], carried.nbytes, -1)
            stream = self.backend.stream()
            self.engine.broadcast_buffers(carried.data_ptr(), carried.nbytes, layout, stream)
            packed.copy_(carried)

        overwrite_through(tensors, broadcast)

    def release(self) -> None:
        """Its memory goes with the last reference to it, or to a view of its buckets."""
        self._detach_hooks()


def what_to_send(info: ParameterInfo) -> Tensor | None:
    """For a `.grad` that is not as autograd makes them. The engine refuses a sparse one."""
    grad = info.parameter.grad
    return grad if grad is None or grad.is_sparse else info.conform(grad)
