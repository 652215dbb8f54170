"""Replaces tensors with their means over the ranks, through the transport that gradients take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdp import _C
from fastdp.parallel.backend import Backend
from fastdp.tensors import conformed, is_dense

# A tensor, and one whose order of elements in memory is the same on every rank.
Operand = tuple[Tensor, Tensor]
# The numbers of the periods that end.
Purpose = tuple[int, ...]


class Allreduce:
    """Every call is collective, and the tensors' sizes must be the same on every rank."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._barrier = backend.new_engine()
        # For each purpose and compression, the sizes that it last averaged and an engine for them.
        self._engines: dict[tuple[Purpose, str | None], tuple[list[int], _C.Engine]] = {}

    def barrier(self, groups: Sequence[_C.Hyper], settings: Sequence[tuple[str, int]]) -> None:
        """Waits for the others as a step does, naming a rank that has died or has other settings.

        After it, the process group can be used without pairing up with the script's own calls.
        """
        self._barrier.step(_C.Step(0, groups, settings), self.backend.stream())
        if self.backend.device.type == "cuda":
            torch.cuda.current_stream(self.backend.device).synchronize()
            self.check()

    def check(self) -> None:
        """Local: raises what an earlier call failed with."""
        self._barrier.check()

    def fail(self, reason: str) -> None:
        for engine in (self._barrier, *(engine for _, engine in self._engines.values())):
            engine.fail(reason)

    def average(self, operands: Sequence[Operand], purpose: Purpose) -> None:
        """In place. Sums in fp32, or in the tensor's own type if that is wider."""
        narrow = []
        for tensor, order in operands:
            if tensor.itemsize > 4 or tensor.is_complex():
                tensor.copy_(
                    torch.stack(self.backend.peers.all_gather(tensor.contiguous())).mean(0)
                )
            elif tensor.numel():
                narrow.append((tensor, self._as_float32(tensor, order)))
        if narrow:
            self._average_float32([staged for _, staged in narrow], purpose)
        for tensor, staged in narrow:
            if staged is not tensor:
                tensor.copy_(staged)

    def average_changes(
        self, operands: Sequence[Operand], starts: Sequence[Tensor], purpose: Purpose, compress: str
    ) -> None:
        """In place. Only the change from each fp32 start, which all ranks share, is rounded."""
        changes = []
        for (tensor, order), start in zip(operands, starts, strict=True):
            change = (tensor - start).masked_fill_(tensor == start, 0)  # even from inf
            changes.append(self._as_float32(change, order))
        if changes:
            self._average_float32(changes, purpose, compress)
        for (tensor, _), start, change in zip(operands, starts, changes, strict=True):
            tensor.copy_(change.to(start.device).add_(start))

    def _as_float32(self, tensor: Tensor, order: Tensor) -> Tensor:
        device = self.backend.device
        if order.shape == tensor.shape and order.device == device and is_dense(order):
            return conformed(tensor, order, torch.float32)
        return tensor.to(device, torch.float32).contiguous()

    def _average_float32(
        self, tensors: list[Tensor], purpose: Purpose, compress: str | None = None
    ) -> None:
        """To the engine they are gradients that are not sharded, which it averages in place."""
        engine = self._engine([t.numel() for t in tensors], purpose, compress)
        self.backend.follow_torch_threads()
        engine.average([tensor.data_ptr() for tensor in tensors], self.backend.stream())

    def _engine(self, sizes: list[int], purpose: Purpose, compress: str | None) -> _C.Engine:
        key = purpose, compress
        if key not in self._engines or self._engines[key][0] != sizes:
            self._engines.pop(key, None)  # frees its memory first
            specs = [_C.ParameterSpec("", n, _C.DType.FLOAT32, _C.Role.REPLICATED) for n in sizes]
            self._engines[key] = sizes, self.backend.new_engine(specs, compress)
        return self._engines[key][1]

    def forget(self, number: int) -> None:
        """Frees the engines whose purpose has that number."""
        self._engines = {key: kept for key, kept in self._engines.items() if number not in key[0]}
