"""Weights as NumPy arrays that anyone may keep and write to, wherever the tensors are.

On a CPU an array is the tensor's own memory. Elsewhere it is a copy, which `push` and `sync` bring
into line for as long as someone has it. Call them on each side of the user's code.
"""

import weakref

import torch
from torch import Tensor

from fastdp.netfile.blob import Array


class _HostCopy:
    def __init__(self, tensor: Tensor, host: Tensor) -> None:
        self.tensor, self.host = tensor, host
        # What `host` held after the latest exchange; None while the two are one memory.
        self._exchanged: Tensor | None = None
        self.pull()

    def push(self) -> None:
        """Only what was written to the copy goes into the tensor."""
        if self._exchanged is None or self.host.equal(self._exchanged):
            return
        tensor, is_written = self.tensor.data, self.host != self._exchanged
        is_written &= ~(self.host.isnan() & self._exchanged.isnan())
        tensor.copy_(torch.where(is_written.to(tensor.device), self.host.to(tensor), tensor))
        self._exchanged.copy_(self.host)

    def pull(self) -> None:
        if _address(self.host) == _address(self.tensor):
            self._exchanged = None
        else:
            self._exchanged = self.host.copy_(self.tensor.data).clone()


_Address = tuple[torch.device, int, int]
# By the tensor's memory, so that nets which share a weight also share its array.
_fetched: dict[_Address, tuple[_HostCopy, weakref.ref[Array]]] = {}


def array(tensor: Tensor, memory: Array | None = None) -> Array:
    """Unless someone has its array already, the new one uses `memory`, if that is given."""
    address = _address(tensor)
    if address in _fetched and _address(_fetched[address][0].tensor) != address:
        sync()  # that tensor has moved, and this one has its old place
    if address in _fetched:
        copy, reference = _fetched[address]
        if (found := reference()) is not None:
            return found
        copy.push()
    if memory is not None:
        host = torch.from_numpy(memory).view(tensor.shape)
    elif tensor.is_cpu and tensor.dtype != torch.bfloat16:
        host = tensor.data
    else:
        host = torch.empty(tensor.shape, dtype=torch.float32, device="cpu")
    copy, made = _HostCopy(tensor, host), host.numpy()
    # Each view of this array keeps it alive.
    _fetched[address] = copy, weakref.ref(made)
    return made


def is_held(tensor: Tensor) -> bool:
    entry = _fetched.get(_address(tensor))
    return entry is not None and entry[1]() is not None


def push() -> None:
    """After the user's code: the tensors get what it wrote."""
    for address, (copy, reference) in list(_fetched.items()):
        copy.push()
        if reference() is None:
            del _fetched[address]


def sync() -> None:
    """Before the user's code: the arrays also get what has changed in the tensors."""
    push()
    entries = list(_fetched.values())
    _fetched.clear()
    for copy, reference in entries:
        copy.pull()
        _fetched[_address(copy.tensor)] = copy, reference


def release(tensor: Tensor) -> None:
    """Its array stays with the memory that the tensor is about to leave."""
    push()
    _fetched.pop(_address(tensor), None)


def _address(tensor: Tensor) -> _Address:
    return tensor.device, tensor.data_ptr(), tensor.numel()
