"""Chooses the runs, and turns what they report into the result that docs/compare.md has."""

import math
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fastdp.bench.race import LEAST_GAIN, Times
from fastdp.compare import weights
from fastdp.compare.runner import Outcome, Runner
from fastdp.compare.team import Team
from fastdp.monitor import diagnosis, traffic
from fastdp.monitor.environment import describe
from fastdp.monitor.run import read_runs

VERSION = 1

_MOST_WARM_UP_STEPS = 5

Options = dict[str, Any]
Row = dict[str, Any]
Result = dict[str, Any]


@dataclass(frozen=True)
class Job:
    command: list[str]
    ranks: int | None  # to start
    steps: int
    candidates: list[Options]  # besides the default. If there are none, the usual ones are tried.
    common: Options  # for every run under fastdp
    name_of: Callable[[Options], str]


def warm_up_steps(steps: int) -> int:
    return min(max(steps // 4, 2), _MOST_WARM_UP_STEPS)


def changes_numbers(options: Options) -> bool:
    keeps_buffers = options.get("forward_sync_buffers") is False
    return keeps_buffers or any(map(options.get, ("compress", "averaging", "master_weights")))


def compare(job: Job, team: Team, say: Callable[[str], object]) -> Result | None:
    """Collective. Only rank 0 gets the result. `say` tells of the progress."""
    with tempfile.TemporaryDirectory(prefix="fastdp-", ignore_cleanup_errors=True) as scratch:
        return _Comparison(job, team, Path(scratch), say).run()


class _Comparison:
    def __init__(self, job: Job, team: Team, scratch: Path, say: Callable[[str], object]) -> None:
        self._job, self._team, self._scratch, self._say = job, team, scratch, say
        self._runner = Runner(job.command, job.ranks, job.steps, team, scratch)

    def run(self) -> Result | None:
        ddp = self._run_ddp("ddp", "Under DDP")
        default = self._run("fastdp", {})
        tried: list[tuple[Options, Outcome]] = [({}, default)]
        for options in self._job.candidates or _usual_candidates(default):
            tried.append((options, self._run(self._job.name_of(options), options)))
        # Last, so that the two also show how the machine's speed has drifted meanwhile.
        again = self._run_ddp("ddp again", "In its second run under DDP")
        baselines = [self._times(outcome, {}) for outcome in (ddp, again)]

        first = self._row("ddp", {}, ddp, ddp) | _statistics(_pooled(baselines))
        rows = [first | {"speed_up": 1.0, "verdict": "same"}]
        for options, outcome in tried:
            row = self._row(self._job.name_of(options) or "fastdp", options, outcome, ddp)
            rows.append(row | ({} if outcome.failure else _against(Times(row["ms"]), baselines)))
        repeat = self._row("ddp", {}, again, ddp)
        is_fruitless = all(row["verdict"] != "faster" for row in rows)
        found = self._diagnose() if is_fruitless and not default.failure else None
        if self._team.rank:
            return None
        report = ddp.reports[0]
        return {
            "version": VERSION,
            "steps": self._job.steps,
            "timed_steps": len(baselines[0].ms),
            **{key: report[key] for key in ("ranks", "device", "parameters")},
            "environment": describe(),
            "runs": rows,
            "repeat": {
                "medians_ms": [times.median for times in baselines],
                "weight_gap": repeat["weight_gap"],
                "peak_bytes": repeat["peak_bytes"],
            },
            "diagnosis": found,
            "new_files": list(map(str, ddp.folder.left_behind())),
        }

    def _run(self, name: str, options: Options | None) -> Outcome:
        self._say(f"running {name}")
        hidden = True if self._team.rank else None
        with tqdm(
            desc=name, total=self._job.steps, unit="step", leave=False, disable=hidden
        ) as bar:
            chosen = None if options is None else self._job.common | options
            return self._runner.run(chosen, lambda steps: bar.update(steps - bar.n))

    def _run_ddp(self, name: str, when: str) -> Outcome:
        outcome = self._run(name, None)
        if outcome.failure:
            self._say(f"error: {when}, the script {outcome.failure}")
            self._team.leave()  # only now, since a launcher kills all ranks when one fails
            raise SystemExit(1)
        return outcome

    def _times(self, outcome: Outcome, options: Options) -> Times:
        """Those of the slowest rank. The first mark comes after the first step."""
        skipped = warm_up_steps(self._job.steps) - 1
        ms = max((report["ms"][skipped:] for report in outcome.reports), key=sum)
        if averaging := options.get("averaging"):  # a median would leave the averages out
            starts = [min(start, len(ms) - averaging.every) for start in range(len(ms))]
            ms = [statistics.fmean(ms[start : start + averaging.every]) for start in starts]
        return Times(ms)

    def _row(self, name: str, options: Options, outcome: Outcome, ddp: Outcome) -> Row:
        """Collective."""
        row = dict.fromkeys(("median_ms", "quartiles_ms", "speed_up", "verdict", "ms"), None)
        row |= dict.fromkeys(("peak_bytes", "bytes_sent", "weight_gap", "transport"), None)
        head = {"name": name, "changes_numbers": changes_numbers(options)}
        if outcome.failure:
            return head | row | {"error": f"the script {outcome.failure}", "notes": []}
        ours = [weights.gap(ddp.folder, outcome.folder, rank) for rank in outcome.ours]
        gaps = [gap for found in self._team.gather(ours) for gap in found]
        first, gap = outcome.reports[0], None if None in gaps else max(gaps)
        notes = ["the weights are no longer finite."] if gap == math.inf else []
        return (head | row | _statistics(self._times(outcome, options))) | {
            "peak_bytes": max(report["peak_bytes"] for report in outcome.reports),
            "bytes_sent": _bytes_sent(first["models"], options),
            "weight_gap": None if notes else gap,
            "transport": _transport(outcome),
            "error": notes[0] if notes else None,
            "notes": first["notes"],
        }

    def _diagnose(self) -> dict[str, Any] | None:
        """In a run of its own, since a Monitor would slow the one that is timed."""
        folder = self._scratch / "statistics"
        outcome = self._run("fastdp once more, to see where its time goes", {"run_dir": folder})
        if outcome.failure or not folder.exists() or self._team.rank:
            return None
        return diagnosis.diagnose(read_runs(folder)[-1])


def _transport(outcome: Outcome) -> str | None:
    models = outcome.reports[0]["models"]
    return models[-1]["stats"].get("transport") if models else None


def _usual_candidates(default: Outcome) -> list[Options]:
    if default.failure or _transport(default) in (None, "none", "torch"):
        return []
    in_shared_memory = (_transport(default), default.reports[0]["device"]) == ("peer", "cpu")
    return [{"shard": True}] + ([] if in_shared_memory else [{"compress": "int8"}])


def _bytes_sent(models: list[dict[str, Any]], options: Options) -> int | None:
    if any(model["has_comm_hook"] for model in models):  # which may send anything
        return None
    averaging = options.get("averaging")
    return sum(
        traffic.bytes_in_a_step(**m["sizes"], stats=m["stats"], averaging=averaging) for m in models
    )


def _statistics(times: Times) -> Row:
    return {"median_ms": times.median, "quartiles_ms": times.quartiles, "ms": times.ms}


def _pooled(runs: list[Times]) -> Times:
    return Times([ms for times in runs for ms in times.ms])


def _against(times: Times, baselines: list[Times]) -> Row:
    """The runs get the same batches, so each step is set beside the same step of each of DDP's.

    A difference counts if three steps in four show it against both, and if it exceeds the
    difference between those two.
    """
    speed_up = _pooled(baselines).over(_pooled([times] * len(baselines)))
    drift = baselines[0].over(baselines[1])
    noise = max(LEAST_GAIN, drift, 1 / drift)
    ratios = [
        Times([a / b for a, b in zip(ddp.ms, times.ms, strict=True)]).quartiles for ddp in baselines
    ]
    if speed_up > noise and all(low > 1 for low, _ in ratios):
        return {"speed_up": speed_up, "verdict": "faster"}
    is_slower = speed_up < 1 / noise and all(high < 1 for _, high in ratios)
    return {"speed_up": speed_up, "verdict": "slower" if is_slower else "same"}
