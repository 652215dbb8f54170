"""`fastdp train`: checks all that it can, chooses devices, and runs a Solver on each rank."""

import contextlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from fastdp import files
from fastdp.errors import FastdpError, InputError
from fastdp.messages import warn, warn_plainly
from fastdp.monitor import diagnosis
from fastdp.monitor.records import Record
from fastdp.monitor.run import runs_in
from fastdp.parallel.cluster.launch import spawn
from fastdp.parallel.options import Averaging
from fastdp.solver import checks, net_file, reader, signals, snapshot, start
from fastdp.solver.archive import DamagedError
from fastdp.solver.config import SolverConfig
from fastdp.solver.devices import choose, is_launched, launched_rank
from fastdp.solver.solver import Solver
from fastdp.solver.timing import Timing


@dataclass
class Job:
    config: SolverConfig
    # Newest first. The first that is not damaged is restored.
    snapshots: list[Path]
    run_dir: Path | None
    timing: bool
    averaging: Averaging | None
    tensorboard: bool
    # One for each rank on this machine.
    devices: list[torch.device]


def train(
    *,
    solver: str,
    gpus: str | None,
    ranks: int | None,
    net: str | None,
    snapshot_path: Path | None,
    resume: bool,
    weights: Sequence[str],
    settings: Sequence[str],
    run_dir: Path | None,
    timing: bool,
    average_every: int | None,
    tensorboard: bool,
) -> None:
    if tensorboard and not run_dir:
        raise InputError("TensorBoard's files go into the run's folder. Pass --run-dir too.")
    if snapshot_path and weights:
        raise InputError("A snapshot has its own weights. Pass --snapshot or --weights, not both.")
    config = reader.read_file(solver, settings)
    if net is not None:
        for name in checks.TRAIN_NET_FIELDS:
            setattr(config, name, None)
        config.net = os.path.abspath(net)
    checks.check_trainable(config)
    net_file.find(config)
    devices = choose(config, gpus, ranks)
    config.solver_mode = "GPU" if devices[0].type == "cuda" else "CPU"

    prefix = snapshot.prefix(config, run_dir)
    snapshots = [snapshot_path] if snapshot_path else snapshot.newest_first(prefix)
    if resume and not snapshots:
        warn(f"There is no snapshot at {files.shown(prefix)}_iter_*. Starting at iteration 0.")
    elif snapshots and not resume and not snapshot_path:
        warn(
            f"{files.shown(snapshots[0])} is from an earlier run, whose snapshots this one may "
            "overwrite. To go on from it, stop now and pass --resume."
        )
        snapshots = []
    config.weights = [] if snapshots else list(weights) or config.weights
    for path in [*snapshots[:1], *start.initial_weights(config)]:
        files.read(path, 0)

    averaging = Averaging(average_every) if average_every else None
    job = Job(config, snapshots, run_dir, timing, averaging, tensorboard, devices)
    if is_launched():
        with launched_rank(devices) as place:
            _run(*place, job)
    elif len(devices) == 1:
        _run(0, 1, devices[0], job)
    else:
        _spawn(job)


def _spawn(job: Job) -> None:
    def forward(number: int, _: object) -> None:
        children = multiprocessing.active_children()
        if not children and number != signal.SIGHUP:
            raise KeyboardInterrupt
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid or os.getpid(), number)

    with signals.handled_by(forward):
        spawn(_run_spawned, (job,), devices=job.devices)


def _run_spawned(rank: int, world_size: int, job: Job) -> None:
    warn_plainly(f"rank {rank}: " if rank else "")
    # A loader's workers start as they would in a script, not as this process did.
    multiprocessing.set_start_method(None, force=True)
    try:
        _run(rank, world_size, job.devices[rank], job)
    except KeyboardInterrupt:
        sys.exit("Interrupted before a snapshot could be written.")
    except FastdpError as error:
        sys.exit(str(error))  # which `spawn` reports with no traceback
    finally:
        # The launcher's copy of a Ctrl-C may still be on its way.
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _run(rank: int, world_size: int, device: torch.device, job: Job) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    net = net_file.build(job.config, rank, world_size)
    net.model.to(device)
    records: list[Record] = []

    def keep(record: Record) -> None:
        records.append({key: value for key, value in record.items() if key != "norms"})

    destinations = [keep, *["tensorboard"] * job.tensorboard]
    solver = Solver(
        job.config,
        net,
        job.run_dir,
        monitor={"destinations": destinations},
        averaging=job.averaging,
    )
    for path in job.snapshots:
        try:
            solver.restore(path)
            break
        except DamagedError as error:
            # Starting afresh would overwrite what may yet be recovered.
            if path == job.snapshots[-1]:
                raise
            solver._log.warning(f"Skipping a snapshot: {error}")
    if job.timing and rank == 0:
        solver._timing = Timing(solver._trainer.layers, device, solver._log)
    solver.solve()
    if solver._timing:
        solver._timing.report()
    for run in runs_in(records):
        for line in diagnosis.as_text(diagnosis.diagnose(run)).splitlines():
            solver._log.info(line)
