"""A run's records, sorted by rank, and the time that each rank's step takes."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from fastdp import files
from fastdp.errors import InputError
from fastdp.monitor.records import Record, read
from fastdp.monitor.schema import PARTS

_WARM_UP_STEPS = 10


@dataclass
class Worker:
    start: Record
    intervals: list[Record] = field(default_factory=list)
    tests: list[Record] = field(default_factory=list)
    end: Record | None = None


class Run:
    """What one Monitor per rank recorded. A folder has a further run for each resume."""

    def __init__(self, records: list[Record]) -> None:
        self.workers = {r["rank"]: Worker(r) for r in records if r["kind"] == "start"}
        self.workers = dict(sorted(self.workers.items()))
        for record in sorted(records, key=lambda record: record["seq"]):
            if worker := self.workers.get(record["rank"]):
                if record["kind"] == "interval":
                    worker.intervals.append(record)
                elif record["kind"] == "test":
                    worker.tests.append(record)
                elif record["kind"] == "end":
                    worker.end = record
        self.first = next(iter(self.workers.values()))
        self.last_time = max(record["time"] for record in records)

    @property
    def status(self) -> str:
        """A run that is still going, or was killed, is "unfinished"."""
        ends = [worker.end.get("status") for worker in self.workers.values() if worker.end]
        if "failed" in ends:
            return "failed"
        return "finished" if len(ends) == self.first.start["world_size"] else "unfinished"

    def steady_intervals(self) -> dict[int, list[Record]]:
        """By rank, the intervals that every rank has reported, without the warm-up."""
        reporting = {
            rank: worker.intervals
            for rank, worker in self.workers.items()
            if any(interval["steps"] for interval in worker.intervals)
        }
        common = min(map(len, reporting.values()), default=0)
        steps = [interval["steps"] for interval in next(iter(reporting.values()), [])[:common]]
        if not sum(steps):
            return {}
        # The first steps allocate, compile and start the loader's workers. Half is always kept.
        skipped = 0
        while sum(steps[:skipped]) < _WARM_UP_STEPS and sum(steps[: skipped + 1]) <= sum(steps) / 2:
            skipped += 1
        return {rank: intervals[skipped:common] for rank, intervals in reporting.items()}

    def step_splits(self) -> dict[int, dict[str, float]]:
        """By rank, the seconds of each part of a mean step.

        One rank cannot always tell a slow link from a late peer, but all of them together can.
        What even the last rank to arrive has to wait is latency, and so communication. And all
        ranks move the same bytes, so what takes one longer than the quickest is waiting.
        """
        splits, latencies = {}, []
        for rank, intervals in self.steady_intervals().items():
            steps = max(sum(interval["steps"] for interval in intervals), 1)
            splits[rank] = {p: sum(i["split"][p] for i in intervals) / steps for p in PARTS}
            latencies.append(sum(i["least_waiting"] * i["steps"] for i in intervals) / steps)
        if not splits or len(splits) < self.first.start["world_size"]:
            return splits  # the last to arrive may be one that has not reported
        least = min(latencies) + min(split["communication"] for split in splits.values())
        for split in splits.values():
            split["waiting"] = max(split["waiting"] + split["communication"] - least, 0.0)
            split["communication"] = least
        return splits

    def gpu_mean(self, name: str) -> float | None:
        """Of a reading over the steady intervals and the ranks, weighted by time."""
        readings = [
            (value, interval["seconds"])
            for intervals in self.steady_intervals().values()
            for interval in intervals
            if (value := interval.get("gpu", {}).get(name)) is not None
        ]
        if not readings:
            return None
        return float(sum(v * seconds for v, seconds in readings) / sum(s for _, s in readings))


def runs_in(records: Iterable[Record]) -> list[Run]:
    """Those that have finished a step, oldest first."""
    by_id: defaultdict[str, list[Record]] = defaultdict(list)
    for record in records:
        by_id[record["run"]].append(record)
    started = [Run(own) for own in by_id.values() if any(r["kind"] == "start" for r in own)]
    return [run for run in started if run.steady_intervals()]


def read_runs(folder: Path) -> list[Run]:
    """The runs recorded in a folder, oldest first."""
    found = read(folder)
    if runs := runs_in(found):
        return runs
    if found[-1]["run"] not in {record["run"] for record in found if record["kind"] == "start"}:
        raise InputError(
            f"The run in {files.shown(folder)} cannot be read, because its start record is missing "
            "or damaged. Repair that line, or record the run again."
        )
    raise InputError(
        f"The run in {files.shown(folder)} has not recorded a step. Try again once it has made one."
    )
