"""Solver: the training loop, in Caffe's order of events."""

import contextlib
import copy
import math
import os
import socket
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fastdp import files
from fastdp.errors import InputError, TrainingError
from fastdp.extras import library
from fastdp.launch import torchrun
from fastdp.messages import listed
from fastdp.netfile.graph import Graph
from fastdp.solver import caffe_net, evaluation, loading, log_header, preconditions
from fastdp.solver.checkpoint import archive, snapshot, weights
from fastdp.solver.config import SolverConfig
from fastdp.solver.config.checks import check_trainable
from fastdp.solver.group import Call, SolverGroup
from fastdp.solver.log import Log
from fastdp.solver.net import Net
from fastdp.solver.optimizer import history_names
from fastdp.solver.signals import Requests
from fastdp.solver.statistics import Statistics
from fastdp.solver.timing import Timing
from fastdp.solver.trainer import Trainer, device_of

_CALLBACKS = ("on_start", "on_gradients_ready")


class Solver:
    """Trains `net` as `config` says. Make one on every rank, and make the same calls on each.

    Args:
        net: By default, the one that `config` names. A model in Python is trained on the device
            that it is on, and a Caffe net file on the one that `solver_mode` chooses.
        run_dir: A folder for the log and the statistics.
        monitor: Any of Monitor's `interval`, `norms` and `destinations`.
        fuse_options: The keyword arguments of `fuse`.

    Attributes:
        lr: The rate of the latest update, before lr_mult. NaN until there is one.
        loss: The loss of the latest update, averaged over passes and ranks. NaN likewise.
    """

    def __init__(
        self,
        config: SolverConfig,
        net: Net | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        *,
        monitor: Mapping[str, Any] | None = None,
        **fuse_options: Any,
    ) -> None:
        preconditions.check_arguments(config, net)
        if net is None:
            place = torchrun.rank_and_size(fuse_options.get("process_group"))
            net = loading.build(config, *place, device=None)
        caffe_net.require_loss(net)
        group = SolverGroup(device_of(net), fuse_options)
        self._prepare(config, net, run_dir, group.rank, group.size, monitor)
        self._connect(group, fuse_options)

    def _prepare(
        self,
        config: SolverConfig,
        net: Net,
        run_dir: str | os.PathLike[str] | None,
        rank: int,
        world_size: int,
        monitor: Mapping[str, Any] | None = None,
    ) -> None:
        """The part of construction that needs no other rank."""
        self._config = config = copy.deepcopy(config)
        check_trainable(config)
        evaluation.check(config, net)
        self.net = net
        self.lr = self.loss = math.nan
        self._rank, self._world_size = rank, world_size
        self._run_dir = None if run_dir is None else Path(run_dir)
        self._log = Log(rank == 0)
        self._prefix = snapshot.prefix(config, self._run_dir)
        # A snapshot counts as good once its weights have given a finite loss.
        self._latest_snapshot: Path | None = None
        self._good_snapshot: Path | None = None
        self._callbacks: dict[str, list[Callable[[], object]]] = {name: [] for name in _CALLBACKS}
        self._requests = Requests()
        self._losses: deque[float] = deque(maxlen=config.average_loss)
        # Under averaging the ranks do not talk in every iteration, and these build up.
        self._unshared_losses: list[float] = []
        self._unanswered = 0
        self._has_fresh_snapshot = False
        self._in_iteration = False
        self._timing: Timing | None = None
        self._group: SolverGroup | None = None
        self._statistics = Statistics(self._run_dir, monitor)
        self._trainer = Trainer(config, net, self._statistics)
        for path in weights.paths_in(config.weights):
            net.copy_from(path)
            for graph in caffe_net.graphs(net)[1:]:
                weights.copy_into_own_layers(graph, path)
        loading.seed(config, rank)

    def _connect(self, group: SolverGroup, fuse_options: dict[str, Any]) -> None:
        config, trainer = self._config, self._trainer
        preconditions.check_same_config(group, config, self.iter)
        options = self._with_defaults(group, fuse_options)
        group.on_rank_0(Call.START, self.iter, self._open_folders)
        # A script may well name the folder on rank 0 only.
        self._statistics.wanted = any(
            group.all_gather_object(Call.START, self.iter, self._statistics.wanted)
        )
        stats = trainer.fuse(**options).stats()
        self._group = group
        log_header.write(
            self._log, config, self.net, trainer.device, stats, options.get("averaging")
        )

    def _with_defaults(self, group: SolverGroup, fuse_options: dict[str, Any]) -> dict[str, Any]:
        """Collective: adds the options of `fuse` that the solver chooses unless the caller did."""
        options = dict(fuse_options)
        if options.get("overlap") is None and not self._config.layer_wise_reduce:
            options["overlap"] = "none"
        options.setdefault("master_weights", True)
        # All ranks take part in a snapshot, so sharding is safe. It is fastest within one machine.
        hosts = group.all_gather_object(Call.START, self.iter, socket.gethostname())
        is_undecided = options.get("shard") is None and options.get("averaging") is None
        if is_undecided and len(set(hosts)) == 1 and options.get("transport") != "gloo":
            options["shard"] = True
        return options

    @property
    def iter(self) -> int:
        """The number of updates so far."""
        return self._trainer.iteration

    def add_callback(self, callback: Any) -> None:
        """`callback` has `on_start()`, `on_gradients_ready()` or both, to call in each iteration.

        The second sees in `.grad` the mean over passes and ranks, before clipping and decay.
        """
        methods = {name: getattr(callback, name) for name in _CALLBACKS if hasattr(callback, name)}
        if not methods or not all(map(callable, methods.values())):
            raise InputError(
                "A callback needs a method on_start() or on_gradients_ready(); got "
                f"{type(callback).__name__}."
            )
        for name, method in methods.items():
            self._callbacks[name].append(method)

    def step(self, n: int = 1) -> None:
        """Makes `n` updates, with the tests, log lines and snapshots that fall due."""
        if isinstance(n, bool) or not hasattr(n, "__index__") or n < 0:
            raise InputError(f"step() takes a number of iterations, 0 or more; got {n!r}.")
        self._run(self.iter + int(n))

    def solve(self) -> None:
        """Trains until max_iter, or until SIGINT or SIGTERM, which leave a snapshot."""
        config, group = self._config, self._connected()
        group.on_rank_0(Call.STEP, self.iter, self._check_snapshots)
        if self.iter >= config.max_iter:
            self._log.info(f"Iteration {self.iter} is not below max_iter: nothing to train.")
        with self._requests.listening(), self._stopping_threads_afterwards():
            stopped = self._run(config.max_iter)
            self._end_period(Call.STEP)
            if (stopped or config.snapshot_after_train) and not self._has_fresh_snapshot:
                self._snapshot_together()
            if not stopped and _divides(config.display, self.iter):
                (losses,) = group.all_gather_scalars(
                    Call.STEP, self.iter, self._trainer.peek_at_loss()
                )
                self._log.info(f"Iteration {self.iter}, loss = {self._smoothed(losses):g}")
            if not stopped and _divides(config.test_interval, self.iter):
                stopped = self._test() is None
        self._log.info("Optimization stopped early." if stopped else "Optimization Done.")

    @contextlib.contextmanager
    def _stopping_threads_afterwards(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._stop_threads(type(error))
            raise
        self._stop_threads()

    def _stop_threads(self, error: type[BaseException] | None = None) -> None:
        """Ends the threads that load and record. Training on starts new ones."""
        self._statistics.stop(error)
        self._trainer.stop_threads()

    def test(self) -> list[dict[str, float]]:
        """Returns, for each test set, the mean of each of the loss function's outputs."""
        return self._test(interruptible=False) or []

    def snapshot(self) -> Path:
        """Writes all that is needed to go on from here, and returns the file's path."""
        return self._snapshot_together()

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Goes back to a snapshot, or to Caffe's .solverstate. An error changes nothing."""
        kind = self._config.type
        saved = snapshot.read(Path(path), self.net.model, kind, history_names(kind))
        self._statistics.stop()
        self._trainer.load(saved, self._rank, self._world_size)
        self._latest_snapshot, self._in_iteration = Path(path), False
        self.lr = self.loss = math.nan
        self._log.stop_clock()
        self._log.info(f"Resuming from {path} at iteration {self.iter}")
        if not saved.ranks:
            self._log.info("Caffe stores no position in the data, so it starts from the beginning.")
        elif len(saved.ranks) != self._world_size:
            self._log.info(
                f"It has the position of {len(saved.ranks)} ranks, and there are "
                f"{self._world_size}: the data goes on from the same part of the epoch."
            )

    def close(self) -> None:
        """Frees the engine's memory, and leaves `net.model` a plain model."""
        self._stop_threads()
        if self._trainer.fused:
            self._trainer.fused.close()
        self._group = None

    def _connected(self) -> SolverGroup:
        if self._group is None:
            raise TrainingError("This solver is closed. Make a new one, and restore a snapshot.")
        return self._group

    def _run(self, end: int) -> bool:
        """Returns whether a signal stopped it."""
        config, group = self._config, self._connected()
        group.all_gather_scalars(Call.STEP, self.iter)
        self._statistics.start(self._trainer.fused, config, self.iter)
        if not self.net.model.training:
            self.net.model.train()
        self._losses.clear()
        self._unshared_losses, self._unanswered = [], 0
        self._has_fresh_snapshot = stop = False
        self._log.start_clock(self.iter)
        with self._log.progress(self.iter, end):
            while self.iter < end and not stop:
                skipped = self.iter == 0 and not config.test_initialization
                if (
                    _divides(config.test_interval, self.iter)
                    and not skipped
                    and self._test() is None
                ):
                    return True
                stop, wanted = self._iterate(group, is_last=self.iter + 1 == end)
                self._has_fresh_snapshot = wanted or _divides(config.snapshot, self.iter)
                if self._has_fresh_snapshot:
                    self._snapshot_together()
        self._trainer.align_buffers()  # for the script, which has the plain model
        return stop

    def _iterate(self, group: SolverGroup, is_last: bool) -> tuple[bool, bool]:
        """Returns whether any rank has been asked to stop, and whether to snapshot."""
        config, trainer = self._config, self._trainer
        displays = _divides(config.display, self.iter)
        self._call("on_start")
        if self._timing:
            self._timing.begin()
        self._in_iteration = True
        loss, outputs = trainer.run_passes()
        self._unshared_losses.append(loss)
        stop, wanted = self._share(group, must=displays or is_last)
        smoothed = sum(self._losses) / len(self._losses) if self._losses else self.loss
        if displays and self._rank == 0:
            self._log.loss(self.iter, config.display, smoothed)
            values = {name: value.item() for name, value in outputs.items()}
            self._log.outputs("Train", caffe_net.as_logged(self.net.model, values))
            self._log.info(f"Iteration {self.iter}, lr = {trainer.rate:g}")
        self._call("on_gradients_ready")
        with self._statistics.phase("update"):
            trainer.update()
        self._in_iteration = False
        self.lr, self.loss = trainer.rate, self._losses[-1] if self._losses else self.loss
        # Under averaging, the mean over ranks may be from some iterations ago.
        latest = loss if trainer.averager else self.loss
        self._statistics.log({**outputs, "loss": latest, "lr": self.lr})
        self._log.advance(smoothed, self.lr)
        if self._timing:
            self._timing.end(report=displays)
        return stop, wanted

    def _share(self, group: SolverGroup, must: bool) -> tuple[bool, bool]:
        """Exchanges the losses so far, unless this is the middle of a period and nobody needs them.

        Requests travel with the losses, so all ranks answer them at the same iteration. They wait
        for the end of a period, since a snapshot that cut one short would change the run.
        """
        config, averager = self._config, self._trainer.averager
        self._unanswered += 1
        answers = (
            averager is None
            or max(averager.steps_in_period + 1, self._unanswered) >= averager.settings.every
            or _divides(config.snapshot, self.iter + 1)
            or _divides(config.test_interval, self.iter + 1)
        )
        if not answers and not must:
            return False, False
        if answers:
            self._unanswered = 0
        losses, self._unshared_losses = self._unshared_losses, []
        requests = self._requests.take() if answers else (False, False)
        with self._statistics.phase("waiting" if group.size > 1 else "other"):
            rows, stop, wanted = group.share_losses(self.iter, losses, requests)
        for iteration, row in enumerate(rows, self.iter + 1 - len(rows)):
            self._require_finite(row, iteration)
            self._smoothed(row)
        return stop, wanted

    def _end_period(self, call: Call) -> None:
        trainer = self._trainer
        if trainer.fused and trainer.averager and trainer.averager.steps_in_period:
            self._connected().all_gather_scalars(call, self.iter)
            trainer.fused.average()

    def _call(self, event: str) -> None:
        for callback in self._callbacks[event]:
            callback()

    def _smoothed(self, rank_losses: list[float]) -> float:
        self._losses.append(sum(rank_losses) / len(rank_losses))
        return sum(self._losses) / len(self._losses)

    def _require_finite(self, losses: list[float], iteration: int) -> None:
        bad = [f"{loss} on rank {r}" for r, loss in enumerate(losses) if not math.isfinite(loss)]
        if not bad:
            self._good_snapshot = self._latest_snapshot
            return
        good = self._good_snapshot
        message = (
            f"The loss is no longer finite at iteration {iteration}: {listed(bad)}. "
            + (f"The last good snapshot is {files.shown(good)}. " if good else "")
            + "Lower base_lr, set clip_gradients, or check the data."
        )
        self._log.record(message, "E")
        raise TrainingError(message)

    def _test(self, interruptible: bool = True) -> list[dict[str, float]] | None:
        """None if a signal stopped it."""
        with self._statistics.phase("test"):
            results = self._test_each_set(interruptible)
            for index, means in enumerate(results or ()):
                suffix = f" (#{index})" if index else ""
                self._statistics.log({name + suffix: mean for name, mean in means.items()})
        return results

    def _test_each_set(self, interruptible: bool) -> list[dict[str, float]] | None:
        config, group, results = self._config, self._connected(), []
        self._end_period(Call.TEST)
        self._trainer.align_buffers()
        for index, batches in enumerate(self.net.tests):
            self._log.info(f"Iteration {self.iter}, Testing net (#{index})")
            sums = evaluation.run(
                self._trainer.objective,
                batches,
                evaluation.share(config, index, group.rank, group.size),
                stop=lambda: interruptible and self._requests.stop,
            )
            parts = group.all_gather_object(Call.TEST, self.iter, (sums.outputs, sums.interrupted))
            rank_sums = [evaluation.OutputSums(*part) for part in parts]
            if any(sums.interrupted for sums in rank_sums):
                self._log.info("Test interrupted.")
                return None
            results.append(evaluation.means(rank_sums))
            if config.test_compute_loss and results[-1]:
                self._log.info(f"Test loss: {results[-1].get('loss', 0):g}")
            model = batches.graph if isinstance(batches, caffe_net.TestNet) else self.net.model
            self._log.outputs("Test", caffe_net.as_logged(model, results[-1]))
        return results

    def _open_folders(self) -> None:
        if self._run_dir:
            self._log.open(self._run_dir)
        if self._config.snapshot:
            self._check_snapshots()

    def _check_snapshots(self) -> None:
        snapshot.prepare_folder(self._prefix)
        if self._config.snapshot_format == "HDF5" and isinstance(self.net.model, Graph):
            library("h5py")
        archive.check_storable({"model": self.net.model.state_dict()})

    def _snapshot_together(self) -> Path:
        group = self._connected()
        self._end_period(Call.SNAPSHOT)
        with self._statistics.phase("snapshot"):
            states = group.all_gather_object(Call.SNAPSHOT, self.iter, self._trainer.rank_state())
            self._trainer.optimizer.consolidate_state_dict()  # type: ignore[attr-defined]
            group.on_rank_0(Call.SNAPSHOT, self.iter, lambda: self._write_snapshot(states))
        self._latest_snapshot = snapshot.path_at(self._prefix, self.iter)
        return self._latest_snapshot

    def _write_snapshot(self, rank_states: list[dict[str, Any]]) -> None:
        path = snapshot.path_at(self._prefix, self.iter)
        self._log.info(f"Snapshotting to {path}")
        if self._in_iteration:
            self._log.warning("An iteration is under way: resuming from here skips its batches.")
        self._check_snapshots()
        saved, config = self._trainer.save(rank_states), self._config
        snapshot.write(path, saved)
        if isinstance(graph := self.net.model, Graph):
            names, as_hdf5 = history_names(config.type), config.snapshot_format == "HDF5"
            written = snapshot.write_for_caffe(path, saved, graph, names, as_hdf5)
            for what, file in zip(("", " solver state"), written, strict=False):
                kind = "HDF5" if as_hdf5 else "binary proto"
                self._log.info(f"Snapshotting{what} to {kind} file {file}")


def _divides(interval: int, iteration: int) -> bool:
    return interval > 0 and iteration % interval == 0
