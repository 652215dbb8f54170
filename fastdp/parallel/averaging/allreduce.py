"""Replaces tensors with their means over the ranks, through the transport that gradients take."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fastdp import _C
from fastdp.parallel.plan.backend import Backend
from fastdp.parallel.plan.layout import Layout
from fastdp.parallel.plan.parameters import ParameterInfo
from fastdp.tensors import conformed, flat, is_dense

# A tensor, and one whose order of elements in memory is the same on every rank.
Operand = tuple[Tensor, Tensor]

_WORDS_AT_ONCE = 1 << 20
_ODD_FACTOR = 0x2545F4914F6CDD1D


class Allreduce:
    """Every call is collective, and the tensors' sizes must be the same on every rank."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._barrier = Layout([], backend, may_shard=False).engine
        # For each purpose, the sizes that it last averaged and an engine for them.
        self._layouts: dict[object, tuple[list[int], Layout]] = {}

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
        for engine in (self._barrier, *(layout.engine for _, layout in self._layouts.values())):
            engine.fail(reason)

    def average(self, operands: Sequence[Operand], purpose: object) -> None:
        """In place. Sums in fp32, or in the tensor's own type if that is wider."""
        narrow = []
        for tensor, order in operands:
            if tensor.itemsize > 4 or tensor.is_complex():
                tensor.copy_(
                    torch.stack(self.backend.ranks.all_gather(tensor.contiguous())).mean(0)
                )
            elif tensor.numel():
                narrow.append((tensor, self._as_float32(tensor, order)))
        if narrow:
            self._average_float32([staged for _, staged in narrow], purpose)
        for tensor, staged in narrow:
            if staged is not tensor:
                tensor.copy_(staged)

    def _as_float32(self, tensor: Tensor, order: Tensor) -> Tensor:
        device = self.backend.device
        if order.shape == tensor.shape and order.device == device and is_dense(order):
            return conformed(tensor, order, torch.float32)
        return tensor.to(device, torch.float32).contiguous()

    def _average_float32(self, tensors: list[Tensor], purpose: object) -> None:
        """To the engine they are gradients that are not sharded, which it averages in place."""
        engine, stream = self._engine([t.numel() for t in tensors], purpose), self.backend.stream()
        self.backend.follow_torch_threads()
        engine.average([tensor.data_ptr() for tensor in tensors], stream)

    def _engine(self, sizes: list[int], purpose: object) -> _C.Engine:
        if purpose not in self._layouts or self._layouts[purpose][0] != sizes:
            self._layouts.pop(purpose, None)  # frees its memory first
            stand_ins = [torch.empty(size, dtype=torch.float32, device="meta") for size in sizes]
            infos = [ParameterInfo(i, "", t, True, True) for i, t in enumerate(stand_ins)]
            layout = Layout(infos, self.backend, may_shard=False, may_compress=False)
            self._layouts[purpose] = sizes, layout
        return self._layouts[purpose][1].engine


@functools.cache
def _factors(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2**63 - 1, (_WORDS_AT_ONCE,), generator=generator, device="cpu").to(device)


def fingerprints(tensors: Sequence[Tensor], device: torch.device) -> list[int]:
    """Sums of each tensor's words times random factors, taken where a GPU's weights lie.

    Words differ by less than 2^32 and the sums wrap at 2^64, so two tensors that differ get the
    same sum with a chance below 2^-31.
    """
    sums = torch.zeros(len(tensors), dtype=torch.int64, device=device)
    for total, tensor in zip(sums, tensors, strict=True):
        data = flat(tensor if is_dense(tensor) else tensor.contiguous()).to(device)
        word = {1: torch.int8, 2: torch.int16}.get(data.itemsize, torch.int32)
        for words in data.view(word).split(_WORDS_AT_ONCE):
            total.mul_(_ODD_FACTOR).add_((words * _factors(device)[: len(words)]).sum())
    return sums.tolist()
