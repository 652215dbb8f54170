"""Monitor: statistics for a training loop."""

import contextlib
import itertools
import os
import secrets
import socket
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastdp.data.prefetcher import Prefetcher
from fastdp.errors import FastdpError, InputError, TrainingError
from fastdp.messages import printable
from fastdp.monitor import environment, records
from fastdp.monitor.delivery import Collector, Destination, RecordChannel, Sender
from fastdp.monitor.interval import Scalars
from fastdp.monitor.nvml import GpuSampler
from fastdp.monitor.recorder import Recorder
from fastdp.monitor.schema import PARTS
from fastdp.monitor.tensorboard import TensorBoard
from fastdp.parallel.peers import Peers
from fastdp.parallel.wrapper import DistributedDataParallel, coordinator_of

T = TypeVar("T")

_END: Any = object()
# How long rank 0 waits for the others' last records. After an error they may be waiting for it.
_TIMEOUT = 30
_TIMEOUT_AT_EXIT = 3
_TIMEOUT_AFTER_ERROR = 0.5


class Monitor:
    """Records where each step's time goes, for `fastdp diagnose` and `fastdp report`.

    Make one on every rank, after `fuse`. It sees forward, backward and `optimizer.step()` by
    itself. Close it, or use it in a `with`; otherwise it closes when Python exits.

    Args:
        model: What `fuse` returned.
        run_dir: Where rank 0 appends every rank's records to stats.jsonl. None writes no file.
        interval: Steps per record. By default 1 for ten steps, 10 up to step 1000, then 100.
        norms: Whether to record the norms of each parameter's weights, gradient and update, in
            each interval's last step, for which rank 0 copies the weights. With overlap="update"
            the gradient's is missing.
        destinations: Where else records go: "tensorboard", or a function that takes each record.
            Rank 0's are called on a thread, and closed at the end if they have a `close`.
            If one raises, there is a warning and training goes on.
        config: Settings to store with the run.
        first_step: The number of steps before this one, for a run that resumes.
    """

    def __init__(
        self,
        model: DistributedDataParallel,
        run_dir: str | os.PathLike[str] | None,
        *,
        interval: int | None = None,
        norms: bool = False,
        destinations: Sequence[Destination | str] = (),
        config: Mapping[str, Any] | None = None,
        first_step: int = 0,
    ) -> None:
        try:
            coordinator = coordinator_of(model)
        except FastdpError:
            raise InputError(
                f"model is a {type(model).__name__} with no engine. Pass what fastdp.fuse() "
                "returned, before its close()."
            ) from None
        if coordinator.observer:
            raise InputError("This model already has a Monitor. Close that one first.")
        _check(run_dir, interval, destinations, config, first_step)
        folder = None if run_dir is None else Path(run_dir).absolute()
        ranks, device = coordinator.peers, coordinator.device
        run, opened = _start_run(ranks, folder, destinations, f"{interval=}, norms={bool(norms)}")

        sampler = None
        if device.type == "cuda":
            sampler = GpuSampler(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        channel = _channel(ranks, folder, opened, sampler)
        named = self._named_model(model)
        start = {
            "worker": f"{socket.gethostname()}:{os.getpid()}",
            "world_size": ranks.size,
            "device": str(device),
            "engine": {key: model.stats()[key] for key in ("transport", "shard", "overlap")}
            | ({"compress": compress} if (compress := model.stats()["compress"]) else {})
            | (
                {"averaging": averaging.every}
                if (averaging := coordinator.options.averaging)
                else {}
            ),
            "environment": environment.describe() if ranks.rank else environment.environment(),
            "model": _describe(named),
            "config": records.plain(dict(config or {})),
        }
        head = {"run": run, "rank": ranks.rank}
        self._recorder = recorder = Recorder(coordinator, named, head, channel.send, sampler)
        recorder.step, recorder.interval, recorder.wants_norms = first_step, interval, norms
        recorder.emit("start", first_step, start | {"optimizers": recorder.describe_optimizers()})
        self._scores: Scalars | None = None
        self._channel, self._sampler = channel, sampler
        channel.thread.start()
        # Unlike atexit, this also runs when a multiprocessing child ends, and not in forks.
        self._at_exit = Finalize(None, self._close_at_exit, exitpriority=10)

    def _named_model(self, model: DistributedDataParallel) -> nn.Module:
        """The module whose class and parameter names the user knows."""
        return model.module

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """Yields `loader`'s batches. It times each wait, and counts each first array's rows."""
        prefetcher = loader if isinstance(loader, Prefetcher) else None
        source = loader if prefetcher is None else prefetcher.iterable
        # Opened by the first fetch, since starting a loader's workers is a wait for data too.
        batches = itertools.chain(loader)
        while True:
            depth = None if prefetcher is None else prefetcher.depth
            batch = self._open().fetch(lambda: next(batches, _END), source, depth)
            if batch is _END:
                return
            yield batch

    def log(self, /, **scalars: float | Tensor) -> None:
        """Records each value's mean over the interval, or over the `phase("test")` it is in.

        Pass a GPU's tensors as they are: they are read later, and `.item()` would stall it.
        """
        scalars_so_far = self._open().current.scalars if self._scores is None else self._scores
        for name, value in scalars.items():
            scalars_so_far.add(name, value)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Counts the time inside as "test", "snapshot", or another part of the step."""
        if name not in PARTS:
            raise InputError(f"phase is {name!r}. Pass one of: {', '.join(PARTS)}.")
        recorder, outer = self._open(), self._scores
        if name == "test":
            self._scores = Scalars()
        try:
            with recorder.phase(name):
                yield
            if name == "test" and self._scores:
                recorder.emit_test(self._scores)
        finally:
            self._scores = outer

    def _open(self) -> Recorder:
        if not self._at_exit.still_active():
            raise TrainingError("This Monitor is closed. Make a new one.")
        return self._recorder

    def close(self) -> None:
        """Writes the last records. Call it on every rank."""
        self.__exit__(None)

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._at_exit.still_active():
            self._at_exit.cancel()
            self._close(*(("failed", _TIMEOUT_AFTER_ERROR) if error else ("finished", _TIMEOUT)))

    def _close_at_exit(self) -> None:
        # Python keeps an uncaught exception there.
        self._close("failed" if hasattr(sys, "last_value") else "finished", _TIMEOUT_AT_EXIT)

    def _close(self, status: str, timeout: float) -> None:
        recorder = self._recorder
        # A GPU that has failed raises here too, which must not hide the script's own error.
        with contextlib.suppress(RuntimeError):
            recorder.close(timeout)
        recorder.emit("end", recorder.step, {"status": status})
        self._channel.close(timeout)
        if self._sampler:
            self._sampler.close()


def _check(run_dir: Any, interval: Any, destinations: Any, config: Any, first_step: Any) -> None:
    if run_dir is not None and not isinstance(run_dir, str | os.PathLike):
        raise InputError(f"run_dir is a {type(run_dir).__name__}. Pass a folder's path.")
    if interval is not None and (type(interval) is not int or interval < 1):
        raise InputError(f"interval is {interval!r}. Pass a number of steps, 1 or more.")
    if type(first_step) is not int or first_step < 0:
        raise InputError(f"first_step is {first_step!r}. Pass a number of steps, 0 or more.")
    if config is not None and not isinstance(config, Mapping):
        raise InputError(f"config is a {type(config).__name__}. Pass a dict, such as vars(args).")
    if not isinstance(destinations, list | tuple) or not all(
        callable(destination) or destination == "tensorboard" for destination in destinations
    ):
        raise InputError(
            f"destinations is {destinations!r}. Pass a list of 'tensorboard' and functions that "
            "take a record."
        )
    if run_dir is None and "tensorboard" in destinations:
        raise InputError("TensorBoard's files go into the run's folder. Name one.")


def _start_run(
    ranks: Peers, folder: Path | None, wanted: Sequence[Destination | str], options: str
) -> tuple[str, list[Destination]]:
    """Collective. Returns the run's id and rank 0's destinations, or raises on every rank."""
    ranks.require_same(
        [options],
        lambda first, rank, theirs: InputError(
            f"Monitor has {first} on rank 0 and {theirs} on rank {rank}. Pass the same on every "
            "rank."
        ),
    )
    opened: list[Destination] = []
    problem = None
    try:
        if ranks.rank == 0:
            opened = [destination for destination in wanted if callable(destination)]
        if ranks.rank == 0 and folder:
            opened.insert(0, records.JsonLines(folder / records.FILE_NAME))
            opened += [TensorBoard(folder)] if "tensorboard" in wanted else []
    except InputError as error:
        problem = str(error)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        problem = f"Cannot write statistics to {printable(str(folder))}: {reason}. Change run_dir."
    run, problem = ranks.all_gather_json((secrets.token_hex(8), problem))[0]
    if problem:
        raise InputError(problem)
    return run, opened


def _channel(
    ranks: Peers, folder: Path | None, opened: list[Destination], sampler: GpuSampler | None
) -> RecordChannel:
    tick = sampler.sample if sampler else lambda: None
    if ranks.group is None or ranks.size == 1:
        return Collector(None, tick, 1, opened)
    store = ranks.private_store()
    if ranks.rank == 0:
        return Collector(store, tick, ranks.size, opened)
    return Sender(store, tick, ranks.rank, folder)


def _describe(model: nn.Module) -> dict[str, Any]:
    parameters = [
        {"name": name, "shape": list(p.shape), "count": p.numel(), "trainable": p.requires_grad}
        | {"dtype": str(p.dtype).removeprefix("torch.")}
        for name, p in model.named_parameters()
    ]
    count = sum(p.numel() for p in model.parameters())
    return {"class": type(model).__name__, "count": count, "parameters": parameters}
