"""`fastdp bench`: checks the options, runs the race on each rank, and prints rank 0's result."""

import contextlib
import functools
import json
import os
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from fastdp.bench import formats, race, workload
from fastdp.bench.contenders import PEERS, with_fastdp
from fastdp.errors import FastdpError, InputError, TrainingError
from fastdp.messages import did_you_mean, quoted, warn_plainly
from fastdp.monitor.environment import describe
from fastdp.parallel.cluster.launch import spawn
from fastdp.solver.config import SolverConfig
from fastdp.solver.devices import choose, is_launched, launched_rank

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_SHORT_DTYPES = {"fp32": "float32", "float": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class Job:
    model: str
    batch_size: int | None
    dtype: str
    forward_only: bool
    peers: list[str]
    steps: int


def bench(
    *,
    model: str,
    gpus: str | None,
    ranks: int | None,
    batch_size: int | None,
    dtype: str,
    forward_only: bool,
    against: str,
    steps: int,
    format_name: str,
) -> None:
    workload.check(model)
    dtype = _one_of(DTYPES, _SHORT_DTYPES.get(dtype.lower(), dtype), "--dtype")
    peers = [_one_of(PEERS, name, "--against") for name in against.split(",") if name.strip()]
    job = Job(model, batch_size, dtype, forward_only, list(dict.fromkeys(peers)), steps)
    mode = "GPU" if torch.cuda.device_count() else "CPU"
    devices = choose(SolverConfig(solver_mode=mode), gpus, ranks, cause="The launcher")
    with _stdout_on_stderr():
        if is_launched():
            with launched_rank(devices) as (rank, world_size, device):
                result = _measure(rank, world_size, device, job)
        else:
            rank, result = 0, _spawn(job, devices)
    if rank == 0:
        print(formats.FORMATS[format_name](result))


def _one_of(choices: dict[str, Any], given: str, option: str) -> str:
    if (name := given.strip().lower()) not in choices:
        raise InputError(
            f"{option} takes {', '.join(choices)}; got {quoted(given)}."
            f"{did_you_mean(name, choices)}"
        )
    return name


@contextlib.contextmanager
def _stdout_on_stderr() -> Iterator[None]:
    """Programs read our stdout, and net files, Gloo and NCCL all print there."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _spawn(job: Job, devices: list[torch.device]) -> formats.Result:
    with open(os.memfd_create("fastdp-bench")) as file:
        path = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
        spawn(_measure_spawned, (devices, job, path), devices=devices)
        result: formats.Result = json.load(file)
    return result


def _measure_spawned(
    rank: int, world_size: int, devices: list[torch.device], job: Job, path: Path
) -> None:
    warn_plainly(f"rank {rank}: " if rank else "")
    try:
        result = _measure(rank, world_size, devices[rank], job)
    except FastdpError as error:
        sys.exit(str(error))  # which `spawn` reports with no traceback
    if rank == 0:
        path.write_text(json.dumps(result))


def _measure(rank: int, world_size: int, device: torch.device, job: Job) -> formats.Result:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    # Inference takes that path only in layers without hooks, so not for every contender.
    torch.backends.mha.set_fastpath_enabled(False)
    load = workload.build(job.model, job.batch_size, DTYPES[job.dtype], device)
    contenders = {"fastdp": with_fastdp(load)} | {name: PEERS[name](load) for name in job.peers}
    turns = {}
    for name, contender in contenders.items():
        contender.model.train(not job.forward_only)
        step = contender.infer if job.forward_only else contender.train
        turns[name] = race.back_to_back(functools.partial(step, load.batch), device)
    total = len(turns) * len(race.turn_lengths(job.steps))
    with tqdm(total=total, unit="turn", leave=False, disable=True if rank else None) as bar:
        times = race.race(turns, job.steps, bar.update)

    ours, rows = contenders["fastdp"], {}
    for name, contender in contenders.items():
        gap = race.gap(load.model.parameters(), ours.weights(), contender.weights())
        if gap > race.TOLERANCE[DTYPES[job.dtype]]:
            raise TrainingError(_different_weights(name, gap))
        mean = statistics.fmean(times[name].ms)
        rows[name] = {
            "median_ms": times[name].median,
            "quartiles_ms": times[name].quartiles,
            "mean_ms": mean,
            "samples_per_second": 1e3 * load.batch_size * world_size / mean,
            "speed_up": times[name].over(times["fastdp"]),
            "weight_gap": gap,
            "ms": times[name].ms,
        }
    stats = ours.model.stats()  # type: ignore[operator]
    return {
        "version": formats.VERSION,
        "model": job.model,
        "title": load.title,
        "parameters": sum(parameter.numel() for parameter in load.model.parameters()),
        "phase": "inference" if job.forward_only else "training",
        "dtype": job.dtype,
        "batch_size": load.batch_size,
        "ranks": world_size,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "engine": {key: stats[key] for key in ("transport", "shard", "overlap")},
        "environment": describe(),
        "contenders": rows,
    }


def _different_weights(name: str, gap: float) -> str:
    if name == "fastdp":
        return "The weights are no longer finite. Check the loss, or pass a wider --dtype."
    return (
        f"fastdp and {name} did not reach the same weights, so their times cannot be compared: "
        f"they are {gap:.0%} as far apart as they have moved. A model that amplifies rounding "
        "errors needs fewer --steps, and one with a generator of its own must not share it "
        "between copies."
    )
