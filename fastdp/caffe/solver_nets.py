"""`solver.net` and `solver.test_nets`: a fastdp.Net as pycaffe shows it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastdp.caffe.net import Net
from fastdp.caffe.passes import Sent
from fastdp.caffe.weights import Layer, LayerCallback, Weight, Weighted
from fastdp.netfile import host_arrays, wiring
from fastdp.netfile.graph import Graph, Result
from fastdp.netfile.layers import base
from fastdp.solver import caffe_net
from fastdp.solver import net as solver_net
from fastdp.solver.config import SolverConfig
from fastdp.solver.layers import Event
from fastdp.solver.trainer import Trainer

# As a batch, this makes the weights' diffs their gradients.
DIFFS = object()


class TrainNet(Weighted, solver_net.Net):
    """For a net in Python, which has layers and weights but no blobs between them."""

    def __init__(self, net: solver_net.Net) -> None:
        Weighted.__init__(self)
        vars(self).update(vars(net), loss=self._loss)
        self._own_loss = net.loss

    def _describe(self, trainer: Trainer, config: SolverConfig, world_size: int) -> None:
        self._hooks, self._iter_size = trainer.layers, config.iter_size
        modules = trainer.layers.modules
        blobs = [[self._weight(p) for p in module.parameters(False)] for module in modules]
        layers = [Layer(type(m).__name__, own) for m, own in zip(modules, blobs, strict=True)]
        self._list_layers(trainer.layers.names, layers, blobs)

    def _weight(self, parameter: Tensor) -> Weight:
        return Weight(self._diffs, lambda: parameter, parameter.shape)

    def _on(self, event: Event, callback: LayerCallback) -> None:
        self._hooks.on(event, callback)
        self._hooks.on(event, lambda _: host_arrays.push())

    def _before_passes(self) -> None:
        self._diffs.is_locked = True

    def _after_passes(self) -> None:
        self._diffs.is_locked = False
        self._diffs.add_to_gradients(1 / self._iter_size)  # what on_start wrote

    def _loss(self, model: nn.Module, batch: Any) -> Any:
        if batch is not DIFFS:
            return self._own_loss(model, batch)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        return self._handing_over(torch.zeros((), device=weights[0].device), lambda: None, weights)

    def _handing_over(
        self, value: Tensor, work: Callable[[], None], weights: Sequence[Tensor]
    ) -> Tensor:
        """Returns `value`. Its backward pass does the work, and then gives autograd the diffs."""

        def diffs() -> list[Tensor]:
            work()
            return [self._diffs.tensor(weight) for weight in weights]

        result: Tensor = _Handover.apply(diffs, value.requires_grad_(), *weights)
        return result


class TrainNetFile(TrainNet, Net):
    """Its passes are the graph's own, unless the user's code could write to a blob during one."""

    model: Graph

    def __init__(self, net: solver_net.Net) -> None:
        super().__init__(net)
        self._show(self.model, lambda: self._feed.next())

    def _describe(self, trainer: Trainer, config: SolverConfig, world_size: int) -> None:
        self._feed = trainer.feed
        self._passes.iter_size = config.iter_size
        self._reduces_by_layer = config.layer_wise_reduce and world_size > 1
        # Those of this iteration that are still to be made layer by layer.
        self._passes_left = 0

    def share_with(self, other: Net) -> None:
        # The two will have the same memory, so the other must come here, and stay.
        other._sync()
        other._move_to(self.model.device)
        other._follows_mode = False
        super().share_with(other)

    def _borrow(self, layer: base.Layer, lender: base.Layer) -> None:
        """The solver knows its weights as objects, so these stay, and take the lender's memory."""
        wiring.require_same_shapes(layer, lender)
        for own, lent in zip(layer.slots, lender.slots, strict=True):
            if own.tensor.data_ptr() != lent.tensor.data_ptr():
                host_arrays.release(own.tensor)
                own.tensor.data = lent.tensor.data.view(own.shape)

    _on = Net._on

    def _before_passes(self) -> None:
        passes = self._passes
        has_diffs = self._diffs or any(self.blobs[x].gradient.is_fetched for x in self.outputs)
        is_open = passes.callbacks or passes.python_layers or has_diffs
        self._passes_left = passes.iter_size if is_open or not self.model.loss_weights else 0

    def _after_passes(self) -> None:
        self._passes_left = 0

    def _loss(self, model: nn.Module, batch: Any) -> Any:
        if batch is DIFFS:
            return super()._loss(model, batch)
        if not self._passes_left:
            return {"loss": 0.0} | super()._loss(model, batch)  # the net may have none
        self._passes_left -= 1
        self._passes.forward(range(len(self.layers)), batch)
        loss, sent = self._passes.loss(), Sent()
        for layers, weights in self._stages():
            work = functools.partial(self._passes.backward, layers, sent)
            loss = self._handing_over(loss, work, weights)
        outputs = {name: self.blobs[name].values.memory(loss.device) for name in self.outputs}
        return caffe_net.scalars(self.model, Result(outputs, loss))

    def _stages(self) -> list[tuple[range, list[Tensor]]]:
        """Runs of layers, each with the weights whose diffs are whole after its backward pass.

        The ranks reduce those while the earlier layers are still at work.
        """
        layers = self.model.layers
        if self._passes_left:
            return [(range(len(layers)), [])]
        owned = [[x for x in layer.parameters(False) if x.requires_grad] for layer in layers]
        owners = [index for index, weights in enumerate(owned) if weights]
        starts = [0, *owners[1:]] if self._reduces_by_layer else [0]
        runs = map(range, starts, [*starts[1:], len(layers)])
        return [(run, [weight for index in run for weight in owned[index]]) for run in runs]


class TestNetFile(Net):
    def __init__(self, test: caffe_net.TestNet, device: torch.device) -> None:
        Weighted.__init__(self)
        self._show(test.graph.to(device), test.batches.next)


class _Handover(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, diffs: Callable[[], list[Tensor]], value: Tensor, *_: Tensor) -> Tensor:
        ctx.diffs = diffs
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *factors: Tensor) -> tuple[Tensor | None, ...]:
        return None, factors[0], *(diff * factors[0] for diff in ctx.diffs())
