"""Chooses the device and the transport."""

import functools
import weakref
from collections.abc import Sequence

import torch

from fastdp import _C, torch_compat
from fastdp.errors import FastdpError, InputError, TrainingError, UnavailableError
from fastdp.parallel.options import CODEC_BITS, Options
from fastdp.parallel.peers import Peers, log
from fastdp.parallel.peers.machines import ranks_per_machine
from fastdp.parallel.validation import first_on_any_rank

# What to try, in order, for each device type and value of `transport`.
_CANDIDATES = {
    ("cpu", "auto"): ("peer", "gloo"),
    ("cpu", "peer"): ("peer",),
    ("cpu", "gloo"): ("gloo",),
    ("cuda", "auto"): ("nccl",),
    ("cuda", "nccl"): ("nccl",),
    ("cuda", "peer"): ("peer", "nccl"),
}
_CASTS = {"bf16": _C.Compression.BFLOAT16, "fp16": _C.Compression.FLOAT16}
# Shared memory has no cost per bucket, and a small one is packed while it is still in the cache.
_SHARED_MEMORY_BUCKET_MB = 1
_COLLECTIVE_BUCKET_MB = 25
# On CPUs small transfers cost little more. A sharded gradient is held until its bucket leaves, and
# on a slow link backward hides all but the last two buckets.
_SMALL_GLOO_BUCKET_MB = 4


def native_device(device: torch.device, peers: Peers) -> _C.Device:
    return _C.cuda_device(device.index, peers.native()) if device.type == "cuda" else _C.CpuDevice()


class _Link:
    """A device and, once needed, a communicator."""

    def __init__(self, peers: Peers, device: torch.device) -> None:
        self.peers = peers
        self.device = native_device(device, peers)

    @functools.cached_property
    def communicator(self) -> _C.Communicator:
        return self.peers.communicator(self.device)

    def is_healthy(self) -> bool:
        try:
            self.device.check()
        except FastdpError:
            return False
        return True


_gpu_links: weakref.WeakValueDictionary[object, _Link] = weakref.WeakValueDictionary()


def _new_gpu_link(peers: Peers, device: torch.device) -> _Link:
    """Collective. A driver may be too old, or the build lack a card, on only some machines."""
    _release_cached_memory(device)
    problem = None
    try:
        link = _Link(peers, device)
    except TrainingError as error:
        problem = f"fastdp's kernels cannot run on {device}: {error}"
    if problem := first_on_any_rank(problem, peers):
        raise UnavailableError(problem)
    return link


