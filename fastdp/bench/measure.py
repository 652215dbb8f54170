"""One rank's part of `fastdp bench`: times every contender, and compares their weights."""

import functools
import statistics
from dataclasses import dataclass

import torch
from tqdm import tqdm

from fastdp.bench import formats, race, workload
from fastdp.bench.contenders import PEERS, with_fastdp
from fastdp.errors import TrainingError
from fastdp.monitor.environment import describe

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Job:
    model: str
    batch_size: int | None
    dtype: str
    forward_only: bool
    peers: list[str]
    steps: int
    optimizer: str = "adamw"


def measure(job: Job, rank: int, world_size: int, device: torch.device) -> formats.Result:
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    # Inference takes that path only in layers without hooks, so not for every contender.
    torch.backends.mha.set_fastpath_enabled(False)
    load = workload.build(job.model, job.batch_size, DTYPES[job.dtype], device)
    load.optimizer = job.optimizer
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
        "optimizer": job.optimizer,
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
