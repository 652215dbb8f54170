"""Decides what to do when a weight differs between the ranks.

A script such as SAM adds something to each weight and takes it off again, which leaves another
rounding error on each rank. That is healed with rank 0's copy. Any larger difference is an error.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdp import _C, torch_compat
from fastdp.errors import TrainingError
from fastdp.parallel.plan.layout import Layout
from fastdp.tensors import NATIVE_DTYPES

# On a GPU, the first few steps wait for the comparison, to see if the script is like that.
_FIRST_STEPS = 3
_CHECKSUM_PERIOD = 16


class ReplicaCheck:
    """Healing needs the host, and a GPU's host waits for the comparison only if it has a reason."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._steps = 0
        self._has_healed = False
        self._suspicious_until = 0
        self._versions: dict[int, tuple[int, int]] = {}  # by optimizer

    @property
    def compares_all(self) -> bool:
        """The same on every rank."""
        return self._has_healed or self._steps < (_FIRST_STEPS if self._on_gpu else 1)

    def host_waits(self, optimizer: int, parameters: Sequence[Tensor]) -> bool:
        """`parameters` are those that the kernel is about to update."""
        if not self._on_gpu:
            return True
        count, versions = self._versions.get(optimizer, (-1, 0))
        if count == len(parameters) and versions != _version_sum(parameters):
            self._suspicious_until = self._steps + _CHECKSUM_PERIOD  # the script writes to them
        return self.compares_all or self._steps < self._suspicious_until

    def step_done(self, optimizer: int, parameters: Sequence[Tensor]) -> None:
        self._steps += 1
        if self._on_gpu:
            self._versions[optimizer] = len(parameters), _version_sum(parameters)

    def heal(self, layout: Layout, unequal: Sequence[int]) -> None:
        """Collective. Changes nothing if it raises."""
        infos = [layout.parameters[index] for index in unequal]
        firsts = [info.weight.clone() for info in infos]
        layout.broadcast(firsts)
        close = [_within_rounding(first, i.weight) for first, i in zip(firsts, infos, strict=True)]
        for rank, verdicts in enumerate(layout.ranks.all_gather(torch.stack(close))):
            if not verdicts.all():
                reason = _C.weights_differ(infos[verdicts.tolist().index(False)].name, 0, rank)
                layout.engine.fail(reason)
                raise TrainingError(reason)
        torch_compat.foreach_copy_([info.weight for info in infos], firsts)
        self._has_healed = True


def _version_sum(parameters: Sequence[Tensor]) -> int:
    return sum(map(torch_compat.version_of, parameters))


def _within_rounding(first: Tensor, ours: Tensor) -> Tensor:
    same = (first == ours) | (first.isnan() & ours.isnan())
    if first.dtype not in NATIVE_DTYPES:
        return same.all()
    size = first.float().abs().clamp(min=_C.ROUNDING_FLOOR)
    limit = _C.rounding_tolerance(NATIVE_DTYPES[first.dtype]) * size
    return (same | (((first.float() - ours).abs() <= limit) & first.isfinite())).all()
