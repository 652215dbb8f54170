"""`solver.net` and `solver.test_nets`: a fastdp.Net as pycaffe shows it."""

from collections.abc import Callable

import torch

from fastdp.caffe.nccl import NCCL
from fastdp.caffe.net import Net
from fastdp.caffe.weights import Layer, Weight, Weighted
from fastdp.errors import InputError
from fastdp.netfile.graph import Graph
from fastdp.solver import net as solver_net
from fastdp.solver.caffe_net import TestNet
from fastdp.solver.layers import Event
from fastdp.solver.trainer import Trainer


class TrainNet(Weighted, solver_net.Net):
    """For a net in Python, which has layers and weights but no blobs between them."""

    def __init__(self, net: solver_net.Net) -> None:
        Weighted.__init__(self)
        vars(self).update(vars(net))

    def _describe(self, trainer: Trainer) -> None:
        self._hooks = trainer.layers
        modules = trainer.layers.modules
        blobs = [[self._weight(p) for p in module.parameters(False)] for module in modules]
        layers = [Layer(type(m).__name__, own) for m, own in zip(modules, blobs, strict=True)]
        self._list_layers(trainer.layers.names, layers, blobs)

    def _weight(self, parameter: torch.Tensor) -> Weight:
        return Weight(self, lambda: parameter, parameter.shape)

    def before_forward(self, callback: Callable[[int], object]) -> None:
        self._on("before_forward", callback)

    def after_forward(self, callback: Callable[[int], object]) -> None:
        self._on("after_forward", callback)

    def before_backward(self, callback: Callable[[int], object]) -> None:
        self._on("before_backward", callback)

    def after_backward(self, callback: Callable[[int], object] | NCCL) -> None:
        if not isinstance(callback, NCCL):
            self._on("after_backward", callback)

    def _on(self, event: Event, callback: Callable[[int], object]) -> None:
        if not callable(callback):
            raise InputError(f"{event} takes a function of the layer's index; got {callback!r}.")
        self._hooks.on(event, callback)
        self._hooks.on(event, lambda _: self._write_back_blobs())


class TrainNetFile(TrainNet, Net):
    model: Graph

    def _describe(self, trainer: Trainer) -> None:
        self._hooks = trainer.layers
        self._show(self.model, trainer.feed.next)


class TestNetFile(Net):
    def __init__(self, test: TestNet, train: TrainNet, device: torch.device) -> None:
        Weighted.__init__(self)
        self._host_copies = train._host_copies  # the weights are the same
        self._show(test.graph.to(device), test.batches.next)
