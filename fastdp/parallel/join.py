"""Uneven inputs: a rank that has run out sends zeros until the others have too, as under DDP.

Then every rank takes the weights, buffers, gradients and optimizer state of one that joined last.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import JoinHook

from fastdp import torch_compat
from fastdp.errors import InputError
from fastdp.parallel.broadcast import overwrite_through
from fastdp.parallel.coordinator import Coordinator
from fastdp.parallel.inheritance import inherit_optimizers
from fastdp.parallel.parameters import shared_buffers, shared_parameters


@functools.cache
def _give_join_a_deadline() -> None:
    """A rank that has run out waits inside torch, before any hook runs."""

    def wait(joinables: list[Any], work: Any) -> None:
        hooks = (vars(joinable).get("_uneven_inputs") for joinable in joinables)
        if hook := next(filter(None, hooks), None):
            hook.peers.wait(work)

    torch_compat.wait_in_join_with(wait)


class UnevenInputs(JoinHook):
    def __init__(self, coordinator: Coordinator, divides_by_all: bool, syncs_buffers: bool) -> None:
        if coordinator.options.averaging:
            raise InputError(
                "join() cannot be used with averaging. Give every rank the same number of batches, "
                "as DistributedSampler does."
            )
        _give_join_a_deadline()
        self.peers = coordinator.peers
        self.has_ended = False
        self._coordinator = coordinator
        self._divides_by_all = divides_by_all
        self._syncs_buffers = syncs_buffers

    def before_forward(self, synchronises: bool, wants_buffers: bool) -> None:
        """On a rank that still has inputs."""
        self._meet(True, synchronises, wants_buffers)

    def main_hook(self) -> None:
        """On a rank that has run out, once for each forward pass of the others."""
        if self._meet(False, False, False):
            parameters = shared_parameters(self._coordinator.module).values()
            # As under DDP they stay: a joined ZeroRedundancyOptimizer goes on reading them.
            grads = [parameter.grad for parameter in parameters]
            for parameter in parameters:
                parameter.grad = None
            self._coordinator.average_now()
            for parameter, grad in zip(parameters, grads, strict=True):
                parameter.grad = grad

    def _meet(self, is_active: bool, synchronises: bool, wants_buffers: bool) -> bool:
        """Collective. Returns whether a reduction follows."""
        coordinator, peers = self._coordinator, self.peers
        coordinator.ask_who_has_run_out = None
        if peers.group is None:
            return synchronises
        on_gpu = "cpu:" not in dist.get_backend_config(peers.group)
        device = coordinator.device if on_gpu else "cpu"
        flags = torch.zeros(peers.size, 3, dtype=torch.int32, device=device)
        for flag, value in zip(
            flags[peers.rank], (is_active, synchronises, wants_buffers), strict=True
        ):
            flag.fill_(value)  # a copy from the host would wait for the GPU
        work = dist.all_reduce(flags, group=peers.group, async_op=True)
        assert work is not None
        # Another rank may want the buffers although this one, having evaluated alone, does not.
        has_buffers = wants_buffers or (self._syncs_buffers and coordinator.buffers is not None)
        needs_answer = has_buffers or not self._divides_by_all or coordinator.options.shards
        if is_active and on_gpu and not needs_answer:
            work.wait()  # only the stream does
            coordinator.ask_who_has_run_out = functools.partial(self._answer, work, flags)
            return synchronises
        return self._answer(work, flags)

    def _answer(self, work: dist.Work, flags: Tensor) -> bool:
        coordinator, size = self._coordinator, self.peers.size
        coordinator.ask_who_has_run_out = None
        self.peers.wait(work)
        flags = flags.cpu()
        active = flags[:, 0].nonzero().flatten().tolist()
        if len(active) < size:
            coordinator.go_on_unevenly(1 if self._divides_by_all else size / len(active))
        if flags[:, 2].any():  # not from rank 0, which may have run out
            self._broadcast(shared_buffers(coordinator.module).values(), active[-1])
        return bool(flags[:, 1].any())

    def post_hook(self, is_last_joiner: bool) -> None:
        coordinator, module, self.has_ended = self._coordinator, self._coordinator.module, True
        coordinator.ask_who_has_run_out = None
        are_last = self.peers.all_gather_json(is_last_joiner)
        source = max(rank for rank, is_last in enumerate(are_last) if is_last)
        if coordinator.buffers and self._syncs_buffers:
            self._broadcast(shared_buffers(module).values(), source)
            coordinator.buffers.is_broadcast_due = True
        if all(are_last):
            return
        parameters = list(shared_parameters(module).values())
        have_grads = self.peers.all_gather_json([p.grad is not None for p in parameters])[source]
        for parameter, has_grad in zip(parameters, have_grads, strict=True):
            if not has_grad or parameter.grad is None:
                parameter.grad = torch.empty_like(parameter) if has_grad else None
        self._broadcast([*parameters, *(p.grad for p in parameters if p.grad is not None)], source)
        inherit_optimizers(module, coordinator.optimizers, self.peers, source)
        coordinator.go_on_evenly()

    def _broadcast(self, tensors: Iterable[Tensor], source: int) -> None:
        overwrite_through(tensors, lambda packed: self.peers.broadcast(packed, source))
