"""pycaffe's solver classes, on top of fastdp.Solver."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fastdp.caffe.nccl import NCCL
from fastdp.caffe.net import Net
from fastdp.caffe.process import settings, timers_set_to
from fastdp.caffe.solver_nets import DIFFS, TestNetFile, TrainNet, TrainNetFile
from fastdp.errors import InputError, TrainingError
from fastdp.launch.functions import join_local_group
from fastdp.netfile.graph import Graph
from fastdp.parallel.broadcast import overwrite_through
from fastdp.parallel.peers.waiting import collective_error
from fastdp.solver import caffe_net, loading, randomness
from fastdp.solver.checkpoint import snapshot
from fastdp.solver.config import SolverConfig, checks
from fastdp.solver.group import Call, SolverGroup
from fastdp.solver.solver import Solver


class CaffeSolver(Solver):
    """Local to its process until `NCCL(solver, uid)`, which a solver that is alone can skip."""

    net: TrainNet
    # The update rule for a file that names none.
    _type: str | None = None

    def __init__(self, path: str | os.PathLike[str]) -> None:
        rank, count, device = settings.rank, settings.count, settings.device()
        if rank >= count:
            raise InputError(
                f"The solver rank is {rank}, and the solver count only {count}. Call "
                "set_solver_count before making the solver."
            )
        config = _read(path, self._type)
        checks.check_trainable(config)
        config.solver_mode = "GPU" if settings.on_gpu else "CPU"
        _prepare_process(rank, device)
        net = loading.build(config, rank, count, device)
        shown = TrainNetFile(net) if isinstance(net.model, Graph) else TrainNet(net)
        self._prepare(config, shown, None, rank, count)
        shown._describe(self._trainer, self._config, count)
        self.test_nets = [
            TestNetFile(test, device) for test in net.tests if isinstance(test, caffe_net.TestNet)
        ]
        # (iteration, every rank's state), from the end of the latest step.
        self._rank_states: tuple[int, list[dict[str, Any]]] = (-1, [])
        # How many on_gradients_ready came before the NCCL object, and so before Caffe's allreduce.
        self._before_allreduce = 0
        if self._type not in (None, config.type):
            self._log.warning(
                f"{self._type}Solver was given a file whose type is {config.type}. Unlike Caffe, "
                f"fastdp follows the file, and trains with {config.type}."
            )

    @property
    def param(self) -> SolverConfig:
        return self._config

    def add_callback(
        self, callback: Any, on_gradients_ready: Callable[[], object] | None = None
    ) -> None:
        """Takes an NCCL object, or two functions: for an iteration's start, and gradients ready."""
        if isinstance(callback, NCCL):
            self._before_allreduce = len(self._callbacks["on_gradients_ready"])
            if self._before_allreduce:
                self._trainer.layers.timed_on = self._trainer.device
            return
        if not callable(callback) or not callable(on_gradients_ready):
            raise InputError("add_callback takes an NCCL object, or two functions.")
        self._callbacks["on_start"].append(callback)
        self._callbacks["on_gradients_ready"].append(on_gradients_ready)

    def step(self, n: int = 1) -> None:
        with self._training():
            super().step(n)

    def apply_update(self) -> None:
        """Makes one update from the weights' diffs, which count as the sum of iter_size passes."""
        self._connected().all_gather_scalars(Call.STEP, self.iter)
        self.net._diffs.drop_gradients()
        self._trainer.take_gradients(DIFFS)
        self.net._diffs.show_gradients()
        self._trainer.update()
        self.lr = self._trainer.rate
        self._gather_rank_states()
        self._sync()

    def share_weights(self, net: Net) -> None:
        """From now on, `net` uses the weights of the solver's net."""
        if not isinstance(self.net, Net):
            raise InputError("share_weights needs a solver whose net is a Caffe net file.")
        net.share_with(self.net)

    def solve(self, resume_file: str | os.PathLike[str] | None = None) -> None:
        if resume_file:
            self.restore(resume_file)
        with self._training():
            super().solve()

    def restore(self, path: str | os.PathLike[str]) -> None:
        self._sync()
        super().restore(path)
        self._rank_states = (-1, [])
        self._sync()

    def snapshot(self) -> Path:
        """Rank 0 writes it alone. On the other ranks this does nothing."""
        if self._rank == 0:
            self._sync()
            iteration, states = self._rank_states
            others = states[1:] if iteration == self.iter else []
            if len(others) < self._world_size - 1:
                self._log.warning(
                    "The other ranks' random state is known only after step() or solve(), so "
                    "resuming from this snapshot will not be bit-identical."
                )
            self._write_snapshot([self._trainer.rank_state(), *others])
        self._latest_snapshot = snapshot.path_at(self._prefix, self.iter)
        return self._latest_snapshot

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        # Under force_backward, a script can supply the outputs' diffs in place of a loss.
        if not (isinstance(self.net, Net) and self.net.model.definition.net.force_backward):
            caffe_net.require_loss(self.net)
        try:
            yield
        finally:
            self.net._diffs.is_locked = False
        self._gather_rank_states()
        self._sync()

    def _sync(self) -> None:
        self.net._sync()
        for net in self.test_nets:
            net._sync()

    def _gather_rank_states(self) -> None:
        """Hands rank 0 what it would otherwise have to ask for in `snapshot`."""
        if self._world_size > 1:
            states = self._connected().all_gather_object(
                Call.STEP, self.iter, self._trainer.rank_state()
            )
            self._rank_states = self.iter, states

    def _join_group(self, store_path: str) -> None:
        if dist.is_initialized() or self._trainer.fused:
            raise InputError(
                "This process has already joined a group, or its solver has trained alone. Call "
                "NCCL(solver, uid) once in each process, before the first step."
            )
        store = dist.FileStore(store_path, self._world_size)
        if store.add(f"rank {self._rank}", 1) > 1:
            raise InputError(
                f"Two processes have joined this uid as rank {self._rank}. Give each its own with "
                "set_solver_rank, before making the solver, and take a new uid for each run."
            )
        try:
            join_local_group(store, self._rank, self._world_size, self._trainer.device)
        except RuntimeError as error:
            raise collective_error("NCCL(solver, uid)", error) from error
        self._fuse()

    def _fuse(self) -> None:
        self._sync()
        # Rank 0 must be able to read all of the state alone, which GPUs allow only unsharded.
        options = {"shard": False} if self._trainer.device.type == "cuda" else {}
        self._connect(SolverGroup(self._trainer.device, options), options)
        self._sync()

    def _connected(self) -> SolverGroup:
        if self._trainer.fused is None:
            if self._world_size > 1:
                raise TrainingError(
                    f"The solver count is {self._world_size}. Call caffe.NCCL(solver, uid) in "
                    "every process before training."
                )
            self._fuse()
        self._sync()
        return super()._connected()

    def _call(self, event: str) -> None:
        net, callbacks = self.net, self._callbacks[event]
        if event == "on_start":
            net.clear_param_diffs()
            self._run_callbacks(callbacks)
            net._before_passes()
            return
        net._after_passes()
        net._diffs.show_gradients()
        # The engine has already waited for the other ranks, at the end of the backward pass. A
        # script times that wait between two callbacks, so the first one's timers are set back.
        with timers_set_to(self._trainer.layers.end_of_backward):
            self._run_callbacks(callbacks[: self._before_allreduce])
        self._run_callbacks(callbacks[self._before_allreduce :])
        net._diffs.write_to_gradients()

    def _run_callbacks(self, callbacks: list[Callable[[], object]]) -> None:
        if callbacks:
            self._sync()
            for callback in callbacks:
                callback()
            self._sync()

    def _broadcast(self) -> None:
        group, model = self._connected(), self.net.model
        group.all_gather_scalars(Call.BCAST, self.iter)
        if group.size > 1:
            overwrite_through([*model.parameters(), *model.buffers()], group.ranks.broadcast)
        self._sync()


