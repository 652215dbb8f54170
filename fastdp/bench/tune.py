"""One rank's part of `fastdp bench --tune`: finds the fastest schedule for a model on its ranks.

Each candidate races the defaults alone. So only two trained copies of the model are in memory, and
a machine's slow spells cancel out of every gain.
"""

import contextlib
import functools
import gc
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from fastdp.bench import race, workload
from fastdp.bench.contenders import Contender, with_fastdp
from fastdp.bench.measure import DTYPES, Job
from fastdp.errors import InputError, TrainingError, UnavailableError
from fastdp.messages import printable
from fastdp.parallel.options import CODEC_BITS
from fastdp.tensors import is_plain, tensors_in

VERSION = 1

Options = dict[str, Any]
Row = dict[str, Any]

_TRANSPORTS = {"cpu": ("peer", "gloo"), "cuda": ("nccl", "peer")}
_SCHEDULES: tuple[Options, ...] = (
    {},
    {"overlap": "none"},
    {"overlap": "reduce"},
    {"shard": True},
    {"overlap": "forward"},
)
_BUCKET_MB = (1, 5, 25, 100)
_RESTRICTS = "restricts the script: it may not read or clip .grad"
_ROUNDS = "changes the numbers: gradients are rounded to {} bits"
_BITS = {"bf16": 16} | CODEC_BITS


def fuse_line(options: Options) -> str:
    given = "".join(f", {name}={value!r}".replace("'", '"') for name, value in options.items())
    return f"fastdp.fuse(model, optimizer{given})"


def _held_bytes(contender: Contender) -> int:
    """What a schedule changes: the optimizer's state, and the buckets for the gradients."""
    model: Any = contender.model
    optimizers = filter(None, (contender.optimizer, contender.second))
    entries = [entry for optimizer in optimizers for entry in optimizer.state.values()]
    whole, stats = sum(t.nbytes for t in tensors_in(entries) if is_plain(t)), model.stats()
    return int(whole + stats["sharded_state_bytes"] + stats["bucket_bytes"])


def _in_force(contender: Contender) -> tuple[object, ...]:
    """Equal for options that come to the same thing."""
    stats = contender.model.stats()  # type: ignore[operator]
    in_shared_memory = stats["transport"] == "peer" and next(contender.model.parameters()).is_cpu
    overlap = "reduce" if in_shared_memory and stats["overlap"] == "forward" else stats["overlap"]
    return overlap, *(stats[key] for key in ("transport", "shard", "buckets", "compress"))


def whole_turn(contender: Contender, turn: race.Turn, device: torch.device) -> race.Turn:
    """Leaves no gather pending, which would take the link from the next contender."""

    def run(steps: int) -> list[float]:
        seconds = turn(steps)
        list(contender.weights())
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return seconds

    return run


class _Search:
    def __init__(self, job: Job, device: torch.device, bar: "tqdm[Any]") -> None:
        self._job, self._device, self._bar = job, device, bar
        self.load = workload.build(job.model, job.batch_size, DTYPES[job.dtype], device)
        self._group = dist.new_group()  # two models on one group would not overlap
        self._seen: set[tuple[object, ...]] = set()
        self.rows: list[Row] = []

    def best(self) -> Row:
        """Of those with no caveat. The first row is the defaults."""
        best = self.rows[0]
        for row in self.rows:
            if not row["caveats"] and row["gain"] >= race.LEAST_GAIN * best["gain"]:
                best = row
        return best

    def try_out(self, options: Options, *caveats: str) -> None:
        gc.collect()  # the last race's models
        with contextlib.suppress(UnavailableError):  # a transport that these ranks cannot use
            candidate = with_fastdp(self.load, process_group=self._group, **options)
            if _in_force(candidate) not in self._seen:
                self._seen.add(_in_force(candidate))
                self._bar.set_description(fuse_line(options))
                self.rows.append(self._measure(candidate, options) | {"caveats": list(caveats)})

    def _measure(self, candidate: Contender, options: Options) -> Row:
        pair = {"candidate": candidate} | ({"defaults": with_fastdp(self.load)} if options else {})
        turns = {name: self._turn(contender) for name, contender in pair.items()}
        times = race.race(turns, self._job.steps, self._bar.update)
        defaults = "defaults" if options else "candidate"
        gap = race.gap(self.load.model.parameters(), pair[defaults].weights(), candidate.weights())
        # No tolerance can judge an option that rounds, so its gap is only shown.
        is_lossy = "compress" in options
        if gap == math.inf or (gap > race.TOLERANCE[DTYPES[self._job.dtype]] and not is_lossy):
            raise TrainingError(
                f"{fuse_line(options)} did not reach the weights that the defaults reach, or they "
                "are no longer finite. A model that amplifies rounding errors needs fewer --steps."
            )
        return {
            "options": options,
            "transport": candidate.model.stats()["transport"],  # type: ignore[operator]
            "median_ms": times["candidate"].median,
            "gain": times[defaults].over(times["candidate"]),
            "weight_gap": gap,
            "held_bytes": _held_bytes(candidate),
        }

    def _turn(self, contender: Contender) -> race.Turn:
        step = functools.partial(contender.train, self.load.batch)
        return whole_turn(contender, race.back_to_back(step, self._device), self._device)


