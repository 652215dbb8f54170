"""Makes a Net of the Caffe nets that a solver file names."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from fastdp import files
from fastdp.data.prefetcher import Prefetcher
from fastdp.errors import InputError
from fastdp.netfile import loading
from fastdp.netfile.batches import Batch, Batches
from fastdp.netfile.definition import Definition, find
from fastdp.netfile.graph import Graph, Result
from fastdp.netfile.layers.python_layer import Python
from fastdp.netfile.layers.recurrent import Recurrent
from fastdp.netfile.layers.registered import Registered
from fastdp.solver.config import SolverConfig
from fastdp.solver.log import Output
from fastdp.solver.net import Net

# "loss" is the whole loss, so a top of that name that is only a part of it needs another.
_PARTIAL_LOSS = "loss (top)"
# An output with more values than this is reported by their mean.
_MAX_REPORTED = 256


class TestNet:
    """A test net, with this rank's share of its passes. A test goes on where the last one ended."""

    def __init__(self, graph: Graph, passes: int, rank: int = 0, world_size: int = 1) -> None:
        self.graph = graph
        self.batches = Batches(graph)
        self._passes = passes
        # The user's data layers cannot be told to skip the other ranks' batches, and a recurrent
        # layer goes on from the batch before.
        if any(
            isinstance(x, Recurrent) or (isinstance(x, Python | Registered) and not x.bottoms)
            for x in graph.layers
        ):
            self._share = range(0 if rank else passes)
        else:
            self._share = range(rank, passes, world_size)

    def __len__(self) -> int:
        return len(self._share)

    def __iter__(self) -> Iterator[Batch]:
        batches = self.batches.ahead(self._share)
        self.batches.advance(self._passes)
        return batches

    def scores(self, device: torch.device) -> Iterator[dict[str, Tensor]]:
        self.graph.to(device)  # for the blobs that the training net does not have
        for batch in self if self.batches.is_live else Prefetcher(self, device):
            yield scalars(self.graph, self.graph({k: x.to(device) for k, x in batch.items()}))


def build(config: SolverConfig, rank: int, world_size: int) -> Net:
    train, tests = definitions(config)
    graph = Graph(train)
    batches, slots = Batches(graph, rank, world_size), graph.keyed_slots()

    def factors(name: str) -> dict[str, float]:
        return {
            k: s.multipliers[name]
            for s, k in slots.items()
            if s.is_learned and name in s.multipliers
        }

    return Net(
        graph,
        _training_loss,
        batches,
        [
            TestNet(Graph(test, lender=graph), passes, rank, world_size)
            for test, passes in zip(tests, config.test_iter, strict=True)
        ],
        lr_mult=factors("lr_mult"),
        decay_mult=factors("decay_mult"),
        prefetch=0 if batches.is_live else Net.prefetch,
    )


def graphs(net: Net) -> list[Graph]:
    """The training net and then the test nets; or none, for a net in Python."""
    tests = [test.graph for test in net.tests if isinstance(test, TestNet)]
    return [net.model, *tests] if isinstance(net.model, Graph) else []


def require_loss(net: Net) -> None:
    if isinstance(graph := net.model, Graph) and not graph.loss_weights:
        raise InputError(
            f"{graph.definition.source} has no loss to train on. Add a loss layer, or give a top "
            "a loss_weight. Is it a deploy file?"
        )


def definitions(config: SolverConfig) -> tuple[Definition, list[Definition]]:
    """Caffe's order of test nets: inline ones, files, then `net` for each test_iter left over."""
    source = files.shown(config._path or "The solver")
    folders = [Path(config._path or "").parent]

    def read(field: str, value: str) -> Definition:
        if field.endswith("_param"):
            found = loading.from_text(value, f"{source}: {field}", folders)
        else:
            try:
                path = find(value, [Path(), *folders])
            except InputError as error:
                raise InputError(f"{source}: {field}: {error}") from None
            found = loading.from_file(path, folders)
        return dataclasses.replace(found, seed=max(config.random_seed, 0))

    fields = ("net", "net_param", "train_net", "train_net_param")
    field = next(name for name in fields if getattr(config, name) is not None)
    train = read(field, getattr(config, field))
    tests = [
        read(name, x) for name in ("test_net_param", "test_net") for x in getattr(config, name)
    ]
    if not field.startswith("train"):
        tests += [train] * (len(config.test_iter) - len(tests))
    if len(tests) != len(config.test_iter):
        raise InputError(
            f"{source} has {len(config.test_iter)} test_iter for {len(tests)} test nets. Give one "
            "for each test_net and test_net_param."
        )
    states = config.test_state or [{}] * len(tests)
    if len(states) != len(tests):
        raise InputError(
            f"{source}: give one test_state for each of the {len(tests)} test nets, or none."
        )
    return train.in_state("TRAIN", config.train_state), [
        test.in_state("TEST", state) for test, state in zip(tests, states, strict=True)
    ]


def scalars(graph: Graph, result: Result) -> dict[str, Tensor]:
    """Each output by its name, or its values as `name[i]`, and the whole loss as `loss`."""
    found = {}
    for name, top in result.outputs.items():
        if name == "loss" and graph.loss_weights not in ({}, {"loss": 1}):
            name = _PARTIAL_LOSS
        if not top.dim():
            found[name] = top
        elif 1 < top.numel() <= _MAX_REPORTED:
            found |= {f"{name}[{i}]": value for i, value in enumerate(top.detach().flatten())}
        else:
            found[name] = top.detach().mean()
    return found if result.loss is None else found | {"loss": result.loss}


def as_logged(graph: nn.Module, values: Mapping[str, float]) -> list[Output]:
    """Of `scalars`, those that Caffe logs as outputs."""
    if not isinstance(graph, Graph):
        return [Output(name, value, name == "loss") for name, value in values.items()]
    rows = []
    for key, value in values.items():
        name = key.replace(_PARTIAL_LOSS, "loss")
        is_total = key == "loss" and ("loss" not in graph.output_names or _PARTIAL_LOSS in values)
        if not is_total:
            weight = graph.loss_weights.get(name) or graph.loss_weights.get(
                name.partition("[")[0], 0
            )
            rows.append(Output(name, value, weight))
    return rows


def _training_loss(graph: Graph, batch: Batch) -> dict[str, Tensor]:
    return scalars(graph, graph(batch))
