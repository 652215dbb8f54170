"""After join(): the optimizers of a rank that ran to the end, for those that ran out early.

DDP leaves the early ranks' state behind, so that their weights drift apart later.
"""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastdp.messages import warn
from fastdp.parallel.parameters import shared_parameters
from fastdp.parallel.peers import Peers
from fastdp.parallel.update.base import parameters_of


class Inheritance:
    def __init__(
        self, module: nn.Module, optimizers: Sequence[Optimizer], peers: Peers, source: int
    ) -> None:
        """Collective: takes the state of the `source` rank's optimizers."""
        self._names = {id(p): name for name, p in shared_parameters(module).items()}
        self._saved: dict[str, Any] = {}
        keys = [self._key(optimizer) for optimizer in optimizers]
        for position, key in enumerate(peers.all_gather_json(keys)[source]):
            file = io.BytesIO()
            if peers.rank == source:
                torch.save(self._contents(optimizers[position]), file)
            size = peers.all_gather_json(file.tell())[source]
            data = file.getbuffer() if peers.rank == source else bytearray(size)
            peers.broadcast(torch.frombuffer(data, dtype=torch.uint8), source)
            if peers.rank != source:
                self._saved[key] = data

    def _shared(self, optimizer: Optimizer) -> list[Tensor]:
        return [p for p in parameters_of(optimizer) if id(p) in self._names]

    def _key(self, optimizer: Optimizer) -> str:
        return repr(
            [type(optimizer).__name__, *(self._names[id(p)] for p in self._shared(optimizer))]
        )

    def _contents(self, optimizer: Optimizer) -> Any:
        # A scheduler counts for itself, and sets the same on every rank or on none, as under DDP.
        settings = [
            {key: value for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]
        entries = [optimizer.state.get(p) for p in self._shared(optimizer)]
        return entries, [{} if "initial_lr" in group else group for group in settings]

    def give_to(self, optimizer: Optimizer) -> None:
        """Local: does nothing unless the source had an optimizer of this class and parameters."""
        if (data := self._saved.pop(self._key(optimizer), None)) is None:
            return
        shared = self._shared(optimizer)

        def onto_our_gpu(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=shared[0].device)

        try:
            entries, groups = torch.load(io.BytesIO(data), onto_our_gpu, weights_only=True)
        except pickle.UnpicklingError:
            warn(
                f"this rank ran out of inputs, and keeps its own {type(optimizer).__name__} state, "
                "as under DDP, because the others' holds more than tensors and numbers."
            )
            return
        for parameter, entry in zip(shared, entries, strict=True):
            optimizer.state.pop(parameter, None)
            if entry is not None:
                optimizer.state[parameter] = entry
        for group, settings in zip(optimizer.param_groups, groups, strict=False):
            group.update(settings)
