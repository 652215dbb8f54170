"""What is timed: a model that returns its loss, and one batch that it gets in every step."""

import ast
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastdp import files, netfile
from fastdp.bench.models import MODELS
from fastdp.data.batches import map_leaves
from fastdp.errors import InputError
from fastdp.messages import did_you_mean, quoted
from fastdp.netfile.batches import Batches
from fastdp.netfile.graph import Graph, Result
from fastdp.netfile.layers.losses import Accuracy, SoftmaxWithLoss
from fastdp.solver import python_net
from fastdp.solver.config import SolverConfig
from fastdp.solver.net import Net
from fastdp.solver.objective import Objective
from fastdp.tensors import tensors_in


@dataclass
class Workload:
    title: str
    model: nn.Module  # the same on every rank
    batch: Any  # this rank's
    batch_size: int
    optimizer: str = "adamw"  # a key of contenders.OPTIMIZERS


class _NetLoss(nn.Module):
    def __init__(self, net: Net, device: torch.device) -> None:
        super().__init__()
        # Without the loaders, which each contender would copy along with the model.
        self.objective = Objective(Net(net.model, net.loss, ()), device)

    def forward(self, batch: Any) -> Tensor:
        loss: Tensor = self.objective(batch)["loss"]
        return loss


class _GraphLoss(nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, batch: Any) -> Tensor:
        result: Result = self.graph(batch)
        if result.loss is not None:
            return result.loss
        return torch.stack([top.float().mean() for top in result.outputs.values()]).sum()  # deploy


def check(name: str) -> None:
    if name.endswith(".py"):
        path = python_net.find(SolverConfig(net=name))
        if not _may_define_net(path):  # judged from its text, since running it would train
            raise InputError(
                f"{files.shown(path)} defines no function net(rank, world_size), so it is no net "
                f"file. To time a training script, run: fastdp compare {shlex.quote(name)}"
            )
    elif name not in MODELS and (os.path.isfile(name) or "." in name):
        netfile.load(name)
    elif name not in MODELS:
        raise InputError(
            f"There is no model {quoted(name)}.{did_you_mean(name, MODELS)} Pass one of "
            f"{', '.join(MODELS)}, or a net file."
        )


def _may_define_net(path: Path) -> bool:
    """A script may call its model `net` too, but only a net file needs fastdp.Net."""
    source = files.read(path)
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):  # which running it reports best
        return True
    for statement in statements:
        if isinstance(statement, ast.FunctionDef) and statement.name == "net":
            return True
        imported = statement.names if isinstance(statement, ast.ImportFrom) else []
        if any((alias.asname or alias.name) in ("net", "*") for alias in imported):
            return True
    return b"fastdp" in source and b"Net" in source


def build(name: str, batch_size: int | None, dtype: torch.dtype, device: torch.device) -> Workload:
    """Collective, on the default group."""
    rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    torch.manual_seed(rank)
    if name in MODELS:
        known, size = MODELS[name], batch_size or MODELS[name].batch_size
        workload = Workload(known.title, known.build(), known.batch(size), size)
    elif not name.endswith(".py"):
        graph = netfile.load(name)
        batch, size = _resized(_first_batch(graph, rank, world_size), batch_size)
        workload = Workload(graph.name or "Net", _GraphLoss(graph), batch, size)
    else:
        net = python_net.build(SolverConfig(net=name), rank, world_size)
        batch, size = _resized(next(iter(net.train), None), batch_size)
        workload = Workload(type(net.model).__name__, _NetLoss(net, device), batch, size)

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    workload.batch = _map_tensors(moved, workload.batch)
    workload.model.to(device, dtype)
    for tensor in (*workload.model.parameters(), *workload.model.buffers()):
        same = tensor.detach().contiguous()
        torch.distributed.broadcast(same, 0)
        tensor.detach().copy_(same)
    return workload


def _first_batch(graph: Graph, rank: int, world_size: int) -> dict[str, Tensor]:
    batch = Batches(graph, rank, world_size).next()
    # Labels are floats in Caffe, and a smaller float type would round them.
    classifiers = (layer for layer in graph.layers if isinstance(layer, SoftmaxWithLoss | Accuracy))
    labels = {layer.bottoms[1] for layer in classifiers}
    return {name: x.long() if name in labels else x for name, x in batch.items()}


def _resized(batch: Any, wanted: int | None) -> tuple[Any, int]:
    """Repeats or drops samples. They lie along the first dimension of the first tensor."""
    tensors = [tensor for tensor in tensors_in(batch) if tensor.ndim]
    if not tensors or not len(tensors[0]):
        raise InputError(
            "The net's train gives no batch with samples in it. To be timed, it must yield "
            "tensors, or tuples, lists or dicts of them."
        )
    size = len(tensors[0])
    rows = torch.arange(wanted or size) % size
    batch = _map_tensors(lambda t: t[rows] if t.shape[:1] == (size,) else t, batch)
    return batch, len(rows)


def _map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, batch)
