"""One plan in force: the native engine, and where each parameter's weight lies."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fastdp import _C
from fastdp.errors import InputError, UnavailableError
from fastdp.parallel.plan.backend import Backend
from fastdp.parallel.plan.survey import Member
from fastdp.parallel.plan.weights import Weights
from fastdp.tensors import NATIVE_DTYPES, bytes_of, conformed, empty_as, is_dense


def is_plain(tensor: Tensor) -> bool:
    dispatch = type(tensor).__torch_dispatch__
    return tensor.layout == torch.strided and dispatch is Tensor.__torch_dispatch__


class Slot:
    """A parameter's place in the plan."""

    def __init__(self, index: int, member: Member, shard: bool) -> None:
        self.index = index
        self.name = member.name
        self.parameter = member.parameter
        self.trainable = member.trainable
        self.optimizers = len(member.groups)
        self.state_names = member.state_names
        self.averaged = member.shared and member.trainable
        self.sharded = self.averaged and shard and member.state_names is not None
        # The weight as last seen. Holding it keeps its address from being reused, so a parameter
        # whose address is unchanged has not been converted or moved.
        self.home = member.parameter.data
        self.reachable = is_plain(self.home) and is_dense(self.home)  # by the kernels
        self.compared = member.shared and self.reachable
        self._dtype, self._shape, self._device = (
            self.home.dtype,
            self.home.shape,
            self.home.get_device(),
        )
        self._strides = self.home.stride() if self.reachable else None

    def spec(self) -> _C.ParameterSpec:
        if self.averaged:
            role = _C.Role.SHARDED if self.sharded else _C.Role.REPLICATED
        else:
            role = _C.Role.WATCHED if self.compared else _C.Role.LOCAL
        dtype = NATIVE_DTYPES.get(self.home.dtype, _C.DType.BYTE)
        if not self.reachable:
            return _C.ParameterSpec(self.name, 0, _C.DType.BYTE, role, 0)
        count = self.home.nbytes if dtype == _C.DType.BYTE else self.home.numel()
        return _C.ParameterSpec(self.name, count, dtype, role, len(self.state_names or ()))

    def fits(self, tensor: Tensor) -> bool:
        """Whether a kernel may treat the tensor's memory as it does the weight's."""
        return (
            tensor.layout is torch.strided
            and tensor.dtype is self._dtype
            and tensor.stride() == self._strides
            and tensor.shape == self._shape
            and tensor.get_device() == self._device
        )

    def tensor_in(self, arena: _C.Buffer, bucket_start: int, placement: _C.Placement) -> Tensor:
        """Like the weight, with a storage of its own, so that saving it writes only its bytes."""
        weight = self.home
        if not weight.numel():
            return empty_as(weight)
        part = arena.slice(bucket_start + placement.offset * weight.itemsize, weight.nbytes)
        storage = bytes_of(part).untyped_storage()
        return weight.new_empty(0).set_(storage, 0, weight.shape, weight.stride())

    def conform(self, gradient: Tensor) -> Tensor:
        """A gradient that does not fit, in a form that does."""
        if gradient.layout != torch.strided:
            raise InputError(
                f"parameter '{self.name}' has a sparse gradient, which fastdp does not support. "
                "Use sparse=False."
            )
        if gradient.shape != self.home.shape or gradient.dtype != self.home.dtype:
            raise InputError(
                f"parameter '{self.name}' is {self.home.dtype} {tuple(self.home.shape)}, but its "
                f"gradient is {gradient.dtype} {tuple(gradient.shape)}. They must match; convert "
                "or resize the model before the forward pass, and leave grad_dtype alone."
            )
        return conformed(gradient, self.home)


def _place_in_arena(
    transport: _C.Transport | None,
    buckets: list[_C.Bucket],
    placements: list[_C.Placement],
    slot: Slot,
) -> Tensor:
    assert transport is not None
    placement = placements[slot.index]
    return slot.tensor_in(transport.weights, buckets[placement.bucket].weight_offset, placement)


class Layout:
    def __init__(self, members: Sequence[Member], backend: Backend) -> None:
        """Collective."""
        self.backend = backend
        self.ranks = backend.ranks
        self.stream = backend.stream
        while True:
            self.slots = [Slot(i, member, backend.shard) for i, member in enumerate(members)]
            self.plan = _C.Plan(
                [slot.spec() for slot in self.slots],
                self.ranks.size,
                backend.bucket_cap_bytes,
                backend.options.master_weights,
            )
            try:
                self.transport = backend.connect(self.plan)
                break
            except UnavailableError as error:
                backend.fall_back(error)

        self.buckets = self.plan.buckets
        self.placements = self.plan.placements
        self.one_sided = self.transport is not None and self.transport.one_sided
        self.slot_of = {id(slot.parameter): slot for slot in self.slots}
        self.averaged = [slot for slot in self.slots if slot.averaged]
        self.sharded = [slot for slot in self.slots if slot.sharded]
        self._frozen = [slot.parameter for slot in self.slots if not slot.trainable]
        self.pending = torch.ones(len(self.slots), dtype=torch.float32, device=backend.device)
        self.engine = _C.Engine(
            self.plan,
            backend.native_device,
            self.transport,
            self.ranks.rank,
            self.pending.data_ptr(),
        )
        place = functools.partial(_place_in_arena, self.transport, self.buckets, self.placements)
        self.weights = Weights(self.slots, self.engine, place)

    def has_master(self, slot: Slot) -> bool:
        return self.backend.options.master_weights and slot.home.dtype != torch.float32

    def state_dtype(self, slot: Slot) -> torch.dtype:
        return torch.float32 if self.backend.options.master_weights else slot.home.dtype

    def has_thawed(self) -> bool:
        return any(parameter.requires_grad for parameter in self._frozen)
