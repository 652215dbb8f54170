"""Uneven inputs: a rank that has run out sends zeros until the others have too, as under DDP.

That rank no longer runs the script, so it cannot know of the others' clipping, schedules or skipped
steps. Therefore nothing is sharded from the moment that one rank joins until all have. Then every
rank takes the weights, buffers and optimizer state of one that joined last.
"""

import functools
import io
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.join import JoinHook

from fastdp.errors import InputError
from fastdp.parallel.coordinator import Coordinator
from fastdp.parallel.gradients.shards import read_average
from fastdp.parallel.optim.optimizer import parameters_of
from fastdp.parallel.peers import Peers
from fastdp.parallel.plan.broadcast import overwrite_through
from fastdp.parallel.plan.parameters import shared_buffers, shared_parameters


class UnevenInputs(JoinHook):
    def __init__(self, coordinator: Coordinator, divide_by_initial_world_size: bool) -> None:
        if coordinator.averager:
            raise InputError(
                "join() cannot be used with averaging. Give every rank the same number of batches, "
                "as DistributedSampler does."
            )
        self._coordinator = coordinator
        self._ranks = coordinator.ranks
        if coordinator.buffers:
            coordinator.buffers.forget_snapshot()
        self._divides_by_all = divide_by_initial_world_size
        self.has_ended = False

    def before_forward(self, synchronises: bool) -> None:
        """On a rank that still has inputs."""
        self._meet(True, synchronises)

    def main_hook(self) -> None:
        """On a rank that has run out, once for each forward pass of the others."""
        coordinator = self._coordinator
        if self._meet(False, False):
            parameters = [info.parameter for info in coordinator.layout.averaged]
            # As under DDP they stay: a joined ZeroRedundancyOptimizer goes on reading them.
            grads = [parameter.grad for parameter in parameters]
            for parameter in parameters:
                parameter.grad = None
            coordinator.average_now()
            for parameter, grad in zip(parameters, grads, strict=True):
                parameter.grad = grad

    def _meet(self, is_active: bool, synchronises: bool) -> bool:
        """Collective. Returns whether a reduction follows."""
        coordinator = self._coordinator
        flags = torch.stack(self._ranks.all_gather(torch.tensor([is_active, synchronises]).int()))
        active = flags[:, 0].nonzero().flatten().tolist()
        reduces = bool(flags[:, 1].any())
        if len(active) < self._ranks.size and not coordinator.is_uneven:
            self._stop_sharding()
        coordinator.gradient_scale = 1 if self._divides_by_all else self._ranks.size / len(active)
        if buffers := coordinator.buffers:
            buffers.is_enabled = False  # since rank 0 may be one that has run out
            if buffers.is_due:
                self._broadcast(shared_buffers(coordinator.module).values(), active[-1])
            buffers.is_due = reduces
        return reduces

    def _stop_sharding(self) -> None:
        coordinator, layout = self._coordinator, self._coordinator.layout
        if layout.sharded:
            coordinator.planner.notices.unsharded_in_join()
            # Only some ranks may have cleared their gradients, and all must help to gather them.
            for bucket in layout.buckets:
                read_average(layout, layout.parameters[bucket.parameters[0]])
        coordinator.planner.allow_sharding(False)
        coordinator.is_uneven = True

    def post_hook(self, is_last_joiner: bool) -> None:
        coordinator, self.has_ended = self._coordinator, True
        ours = torch.tensor([is_last_joiner, len(coordinator.first_stepped_in_join)])
        flags = self._ranks.all_gather(ours)
        source = max(rank for rank, flag in enumerate(flags) if flag[0])
        coordinator.first_stepped_in_join.clear()
        catch_up = functools.partial(_broadcast_optimizer, self._ranks, coordinator.module, source)
        coordinator.before_adoption = [catch_up] * int(flags[source][1])
        if coordinator.buffers:
            self._broadcast(shared_buffers(coordinator.module).values(), source)
        if not coordinator.is_uneven:
            return
        self._broadcast(shared_parameters(coordinator.module).values(), source)
        for adopted in coordinator.optimizers:
            catch_up(adopted.optimizer)
        for info in coordinator.layout.averaged:  # those of the ranks that ran out are old
            info.parameter.grad = None
        coordinator.is_uneven, coordinator.gradient_scale = False, 1
        coordinator.planner.allow_sharding(True)

    def _broadcast(self, tensors: Iterable[Tensor], source: int) -> None:
        overwrite_through(tensors, lambda packed: self._ranks.broadcast(packed, source))


def _broadcast_optimizer(
    ranks: Peers, module: nn.Module, source: int, optimizer: torch.optim.Optimizer
) -> None:
    """DDP leaves the early ranks' state behind, so that their weights drift apart later."""
    in_model = set(shared_parameters(module).values())
    shared = [p for p in parameters_of(optimizer) if p in in_model]
    saved = io.BytesIO()
    if ranks.rank == source:
        entries = [optimizer.state.get(p) for p in shared]
        groups = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
        torch.save((entries, groups), saved)
    size = int(ranks.all_gather(torch.tensor([saved.tell()]))[source])
    data = bytearray(saved.getvalue().ljust(size))
    ranks.broadcast(torch.frombuffer(data, dtype=torch.uint8), source)
    if ranks.rank == source:
        return

    def onto_our_gpu(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=shared[0].device)

    entries, groups = torch.load(io.BytesIO(data), onto_our_gpu, weights_only=False)
    for parameter, entry in zip(shared, entries, strict=True):
        optimizer.state.pop(parameter, None)
        if entry is not None:
            optimizer.state[parameter] = entry
    for group, settings in zip(optimizer.param_groups, groups, strict=True):
        group.update(settings)