def _candidates(search: _Search, device: torch.device, dtype: str) -> Iterator[tuple[Any, ...]]:
    """Options and caveats. Each stage starts from the best of those before it."""
    yield ({},)
    default = search.rows[0]["transport"]
    for transport in sorted(_TRANSPORTS[device.type], key=default.__ne__):
        chosen = {} if transport == default else {"transport": transport}
        yield from ((chosen | schedule,) for schedule in _SCHEDULES)
    best = search.best()["options"]
    yield from ((best | {"bucket_cap_mb": size},) for size in _BUCKET_MB)
    best = search.best()["options"]
    yield best | {"shard": True, "overlap": "update"}, _RESTRICTS
    for compress, bits in _BITS.items():
        if bits < 8 * DTYPES[dtype].itemsize:
            yield best | {"compress": compress}, _ROUNDS.format(bits)


def tune(job: Job, rank: int, world_size: int, device: torch.device) -> dict[str, Any]:
    if world_size == 1:
        raise InputError("One rank has no schedule to choose. Pass --ranks or --gpus for several.")
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    with tqdm(unit="turn", leave=False, disable=True if rank else None) as bar:
        search = _Search(job, device, bar)
        for options, *caveats in _candidates(search, device, job.dtype):
            search.try_out(options, *caveats)
    return {
        "version": VERSION,
        "model": job.model,
        "dtype": job.dtype,
        "batch_size": search.load.batch_size,
        "ranks": world_size,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "schedules": search.rows,
        "best": search.rows.index(search.best()),
    }


def table(result: dict[str, Any]) -> str:
    def line(row: Row) -> str:
        given = fuse_line(row["options"]).removeprefix(fuse_line({})[:-1]).strip(",) ")
        figures = f"{row['median_ms']:10.2f}{row['gain']:7.2f}x{row['held_bytes'] / 2**20:11.1f}"
        return f"{figures}  {given or 'the defaults, on ' + row['transport']}"

    def conditions(row: Row) -> str:
        gap = [f"weight gap {row['weight_gap']:.1e}"] if "compress" in row["options"] else []
        return "; ".join([*row["caveats"], *gap])

    rows = result["schedules"]
    best, fastest_first = rows[result["best"]], sorted(rows, key=lambda row: -row["gain"])
    lines = [
        f"{printable(result['model'])}: {result['dtype']}, batch {result['batch_size']} x "
        f"{result['ranks']} ranks on {result['device']}",
        "",
        f"{'ms a step':>10}{'gain':>8}{'MiB held':>11}  options",
        *(line(row) for row in fastest_first if not row["caveats"]),
        "",
        "These come with a condition:",
        *(f"{line(row)}  [{conditions(row)}]" for row in fastest_first if row["caveats"]),
        "",
        f"The fastest without one has {best['gain']:.2f}x the speed of the defaults, and holds "
        f"{best['held_bytes'] / 2**20:.1f} MiB on each rank where they hold "
        f"{rows[0]['held_bytes'] / 2**20:.1f}:"
        if best["options"]
        else "Nothing without one is clearly faster than the defaults:",
        f"model = {fuse_line(best['options'])}",
    ]
    return "\n".join(lines)
