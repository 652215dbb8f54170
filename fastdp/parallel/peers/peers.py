"""The ranks of a process group. Training steps go through the engine's transport instead."""

import hashlib
import json
import secrets
import weakref
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastdp import _C, torch_compat
from fastdp.errors import InputError, UnavailableError
from fastdp.launch.torchrun import rank_and_size, start_default_group
from fastdp.parallel.options import DEFAULT_TIMEOUT
from fastdp.parallel.peers import status
from fastdp.parallel.peers.gloo import GlooCommunicator
from fastdp.parallel.peers.private_group import ConnectError, private_gloo_group
from fastdp.parallel.peers.service import Service
from fastdp.parallel.peers.side_channel import Provider, SideChannel, log
from fastdp.parallel.peers.tree import neighbours_of
from fastdp.parallel.peers.waiting import Waiter, Work

_CONNECT_SECONDS = 30

_without_side_channel: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


class Peers:
    """Collectives that have a deadline and name the rank that is missing. Making one is collective.

    Without a group it takes the default one, and starts that from torchrun's variables if needed.
    Without those it stands for this process alone. A `timeout` of None is 30 minutes, or the
    group's own if that is longer.
    """

    def __init__(
        self, group: dist.ProcessGroup | None, device: torch.device, timeout: float | None
    ) -> None:
        if group is None and not dist.is_initialized() and rank_and_size()[1] > 1:
            gpu = device if device.type == "cuda" else None
            start_default_group("nccl" if gpu else "gloo", timeout or DEFAULT_TIMEOUT, gpu)
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise InputError(f"process_group is {group!r}. Pass a group that this rank is in.")
        if timeout is None:
            timeout = max(DEFAULT_TIMEOUT, torch_compat.timeout_of(group) if group else 0)
        self._set_up(group, device, timeout)
        if self.size > 1:
            self._start_side_channel()

    def _set_up(
        self, group: dist.ProcessGroup | None, device: torch.device, timeout: float
    ) -> None:
        self.group, self.timeout, self._device = group, timeout, device
        self.rank = group.rank() if group else 0
        self.size = group.size() if group else 1
        # The device that this group's back end takes tensors on.
        self._comm_device = torch.device("cpu")
        if group and "cpu:" not in dist.get_backend_config(group):
            self._comm_device = device if device.type == "cuda" else torch.device("cuda")
        on_gpu = "cuda" in (device.type, self._comm_device.type)
        self._waiter = Waiter(self.rank, self.size, timeout, on_gpu)
        self._services: weakref.WeakSet[Service] = weakref.WeakSet()

    def _start_side_channel(self) -> None:
        """Training can do without one, so this gives up soon, and only once for each group."""
        assert self.group is not None
        if self.group in _without_side_channel:
            return
        try:
            seconds = min(self.timeout, _CONNECT_SECONDS)
            gloo = self._private_gloo_group(seconds, neighbours_of(self.rank, self.size))
        except ConnectError as error:
            _without_side_channel.add(self.group)
            if self.rank == 0:
                log.warning(
                    "A rank that exits may be noticed only at fuse(timeout=), and errors may not "
                    "name it. %s",
                    error,
                )
            return
        channel = SideChannel(gloo, status.Progress(self.group), self._device, self.timeout)
        channel.start(user=self)
        self._waiter.channel = channel

    def _private_gloo_group(
        self, seconds: float, neighbours: Sequence[int] | None = None
    ) -> "dist.ProcessGroupGloo":
        store = self.private_store()
        return private_gloo_group(
            store, self.rank, self.size, seconds, self.all_gather_json, neighbours
        )

    @staticmethod
    def alone(device: torch.device, timeout: float = DEFAULT_TIMEOUT) -> "Peers":
        """A group of this rank only. Making it is local."""
        alone = Peers.__new__(Peers)
        alone._set_up(None, device, timeout)
        return alone

    def close(self) -> None:
        """Closes the services, and does not wait. The collectives still work, but name no rank.

        The side channel ends once no rank can ask its providers, and its communicators are dropped.
        """
        for service in list(self._services):
            service.close()
        if channel := self._waiter.channel:
            channel.users.discard(self)
        self._set_up(self.group, self._device, self.timeout)

    # Collectives

    def wait(self, work: Work | None) -> None:
        """For a collective that was started on `group` with `async_op=True`."""
        assert work is not None and self.group is not None
        self._waiter.wait(work, self.group)

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor of this shape, on the CPU."""
        if self.size == 1:
            return [tensor.cpu()]
        ours = tensor.to(self._comm_device)
        parts = [torch.empty_like(ours) for _ in range(self.size)]
        self.wait(dist.all_gather(parts, ours, group=self.group, async_op=True))
        return [part.cpu() for part in parts]

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        lengths = [int(n) for n in self.all_gather(torch.tensor([len(data)], device="cpu"))]
        padded = bytearray(data.ljust(max(*lengths, 1)))
        parts = self.all_gather(torch.frombuffer(padded, dtype=torch.uint8))
        return [part[:n].numpy().tobytes() for part, n in zip(parts, lengths, strict=True)]

    def all_gather_json(self, value: Any) -> list[Any]:
        return [json.loads(part) for part in self.all_gather_bytes(json.dumps(value).encode())]

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """From that rank of the group."""
        if self.size > 1:
            copied = tensor.to(self._comm_device)
            self.wait(dist.broadcast(copied, group=self.group, group_src=source, async_op=True))
            tensor.copy_(copied)

    def require_same(
        self, lines: Sequence[str], explain: Callable[[str, int, str], Exception]
    ) -> None:
        """Where the ranks' lines first differ, all raise `explain(rank 0's, rank, that rank's)`."""
        digest = bytearray(hashlib.sha256(json.dumps(list(lines)).encode()).digest())
        first, *others = self.all_gather(torch.frombuffer(digest, dtype=torch.uint8))
        if all(torch.equal(first, other) for other in others):
            return
        expected, *rest = self.all_gather_json(list(lines))
        for rank, found in enumerate(rest, 1):
            for pair in zip_longest(expected, found):
                if pair[0] != pair[1]:
                    ours, theirs = ("nothing more" if line is None else line for line in pair)
                    raise explain(ours, rank, theirs)

    def private_store(self) -> dist.Store:
        """Collective: a part of the group's store that no other model or restart has used."""
        assert self.group is not None
        name = self.all_gather(torch.tensor([secrets.randbits(63)], device="cpu"))[0].item()
        return dist.PrefixStore(f"fastdp/{name}/", torch_compat.store_of(self.group))

    def serve(self, provider: Provider | None, what: str) -> Service | None:
        """Collective. None on every rank if there is no side channel. `what` is for errors.

        `provider` runs on the side channel's thread, and must not block. It returns tensors, or
        None to be asked again. Those on the CPU are sent from where they are, so they must not
        change before the asker has them. It is kept until every rank has closed the service, so it
        must not refer to whatever holds the service.
        """
        if self._waiter.channel is None:
            return None
        service = Service(self._waiter.channel, provider, what)
        self._services.add(service)
        self.all_gather(torch.zeros(1, device="cpu"))  # no rank asks before all can answer
        return service

    # For the engine

    def note_exchange(self) -> None:
        """Call where a pass first needs every rank, so that none stays at exit while we wait."""
        if self.group is not None:
            status.note_exchange(self.group)

    def native(self) -> _C.Group:
        # A GPU's host runs ahead, so where it is says nothing of what it has sent.
        on_wait = self._waiter.on_wait if self._device.type == "cpu" else float
        return _C.Group(
            self.rank, self.size, self.timeout, self.all_gather_bytes, log.warning, on_wait
        )

    def communicator(self, native_device: _C.Device) -> _C.Communicator:
        """Collective. Lost ranks are noticed for as long as the caller keeps the result."""
        channel = self._waiter.channel
        if self._device.type == "cuda":
            options = torch_compat.nccl_config_of(self.group) if self.group else b""
            communicator = _C.nccl_communicator(native_device, self.native(), options)
            if channel:
                channel.watch(communicator, native_device)
            return communicator
        if self._comm_device.type != "cpu":
            raise UnavailableError("the process group has no CPU back end; start it with 'gloo'")
        gloo = GlooCommunicator(self._private_gloo_group(self.timeout), self._waiter)
        if channel:
            channel.users.add(gloo)
        return _C.Communicator(gloo)
