"""Names what holds a run back."""

import statistics
from typing import Any

from fastdp.monitor import advice
from fastdp.monitor.run import Run

VERSION = 1

# Below this share of the step, a cause is not worth more than a line of evidence.
_THRESHOLD = 0.25
# What a rank does by itself, and so can be slower at than the others.
_OWN_PARTS = ("data", "forward", "backward", "update", "other")

Splits = dict[int, dict[str, float]]


def diagnose(run: Run) -> dict[str, Any]:
    """What `fastdp diagnose --json` prints, up to the last interval that all ranks have reported.

    version, run: 1, and the run's id.
    status: "finished", "failed", or "unfinished" for a run that is still going or was killed.
    bottleneck, share, shares: The bottleneck, its share of the step, and that of every cause.
    max_speedup: The speed-up if the bottleneck took no time; for "compute", if all else took none.
    stragglers: The ranks that the others wait for, slowest first, unless those keep changing.
    summary, advice, evidence: The sentences that the command prints. Their wording may change.
    steps, step_seconds: The number of steps that were used, and their mean time.
    gpu_utilization: NVML's mean, from 0 to 1.
    ranks: Each `rank`, with the `seconds` of each part of its mean step.
    """
    splits, intervals = run.step_splits(), run.steady_intervals()
    judged = _with_hidden_data_waits(run, splits)
    causes = _causes(judged, _launch_bound(run, splits))
    step = sum(causes.values()) or 1e-9
    shares = {cause: seconds / step for cause, seconds in causes.items()}
    worst = max((cause for cause in shares if cause != "compute"), key=shares.__getitem__)
    bottleneck = worst if shares[worst] >= _THRESHOLD else "compute"
    # For "compute", the gain is that of removing everything else.
    remains = shares["compute"] if bottleneck == "compute" else 1 - shares[bottleneck]
    slow = _slow_ranks(judged, causes["straggler"]) if bottleneck == "straggler" else {}
    found = {
        "version": VERSION,
        "run": run.first.start["run"],
        "status": run.status,
        "bottleneck": bottleneck,
        "share": shares[bottleneck],
        "max_speedup": 1 / max(remains, 1e-3),
        "stragglers": list(slow),
        "steps": sum(interval["steps"] for interval in next(iter(intervals.values()))),
        "step_seconds": step,
        "gpu_utilization": run.gpu_mean("utilization"),
        "shares": shares,
        "ranks": [{"rank": rank, "seconds": split} for rank, split in splits.items()],
    }
    return found | advice.explain(found, run, slow)


def _typical(splits: Splits, *parts: str) -> float:
    """The time that at least half of the ranks spend. Any time beyond it counts as straggling."""
    return statistics.median_low(sum(split[part] for part in parts) for split in splits.values())


def _with_hidden_data_waits(run: Run, splits: Splits) -> Splits:
    """Counts a rank's wait for others as a wait for data, if its own prefetching also runs out.

    When several loaders are equally too slow, only the one that is furthest behind shows the wait.
    The other ranks spend that time waiting for its rank, and would otherwise blame a straggler.
    """
    worst, judged = max(split["data"] for split in splits.values()), dict(splits)
    for rank, intervals in run.steady_intervals().items():
        loader, split = intervals[-1].get("loader", {}), splits[rank]
        if (loader.get("prefetched") or loader.get("workers")) and split["data"] >= worst / 10:
            hidden = min(worst - split["data"], split["waiting"])
            judged[rank] = split | {
                "data": split["data"] + hidden,
                "waiting": split["waiting"] - hidden,
            }
    return judged


def _causes(splits: Splits, launch_bound: float) -> dict[str, float]:
    """Divides the step's seconds among the possible bottlenecks."""
    causes = {
        "input": _typical(splits, "data"),
        "straggler": 0.0,
        "communication": _typical(splits, "communication"),
        "update": _typical(splits, "update"),
        "host": _typical(splits, "other") + launch_bound,
        # Often rank 0 does these alone, while the others wait.
        "test": max(split["test"] for split in splits.values()),
        "snapshot": max(split["snapshot"] for split in splits.values()),
        "compute": _typical(splits, "forward", "backward") - launch_bound,
    }
    if len(splits) > 1 or _typical(splits, "waiting"):
        step = statistics.fmean(sum(split.values()) for split in splits.values())
        causes["straggler"] = max(step - sum(causes.values()), 0.0)
    return causes


def _launch_bound(run: Run, splits: Splits) -> float:
    """The seconds of a step's forward and backward passes in which a GPU waits for Python."""
    by_rank = [
        sum(interval.get("gpu", {}).get("launch_bound_seconds", 0.0) for interval in intervals)
        / max(sum(interval["steps"] for interval in intervals), 1)
        for intervals in run.steady_intervals().values()
    ]
    seconds = min(statistics.median_low(by_rank), _typical(splits, "forward", "backward"))
    utilization = run.gpu_mean("utilization")
    if utilization is not None:
        # Some kernels did run meanwhile, and a pass that ends in .item() only seems launch-bound.
        idle = (1 - utilization) * _typical(splits, *next(iter(splits.values())))
        seconds = min(seconds, max(idle - _typical(splits, "data", "other", "snapshot"), 0.0))
    return float(seconds)


def _slow_ranks(splits: Splits, lost: float) -> dict[int, tuple[str, float]]:
    """The ranks that account for the wait, slowest first, with the part they lose most in."""
    typical, parts = _typical(splits, *_OWN_PARTS), {p: _typical(splits, p) for p in _OWN_PARTS}
    behind = {rank: sum(split[p] for p in _OWN_PARTS) - typical for rank, split in splits.items()}
    slow = {}
    for rank in sorted(behind, key=behind.__getitem__, reverse=True):
        if behind[rank] >= lost / 2:
            excess, part = max((splits[rank][p] - parts[p], p) for p in _OWN_PARTS)
            slow[rank] = part, excess
    return slow


def as_text(found: dict[str, Any]) -> str:
    evidence = [f"  {line}" for line in found["evidence"]]
    return "\n".join([f"Bottleneck: {found['bottleneck']}. {found['summary']}", *evidence])
