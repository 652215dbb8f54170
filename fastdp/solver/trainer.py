"""One rank's training state, and the single steps that change it. solver.py puts them in order."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from fastdp.errors import InputError
from fastdp.netfile.batches import Batches
from fastdp.netfile.layers import recurrent
from fastdp.parallel.averaging.coordinator import AveragingCoordinator
from fastdp.parallel.wrapper import DistributedDataParallel, coordinator_of, fuse
from fastdp.solver import layer_rates, randomness
from fastdp.solver.checkpoint import weights
from fastdp.solver.checkpoint.snapshot import History, Snapshot
from fastdp.solver.config import SolverConfig, schedule
from fastdp.solver.feed import Feed
from fastdp.solver.layers import Layers
from fastdp.solver.net import Net
from fastdp.solver.objective import Objective
from fastdp.solver.optimizer import SolverOptimizer
from fastdp.solver.record_feed import RecordFeed
from fastdp.solver.statistics import Statistics

Outputs = dict[str, torch.Tensor]


class Trainer:
    """Local until `fuse`, so that a snapshot can be loaded before the ranks have met."""

    def __init__(self, config: SolverConfig, net: Net, statistics: Statistics) -> None:
        self._config = config
        self._statistics = statistics
        self.model = net.model
        self.optimizer = SolverOptimizer(config, net)
        self.device = device_of(net)
        self.objective = Objective(net, self.device)
        self.layers = Layers(net.model)
        self.fused: DistributedDataParallel | None = None
        self.averager: AveragingCoordinator | None = None
        self.iteration = 0
        self.rate = 0.0
        self._drops = 0
        # A test must not iterate over a loader that another thread is in.
        is_tested = any(batches is net.train for batches in net.tests)
        self.feed = (
            RecordFeed(net.train, self.device, net.prefetch)
            if isinstance(net.train, Batches)
            else Feed(net.train, self.device, 0 if is_tested else net.prefetch)
        )
        self._has_own_buffers = False
        # torch would round it to the weights' dtype if it were loaded before `fuse`.
        self._waiting_history: History = {}

    def fuse(self, **options: Any) -> DistributedDataParallel:
        if options.get("overlap") == "update" and layer_rates.are_on(self._config):
            raise InputError(
                'LARS and LARC need whole gradients\' norms, so they cannot use overlap="update". '
                "Leave overlap out."
            )
        self.fused = fuse(self.objective, self.optimizer, **options)
        if isinstance(coordinator := coordinator_of(self.fused), AveragingCoordinator):
            self.averager = coordinator
        self._has_own_buffers = not options.get("forward_sync_buffers", True)
        if self._waiting_history:
            self.optimizer.load_history(self._waiting_history)
            self._waiting_history = {}
        return self.fused

    def run_passes(self) -> tuple[float, Outputs]:
        """Leaves the mean gradient in `.grad`. Returns the mean loss and the last outputs."""
        assert self.fused is not None
        passes = self._config.iter_size
        self._begin_iteration()
        total: Any = 0.0
        for remaining in reversed(range(passes)):
            batch = self._statistics.next_batch(self.feed)
            self.fused.require_backward_grad_sync = not remaining
            with torch.enable_grad(), self.layers.forward():
                outputs: Outputs = self.fused(batch)
                loss = outputs["loss"] / passes if passes > 1 else outputs["loss"]
            if not loss.requires_grad:
                raise InputError(
                    "The loss does not depend on any trainable parameter. Return the tensor "
                    "itself, without .item() or .detach()."
                )
            total = total + loss.detach().double()
            if not remaining:
                reading = _AsyncScalar(total)
            self.layers.backward(loss)
        self.optimizer.fill_missing_gradients()
        return reading.value(), outputs

    def take_gradients(self, batch: Any) -> None:
        """In place of `run_passes`: one pass over `batch` gives the sum of all their gradients."""
        assert self.fused is not None
        self._begin_iteration()
        self.fused.require_backward_grad_sync = True
        with torch.enable_grad():
            (self.fused(batch)["loss"] / self._config.iter_size).backward()
        self.optimizer.fill_missing_gradients()

    def _begin_iteration(self) -> None:
        self.rate = schedule.rate(self._config, self.iteration, self._next_drops())
        self.optimizer.set_schedule(self.rate, schedule.momentum(self._config, self.iteration))
        with self._statistics.phase("update"):
            self.optimizer.zero_grad()

    def update(self) -> None:
        factors, parameters = self.optimizer.factors, [*self.optimizer.parameters.values()]
        if factors is not None:  # first, so that one exchange serves all the norms
            weight_norms = coordinator_of(self.fused).weight_norms(parameters)
        if self._config.clip_gradients >= 0:
            # Caffe's limit is on the sum over the passes, and `.grad` is their mean.
            self.optimizer.clip(self._config.clip_gradients / self._config.iter_size)
        if factors is not None:
            norms = weight_norms, self.optimizer.gradient_norms()
            factors.copy_(layer_rates.factors(self._config, self.rate, *norms))
        self.optimizer.step()
        self._drops = self._next_drops()
        self.iteration += 1

    def align_buffers(self) -> None:
        """Collective: takes rank 0's buffers, as the wrapper would before a forward pass."""
        coordinator_of(self.fused).broadcast_buffers()

    def peek_at_loss(self) -> float:
        """The loss on the next batch. Data, buffers and generators stay as they were."""
        self.align_buffers()
        position, carried = self.feed.position(), recurrent.carried_by(self.model)
        try:
            with torch.no_grad(), randomness.preserved(self.device), self._buffers_preserved():
                return float(self.objective(self.feed.next())["loss"])
        finally:
            self.feed.seek(position)
            recurrent.carry_on(self.model, carried)

    def stop_threads(self) -> None:
        self.feed.rest()

    def rank_state(self) -> dict[str, Any]:
        """What differs from rank to rank."""
        buffers = self.model.named_buffers() if self._has_own_buffers else ()
        state = {
            "random": randomness.capture(self.device),
            "data": self.feed.position(),
            "buffers": {name: buffer.cpu() for name, buffer in buffers},
        }
        if carried := recurrent.carried_by(self.model):
            state["recurrent"] = carried
        if self.averager and self._has_own_history and self.averager.peers.rank:
            state["history"] = {
                name: {key: tensor.cpu() for key, tensor in entry.items()}
                for name, entry in self.optimizer.history().items()
            }
        return state

    @property
    def _has_own_history(self) -> bool:
        return self.averager is not None and self.averager.settings.state == "keep"

    def save(self, rank_states: list[dict[str, Any]]) -> Snapshot:
        history = self.optimizer.history() if self.fused else self._waiting_history
        if self.averager:  # it may have been reset, and only the weights that it names are checked
            history = {name: history.get(name, {}) for name in self.optimizer.parameters}
        model = self.model.state_dict()
        return Snapshot(self.iteration, self._drops, self._config.type, model, history, rank_states)

    def load(self, saved: Snapshot, rank: int, world_size: int) -> None:
        same_ranks = len(saved.ranks) == world_size
        own = saved.ranks[rank % len(saved.ranks)] if saved.ranks else None
        buffers = own["buffers"] if own and same_ranks else {}
        weights.load(
            self.model, saved.model | {k: v for k, v in buffers.items() if k in saved.model}
        )
        if self.averager:
            self.averager.restart()
        if self.fused:
            kept = own.get("history") if own and self._has_own_history else None
            self.optimizer.load_history(saved.history if kept is None else kept)
        else:
            self._waiting_history = saved.history
        self.iteration, self._drops = saved.iteration, saved.drops
        self.feed.seek(own["data"] if own else None, same_ranks=same_ranks)
        recurrent.carry_on(self.model, own.get("recurrent", {}) if own and same_ranks else {})
        # A rank that is new keeps its own generators, or it would repeat another's dropout.
        if own and rank < len(saved.ranks):
            randomness.restore(own["random"], self.device)

    def _next_drops(self) -> int:
        return schedule.drops_at(self._config, self.iteration, self._drops)

    @contextlib.contextmanager
    def _buffers_preserved(self) -> Iterator[None]:
        copies = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        try:
            yield
        finally:
            for buffer, copy in copies:
                buffer.copy_(copy)


def device_of(net: Net) -> torch.device:
    return next((parameter.device for parameter in net.model.parameters()), torch.device("cpu"))


class _AsyncScalar:
    """A scalar on its way to the host, so that a GPU's loss is read while backward still runs."""

    def __init__(self, scalar: torch.Tensor) -> None:
        self._copy = scalar.to("cpu", non_blocking=True)
        self._done = (
            torch.cuda.current_stream(scalar.device).record_event() if scalar.is_cuda else None
        )

    def value(self) -> float:
        if self._done is not None:
            self._done.synchronize()
        return self._copy.item()
