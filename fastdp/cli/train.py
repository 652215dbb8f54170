"""`fastdp train`: checks all that it can, chooses devices, and runs a Solver on each rank."""

import argparse
import functools
import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fastdp import files
from fastdp.cli import devices, engine, memory, net_files
from fastdp.cli.launch import run_on_ranks
from fastdp.dropin.settings import check as check_options
from fastdp.errors import DamagedError, InputError
from fastdp.messages import warn
from fastdp.monitor import diagnosis
from fastdp.monitor.records import Record
from fastdp.monitor.run import runs_in
from fastdp.netfile.graph import Graph
from fastdp.solver import caffe_net, loading, python_net
from fastdp.solver.checkpoint import snapshot
from fastdp.solver.checkpoint.weights import paths_in
from fastdp.solver.config import SolverConfig, checks, reader
from fastdp.solver.config.fields import TRAIN_NET_FIELDS
from fastdp.solver.solver import Solver
from fastdp.solver.timing import Timing

SUMMARY = "train a net as a Caffe solver file says"


@dataclass
class Job:
    config: SolverConfig
    # Newest first. The first that is not damaged is restored.
    snapshots: list[Path]
    run_dir: Path | None
    timing: bool
    fuse_options: dict[str, Any]
    tensorboard: bool
    layer_files: Sequence[Path]
    is_checked: bool
    signal_effects: dict[int, str]


def define(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("solver", nargs="?", help="the solver file")
    which.add_argument(
        "--solver", metavar="F", dest="named_solver", help="the same, as `caffe train` takes it"
    )
    devices.define_options(parser)
    parser.add_argument("--net", metavar="F", help="a net file, in place of the solver's")
    net_files.define_options(parser)
    net_files.define_state(parser, default_level=None)
    start = parser.add_mutually_exclusive_group()
    start.add_argument(
        "--snapshot",
        metavar="F",
        dest="snapshot_path",
        type=Path,
        help="go on from this snapshot or .solverstate",
    )
    start.add_argument(
        "--resume", action="store_true", help="go on from the newest snapshot, if there is one"
    )
    parser.add_argument(
        "--weights",
        metavar="F",
        action="append",
        default=[],
        help="start from the matching layers of a snapshot, safetensors or .caffemodel file",
    )
    parser.add_argument(
        "--set",
        metavar="FIELD=VALUE",
        dest="settings",
        action="append",
        default=[],
        help="replace a field of the solver file; may be repeated",
    )
    parser.add_argument(
        "--run-dir", metavar="D", type=Path, help="a folder for the log and the statistics"
    )
    parser.add_argument(
        "--tensorboard",
        action="store_true",
        help="also write TensorBoard's files to the run folder",
    )
    parser.add_argument(
        "--timing", action="store_true", help="print each layer's time, and the exposed allreduce"
    )
    for name, effect in (("sigint", "stop"), ("sighup", "snapshot")):
        parser.add_argument(
            f"--{name}_effect",
            choices=("stop", "snapshot", "none"),
            default=effect,
            help=f"what {name.upper()} does (default: {effect})",
        )
    engine.define_options(parser, for_script=False)


def run(
    *,
    solver: str | None,
    named_solver: str | None,
    gpus: str | None,
    ranks: int | None,
    net: str | None,
    layer_files: Sequence[Path],
    level: int | None,
    stages: Sequence[str],
    snapshot_path: Path | None,
    resume: bool,
    weights: Sequence[str],
    settings: Sequence[str],
    run_dir: Path | None,
    timing: bool,
    tensorboard: bool,
    sigint_effect: str,
    sighup_effect: str,
    **flags: Any,
) -> None:
    options = engine.options_of(flags)
    check_options(options)
    if tensorboard and not run_dir:
        raise InputError("TensorBoard's files go into the run's folder. Pass --run-dir too.")
    if snapshot_path and weights:
        raise InputError("A snapshot has its own weights. Pass --snapshot or --weights, not both.")
    config = reader.read_file(SolverConfig, solver or named_solver or "", settings)
    if level is not None or stages:
        state = config.train_state or {}
        state |= {} if level is None else {"level": level}
        config.train_state = state | {"stage": [*state.get("stage", ()), *stages]}
    if net is not None:
        for name in TRAIN_NET_FIELDS:
            setattr(config, name, None)
        config.net = os.path.abspath(net)
    checks.check_trainable(config)
    if is_python := loading.is_python(config):
        python_net.find(config)
    chosen = devices.choose(gpus, ranks, config.device_id if config.solver_mode == "GPU" else None)
    config.solver_mode = "GPU" if chosen[0].type == "cuda" else "CPU"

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
    for path in [*snapshots[:1], *paths_in(config.weights)]:
        files.read(path, 0)

    is_checked = is_python or net_files.check_before_ranks(
        chosen, lambda: _trial_graphs(config, layer_files)
    )
    effects: dict[int, str] = {signal.SIGINT: sigint_effect, signal.SIGHUP: sighup_effect}
    job = Job(
        config, snapshots, run_dir, timing, options, tensorboard, layer_files, is_checked, effects
    )
    run_on_ranks(functools.partial(_train, job), chosen, handles_signals=True)


def _trial_graphs(config: SolverConfig, layer_files: Sequence[Path]) -> list[Graph]:
    net_files.run_layer_files(layer_files)
    net = caffe_net.build(config, 0, 1)
    caffe_net.require_loss(net)
    for path in paths_in(config.weights):
        net.copy_from(path)
    return caffe_net.graphs(net)


@memory.explained()
def _train(job: Job, rank: int, world_size: int, device: torch.device) -> None:
    net_files.run_layer_files(job.layer_files)
    net = loading.build(job.config, rank, world_size, device)
    for graph in () if job.is_checked or rank else caffe_net.graphs(net):
        graph.verify()
    records: list[Record] = []

    def keep(record: Record) -> None:
        records.append({key: value for key, value in record.items() if key != "norms"})

    destinations = [keep, *["tensorboard"] * job.tensorboard]
    solver = Solver(
        job.config,
        net,
        job.run_dir,
        monitor={"destinations": destinations},
        **job.fuse_options,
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
    solver._requests.effects |= job.signal_effects
    solver.solve()
    if solver._timing:
        solver._timing.report()
    for run in runs_in(records):
        for line in diagnosis.as_text(diagnosis.diagnose(run)).splitlines():
            solver._log.info(line)