def _read(path: str | os.PathLike[str], default_type: str | None) -> SolverConfig:
    from fastdp.solver.config import reader  # late, since it imports protobuf

    return reader.read_file(SolverConfig, path, default_type=default_type)


def _prepare_process(rank: int, device: torch.device) -> None:
    """Undoes what a forked process inherits, and a rank must not have."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # torch rebuilds its thread pool at the first use after a fork, without a lock. That must not be
    # left to autograd, whose threads, one for each GPU, would all try at once and abort.
    torch.set_num_threads(torch.get_num_threads())
    # Every fork begins with its parent's generators, and would draw the same dropout masks.
    if rank:
        randomness.seed((torch.initial_seed() + rank) % 2**63)
    # A daemon may not start a DataLoader's workers. Its parent ends it all the same.
    if multiprocessing.parent_process():
        multiprocessing.current_process().daemon = False


def get_solver(path: str | os.PathLike[str]) -> CaffeSolver:
    return CaffeSolver(path)


class SGDSolver(CaffeSolver):
    """Like the other five, it gives way to a `type` in the file, and says so if that differs."""

    _type = "SGD"


class NesterovSolver(CaffeSolver):
    _type = "Nesterov"


class AdaGradSolver(CaffeSolver):
    _type = "AdaGrad"


class RMSPropSolver(CaffeSolver):
    _type = "RMSProp"


class AdaDeltaSolver(CaffeSolver):
    _type = "AdaDelta"


class AdamSolver(CaffeSolver):
    _type = "Adam"