def _release_cached_memory(device: torch.device) -> None:
    """NCCL, CUDA IPC and our reports need memory from the driver, and torch may hold all of it."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.empty_cache()


def _link(peers: Peers, device: torch.device, purpose: str) -> _Link:
    """Engines on one group share a side stream and a communicator: two could deadlock a GPU."""
    if device.type != "cuda":
        return _Link(peers, device)
    key = id(peers.group), device, peers.timeout, purpose  # the watchdog has one deadline
    link = _gpu_links.get(key)
    # The garbage collector may have dropped it on some ranks only.
    if not all(peers.all_gather_bytes(b"1" if link and link.is_healthy() else b"")):
        link = _gpu_links[key] = _new_gpu_link(peers, device)
    assert link is not None
    return link


class Backend:
    """What outlasts a change of plan: the device, and which transport is in use."""

    def __init__(
        self, peers: Peers, device: torch.device, options: Options, purpose: str = ""
    ) -> None:
        """Collective. One with a `purpose` does not queue behind the others' transfers."""
        if (device.type, options.transport) not in _CANDIDATES:
            usable = [name for kind, name in _CANDIDATES if kind == device.type]
            raise InputError(
                f"transport={options.transport!r} cannot serve a model on {device}. "
                f"Pass one of: {', '.join(map(repr, usable))}."
            )
        self.peers = peers
        self.device = device
        self.stream = torch_compat.stream_getter(device)
        self._bucket_cap_mb = options.bucket_cap_mb
        self._likes_small_buckets = options.shards or options.compress in CODEC_BITS
        self._link = _link(peers, device, purpose)
        self.native_device = self._link.device
        self.transport, *self._fallbacks = (
            _CANDIDATES[device.type, options.transport] if peers.size > 1 else ("none",)
        )
        self._first_choice = self.transport
        self._reason = (
            "as asked" if options.transport != "auto" else f"the default on {device.type}"
        )

    @property
    def in_shared_memory(self) -> bool:
        return self.device.type == "cpu" and self.transport == "peer"

    @property
    def bucket_cap_bytes(self) -> int:
        default = _SHARED_MEMORY_BUCKET_MB if self.in_shared_memory else _COLLECTIVE_BUCKET_MB
        if self._likes_small_buckets and self.transport == "gloo":
            default = _SMALL_GLOO_BUCKET_MB
        return min(int((self._bucket_cap_mb or default) * 2**20), 2**62)

    def follow_torch_threads(self) -> None:
        if isinstance(self.native_device, _C.CpuDevice):
            self.native_device.set_threads(torch.get_num_threads())

    def connect(
        self, specs: Sequence[_C.ParameterSpec], compress: str | None = None
    ) -> tuple[_C.Plan, _C.Transport]:
        """Collective: lays the parameters out in buckets, on the first transport that starts."""
        self.follow_torch_threads()
        cast = _CASTS.get(compress or "", _C.Compression.NONE)
        bits = CODEC_BITS.get(compress or "", 0)
        per_machine = ranks_per_machine(self.peers) if bits else 1
        if self.peers.size > 1:
            _release_cached_memory(self.device)
        while True:
            layout = _C.Plan(specs, self.peers.size, self.bucket_cap_bytes, cast, bits)
            layout.ranks_per_machine = per_machine
            try:
                return layout, self._transport_for(layout)
            except UnavailableError as error:
                self._fall_back(error)

    def new_engine(
        self, specs: Sequence[_C.ParameterSpec] = (), compress: str | None = None
    ) -> _C.Engine:
        """Collective: one that shards nothing, for work beside the gradients'."""
        layout, transport = self.connect(specs, compress)
        return _C.Engine(layout, self.native_device, transport, self.peers.rank, 0)

    def _transport_for(self, layout: _C.Plan) -> _C.Transport:
        device = self.native_device
        if self.transport != "peer":
            communicator = self._link.communicator
            allocate = self._allocate_on_gpu if self.device.type == "cuda" else None
            return _C.collective_transport(device, layout, self.peers.rank, communicator, allocate)
        if isinstance(device, _C.CpuDevice):
            return _C.shared_memory_transport(device, layout, self.peers.native())
        return _C.cuda_peer_transport(device, layout, self.peers.native(), self._allocate_on_gpu)

    def _allocate_on_gpu(self, size: int) -> torch.Tensor:
        """From torch's allocator, which empties its cache if it must, and counts the memory."""
        with torch.inference_mode(False):
            memory = torch.empty(size, dtype=torch.uint8, device=self.device)
        # Work on the block's last use may still be queued, and the engine has a stream of its own.
        torch.cuda.current_stream(self.device).synchronize()
        return memory

    def _fall_back(self, error: UnavailableError) -> None:
        if not self._fallbacks:
            advice = " Pass transport='auto' to fall back." if self.transport == "peer" else ""
            raise UnavailableError(
                f"the {self.transport} transport cannot start: {error}.{advice}"
            ) from None
        self._reason = f"{self.transport} cannot start: {error}"
        self.transport = self._fallbacks.pop(0)

    def announce(self, shards: bool) -> None:
        if self.peers.rank == 0 and self.peers.size > 1:
            (log.info if self.transport == self._first_choice else log.warning)(
                "%d ranks, transport %s (%s), shard=%s",
                *(self.peers.size, self.transport, self._reason, shards),
            )
