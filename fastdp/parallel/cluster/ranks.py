"""The collectives that fastdp uses to set up. Training steps go through the transport instead."""

import copy
import pickle
import secrets
import weakref
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fastdp import _C, torch_compat
from fastdp.errors import InputError
from fastdp.parallel.cluster.torchrun import rank_and_size, start_default_group
from fastdp.parallel.cluster.waiting import Waiter, collective_error, log

T = TypeVar("T")

_exchanges: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()


def exchanges_begun(group: dist.ProcessGroup) -> int:
    """By all of this process's models. A rank whose count is higher is waiting for this one."""
    return _exchanges.get(group, 0)


class Ranks:
    """The ranks of a process group, with collectives that have a deadline.

    Without a group it takes the default one, and starts that from torchrun's variables if needed.
    Without those it stands for this process alone. Making one is collective.
    """

    purpose = "fastdp's set-up"  # for error messages

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device, timeout: float):
        if group is None and not dist.is_initialized() and rank_and_size()[1] > 1:
            on_gpu = device.type == "cuda"
            start_default_group("nccl" if on_gpu else "gloo", timeout, device if on_gpu else None)
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise InputError(f"process_group is {group!r}. Pass a group that this rank is in.")
        self.group = group
        self.timeout = timeout
        self._on_cpu = device.type == "cpu"
        self.rank = group.rank() if group else 0
        self.size = group.size() if group else 1
        # The device that this group's back end takes tensors on.
        self._comm_device = torch.device("cpu")
        if group and "cpu:" not in dist.get_backend_config(group):
            self._comm_device = device if device.type == "cuda" else torch.device("cuda")
        self.waiter: Waiter | None = None
        if group and self.size > 1 and self._comm_device.type == "cpu":
            self.waiter = Waiter(self.private_store(), group, timeout)

    def private_store(self) -> dist.Store:
        """Collective: a part of the group's store that no other engine or restart has used."""
        assert self.group is not None
        name = self.all_gather(torch.tensor([secrets.randbits(63)], device="cpu"))[0].item()
        return dist.PrefixStore(f"fastdp/{name}/", torch_compat.store_of(self.group))

    def note_exchange(self) -> None:
        """Call where a forward or backward pass first needs the other ranks."""
        if self.group is not None:
            _exchanges[self.group] = exchanges_begun(self.group) + 1

    def alone(self) -> "Ranks":
        """A group of this rank only."""
        alone = copy.copy(self)
        alone.group, alone.rank, alone.size, alone.waiter = None, 0, 1, None
        return alone

    def native(self) -> _C.Group:
        # A GPU's host runs ahead, so where it is says nothing of what it has sent.
        on_wait = self.waiter.on_wait if self.waiter and self._on_cpu else float
        return _C.Group(
            self.rank, self.size, self.timeout, self.all_gather_bytes, log.warning, on_wait
        )

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor of this shape, on the CPU."""
        if self.size == 1:
            return [tensor.cpu()]
        ours = tensor.to(self._comm_device)
        parts = [torch.empty_like(ours) for _ in range(self.size)]
        self._wait(dist.all_gather(parts, ours, group=self.group, async_op=True))
        return [part.cpu() for part in parts]

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        lengths = [int(length) for length in self.all_gather(torch.tensor([len(data)]))]
        padded = bytearray(data.ljust(max(*lengths, 1)))
        parts = self.all_gather(torch.frombuffer(padded, dtype=torch.uint8))
        return [part[:n].numpy().tobytes() for part, n in zip(parts, lengths, strict=True)]

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's `value`, which must be picklable."""
        return [pickle.loads(part) for part in self.all_gather_bytes(pickle.dumps(value))]

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """From that rank of the group."""
        copied = tensor.to(self._comm_device)
        self._wait(dist.broadcast(copied, group=self.group, group_src=source, async_op=True))
        tensor.copy_(copied)

    def _wait(self, work: dist.Work | None) -> None:
        assert work is not None
        if self.waiter:
            return self.waiter.wait(work, self.group)
        try:
            work.wait(timedelta(seconds=self.timeout))
        except RuntimeError as error:
            raise collective_error(f"on rank {self.rank}, {self.purpose}", error) from error
