"""Chooses the device and the transport."""

import functools
import io
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fastdp import _C, torch_compat
from fastdp.errors import FastdpError, InputError, UnavailableError
from fastdp.parallel.options import Options
from fastdp.parallel.peers import Peers, log

# What to try, in order, for each device type and value of `transport`.
_CANDIDATES = {
    ("cpu", "auto"): ("peer", "gloo"),
    ("cpu", "peer"): ("peer",),
    ("cpu", "gloo"): ("gloo",),
    ("cuda", "auto"): ("nccl",),
    ("cuda", "nccl"): ("nccl",),
    ("cuda", "peer"): ("peer", "nccl"),
}
_COMPRESSIONS = {
    None: _C.Compression.NONE,
    "bf16": _C.Compression.BFLOAT16,
    "fp16": _C.Compression.FLOAT16,
}
# Shared memory has no cost per bucket, and a small one is packed while it is still in the cache.
_SHARED_MEMORY_BUCKET_MB = 1
_COLLECTIVE_BUCKET_MB = 25


class StateServer:
    """Named providers of nested tensors, over one service."""

    def __init__(self, ranks: Peers) -> None:
        providers: dict[str, Callable[..., Any]] = {}
        self.offer = providers.__setitem__

        def provide(request: list[Any]) -> list[torch.Tensor]:
            torch.save(providers[request[0]](*request[1:]), file := io.BytesIO())
            return [torch.frombuffer(file.getbuffer(), dtype=torch.uint8)]

        self.service = ranks.serve(provide, "optimizer state")

    def fetch(self, owner: int, *request: Any) -> Any:
        assert self.service is not None
        (data,) = self.service.fetch({owner: request})[owner]
        return torch.load(io.BytesIO(data.numpy().data), map_location="cpu", weights_only=True)

    def leave(self) -> None:
        assert self.service is not None
        self.service.close()


class _Link:
    """A device and, once needed, a communicator."""

    def __init__(self, ranks: Peers, device: torch.device) -> None:
        self.ranks = ranks
        self.on_gpu = device.type == "cuda"
        self.device = (
            _C.cuda_device(device.index, ranks.native()) if self.on_gpu else _C.CpuDevice()
        )

    @functools.cached_property
    def communicator(self) -> _C.Communicator:
        return self.ranks.communicator(self.device)

    def is_healthy(self) -> bool:
        try:
            self.device.check()
        except FastdpError:
            return False
        return True


_gpu_links: weakref.WeakValueDictionary[object, _Link] = weakref.WeakValueDictionary()


def _link(ranks: Peers, device: torch.device, purpose: str) -> _Link:
    """Engines on one group share a side stream and a communicator: two could deadlock a GPU."""
    if device.type != "cuda":
        return _Link(ranks, device)
    key = id(ranks.group), device, ranks.timeout, purpose  # the watchdog has one deadline
    link = _gpu_links.get(key)
    # The garbage collector may have dropped it on some ranks only.
    if not all(ranks.all_gather_bytes(b"1" if link and link.is_healthy() else b"")):
        link = _gpu_links[key] = _Link(ranks, device)
    assert link is not None
    return link


class Backend:
    """What outlasts a change of plan: the device, and which transport is in use."""

    def __init__(
        self, ranks: Peers, device: torch.device, options: Options, purpose: str = ""
    ) -> None:
        """One with a `purpose` does not queue behind the others' transfers."""
        if (device.type, options.transport) not in _CANDIDATES:
            usable = [name for kind, name in _CANDIDATES if kind == device.type]
            raise InputError(
                f"transport={options.transport!r} cannot serve a model on {device}. "
                f"Pass one of: {', '.join(map(repr, usable))}."
            )
        self.ranks = ranks
        self.device = device
        self.options = options
        self._link = _link(ranks, device, purpose)
        self.native_device = self._link.device
        self.transport, *self._fallbacks = (
            _CANDIDATES[device.type, options.transport] if ranks.size > 1 else ("none",)
        )
        self._reason = (
            "as asked" if options.transport != "auto" else f"the default on {device.type}"
        )
        self.stream = torch_compat.stream_getter(device)
        self._can_serve = True

    @property
    def in_shared_memory(self) -> bool:
        return self.device.type == "cpu" and self.transport == "peer"

    @property
    def shard(self) -> bool:
        """By default only in shared memory, where one rank can read the others' gradients."""
        by_default = self.in_shared_memory or self.options.overlap == "forward"
        wanted = by_default if self.options.shard is None else self.options.shard
        return bool(wanted) and self.ranks.size > 1

    @property
    def compression(self) -> _C.Compression:
        return _COMPRESSIONS[self.options.compress]

    @property
    def bucket_cap_bytes(self) -> int:
        default = _SHARED_MEMORY_BUCKET_MB if self.in_shared_memory else _COLLECTIVE_BUCKET_MB
        return min(int((self.options.bucket_cap_mb or default) * 2**20), 2**62)

    def follow_torch_threads(self) -> None:
        if isinstance(self.native_device, _C.CpuDevice):
            self.native_device.set_threads(torch.get_num_threads())

    def connect(self, plan: _C.Plan) -> _C.Transport | None:
        """Collective. After an UnavailableError, call `fall_back` and make a new plan."""
        device = self.native_device
        if self.transport == "none":
            return None
        if self.transport != "peer":
            return _C.collective_transport(device, plan, self.ranks.rank, self._link.communicator)
        if isinstance(device, _C.CpuDevice):
            return _C.shared_memory_transport(device, plan, self.ranks.native())
        return _C.cuda_peer_transport(device, plan, self.ranks.native())

    def new_server(self) -> StateServer | None:
        """Collective."""
        server = StateServer(self.ranks)
        if server.service is None and self._can_serve and self.ranks.rank == 0:
            log.warning(
                "One rank alone cannot read the sharded optimizer state. Call state_dict() or "
                "consolidate_state_dict() on every rank."
            )
        self._can_serve = server.service is not None
        return server if self._can_serve else None

    def fall_back(self, error: UnavailableError) -> None:
        if not self._fallbacks:
            advice = " Pass transport='auto' to fall back." if self.transport == "peer" else ""
            raise UnavailableError(
                f"the {self.transport} transport cannot start: {error}.{advice}"
            ) from None
        self._reason = f"{self.transport} cannot start: {error}"
        self.transport = self._fallbacks.pop(0)

    def announce(self) -> None:
        if self.ranks.rank != 0 or self.ranks.size == 1:
            return
        fell_back = self.transport != _CANDIDATES[self.device.type, self.options.transport][0]
        (log.warning if fell_back else log.info)(
            "%d ranks, transport %s (%s), shard=%s",
            *(self.ranks.size, self.transport, self._reason, self.shard),
        )
