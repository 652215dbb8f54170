"""After join(): the optimizers of a rank that ran to the end, for those that ran out early.

DDP leaves the early ranks' state behind, so that their weights drift apart later.
"""

import gc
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


def inherit_optimizers(
    module: nn.Module, optimizers: Sequence[Optimizer], peers: Peers, source: int
) -> None:
    """Collective: each takes the state of the `source` rank's of the same class and parameters."""
    names = {id(p): name for name, p in shared_parameters(module).items()}

    def shared(optimizer: Optimizer) -> list[Tensor]:
        return [p for p in parameters_of(optimizer) if id(p) in names]

    def key_of(optimizer: Optimizer) -> list[str]:
        return [type(optimizer).__name__, *(names[id(p)] for p in shared(optimizer))]

    ours = list(optimizers)
    for position, key in enumerate(peers.all_gather_json(list(map(key_of, ours)))[source]):
        file = io.BytesIO()
        if peers.rank == source:
            torch.save(_contents(optimizers[position], shared(optimizers[position])), file)
        size = peers.all_gather_json(file.tell())[source]
        data = file.getbuffer() if peers.rank == source else bytearray(size)
        peers.broadcast(torch.frombuffer(data, dtype=torch.uint8), source)
        if peers.rank == source:
            continue
        heirs = [each for each in ours if key_of(each) == key][:1]
        ours = [each for each in ours if each not in heirs]
        # On a rank that had no inputs at all, it has never stepped, and so is not adopted.
        heirs = heirs or [each for each in _all_optimizers() if key_of(each) == key]
        if len(heirs) == 1:
            _overwrite(heirs[0], shared(heirs[0]), io.BytesIO(data))


def _all_optimizers() -> list[Optimizer]:
    gc.collect()
    found = (each for each in gc.get_objects() if issubclass(type(each), Optimizer))
    return [each for each in found if "param_groups" in vars(each)]


def _contents(optimizer: Optimizer, parameters: list[Tensor]) -> Any:
    # Where a scheduler sets them, each rank's goes on from its own count, as under DDP.
    settings = [
        {} if "initial_lr" in group else {key: group[key] for key in group if key != "params"}
        for group in optimizer.param_groups
    ]
    return [optimizer.state.get(parameter) for parameter in parameters], settings


def _overwrite(optimizer: Optimizer, parameters: list[Tensor], file: io.BytesIO) -> None:
    def onto_our_gpu(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=parameters[0].device)

    try:
        entries, groups = torch.load(file, onto_our_gpu, weights_only=True)
    except pickle.UnpicklingError:
        warn(
            f"this rank ran out of inputs, and keeps its own {type(optimizer).__name__} state, as "
            "under DDP, because the others' holds more than tensors and numbers."
        )
        return
    for parameter, entry in zip(parameters, entries, strict=True):
        optimizer.state.pop(parameter, None)
        if entry is not None:
            optimizer.state[parameter] = entry
    for group, settings in zip(optimizer.param_groups, groups, strict=False):
        group.update(settings)
