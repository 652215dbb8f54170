"""Runs the script once, on all ranks, until each has taken its steps, and then kills it."""

import contextlib
import itertools
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastdp.compare.folder import Report, RunFolder
from fastdp.compare.team import Team
from fastdp.dropin import settings
from fastdp.launch import commands, torchrun
from fastdp.messages import printable
from fastdp.parallel import tally
from fastdp.parallel.options import DEFAULT_TIMEOUT

# DDP lays its buckets out anew in the second step, and quartiles need two more.
LEAST_STEPS = 4
_POLL_SECONDS = 0.1
_OUTPUT_LINES, _OUTPUT_BYTES = 15, 1 << 14

Process = subprocess.Popen[bytes]
# The time, by which the first failure is told from those that follow from it, and the message.
Failure = tuple[float, str]


@dataclass
class Outcome:
    folder: RunFolder
    reports: list[Report] = field(default_factory=list)  # of all ranks, in order
    ours: list[int] = field(default_factory=list)  # the ranks whose weights are in the folder
    failure: str | None = None  # what follows "The script"


class Runner:
    def __init__(
        self, command: list[str], ranks: int | None, steps: int, team: Team, scratch: Path
    ) -> None:
        """`ranks` is how many to start. With None, a launcher or the script itself starts them."""
        self._command, self._ranks, self._steps, self._team = command, ranks, steps, team
        self._folders = (RunFolder(scratch / str(number)) for number in itertools.count())

    def run(self, options: dict[str, Any] | None, on_step: Callable[[int], object]) -> Outcome:
        """Collective. `options` are those of `install`, or None for DDP."""
        folder = next(self._folders)
        variables = (
            settings.startup_variables() if options is None else settings.variables_for(options)
        )
        variables |= {settings.COMPARE: str(folder.path), tally.CLOSING_LINE: ""}
        with folder.opened(self._steps), self._started(folder, variables) as processes:
            failure = self._wait(folder, processes, on_step)
            reports = [] if failure else folder.reports()
            if failure:
                self._team.raise_flag(folder.path.name)
            # A rank that was killed before all had got this far would fail the others.
            everyone = self._team.gather([failure, reports])
        if failures := [failure for failure, _ in everyone if failure]:
            return Outcome(folder, failure=min(failures)[1])
        by_rank = {report["rank"]: report for _, found in everyone for report in found}
        ours = [report["rank"] for report in reports]
        return Outcome(folder, [by_rank[rank] for rank in sorted(by_rank)], ours)

    @contextlib.contextmanager
    def _started(self, folder: RunFolder, variables: dict[str, str]) -> Iterator[list[Process]]:
        meeting, environments = self._places()
        processes: list[Process] = []
        try:
            for number, environment in enumerate(environments):
                environment.pop(settings.OPTIONS, None)
                environment.setdefault("PYTHONHASHSEED", "0")
                with open(folder.output(number), "wb") as output:
                    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                    processes.append(
                        commands.start(self._command, environment | variables, **streams)
                    )
            if meeting:
                meeting.serve()
            yield processes
        finally:
            # Not SIGTERM, which scripts answer with a checkpoint. And all are stopped first, so
            # that none can react to another's end.
            for number, process in itertools.product((signal.SIGSTOP, signal.SIGKILL), processes):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, number)
            for process in processes:
                process.wait()

    def _places(self) -> tuple[commands.Meeting | None, list[dict[str, str]]]:
        """Each run gets a new store, since its ranks would find the last run's addresses."""
        if torchrun.is_launched():
            is_local = torchrun.local_size() == self._team.size
            meeting = None if self._team.rank else commands.Meeting(is_local)
            port = self._team.gather(meeting and meeting.port)[0]
            host = [] if is_local else [os.environ["MASTER_ADDR"]]
            return meeting, [dict(os.environ) | commands.store_variables(port, *host)]
        if self._ranks:
            meeting = commands.Meeting()
            return meeting, commands.local_ranks(self._ranks, meeting.port)
        return None, [dict(os.environ)]

    def _wait(
        self, folder: RunFolder, processes: list[Process], on_step: Callable[[int], object]
    ) -> Failure | None:
        """Until this machine's ranks have taken their steps, or the run has failed anywhere."""
        deadline = float("inf")
        while not self._team.has_flag(folder.path.name):
            codes = [process.poll() for process in processes]
            reports, progress = folder.reports(), folder.progress()
            on_step(min(progress, default=0))
            if problem := next((r["problem"] for r in reports if "problem" in r), None):
                return time.time(), problem
            if ended := [number for number, code in enumerate(codes) if code is not None]:
                first = min(ended, key=lambda n: (not codes[n], folder.output(n).stat().st_mtime))
                return time.time(), self._explain(folder, first, codes[first] or 0, progress)
            if reports:
                # Each rank has wrapped its model by the time that any has stepped.
                if len(reports) >= len(progress):
                    return None
                deadline = min(deadline, time.monotonic() + DEFAULT_TIMEOUT)
                if time.monotonic() > deadline:
                    return time.time(), "does not take as many steps on every rank."
            time.sleep(_POLL_SECONDS)
        return None

    def _explain(self, folder: RunFolder, process: int, code: int, progress: list[int]) -> str:
        steps, is_alone = min(progress, default=0), not (self._ranks or torchrun.is_launched())
        if code:
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "failed"
            where = "" if is_alone else f" on rank {self._team.rank + process}"
            when = f"after {steps} steps" if progress else "before it had wrapped a model"
            output = _end_of(folder.output(process))
            needs_ranks = is_alone and not progress and ("RANK" in output or "WORLD_SIZE" in output)
            fix = " If it expects torchrun, pass --ranks or --gpus." if needs_ranks else ""
            shown = f" Its output ends:\n{output}" if output else ""
            return f"{how}{where}{f' with status {code}' * (code > 0)}, {when}.{fix}{shown}"
        if not progress:
            fix = " Libraries make one only for several ranks: pass --ranks or --gpus."
            return "ended without making a DistributedDataParallel." + fix * is_alone
        if not steps:
            return "ended before a torch.optim.Optimizer had stepped on the wrapped model."
        fewer = f", or pass --steps {steps}" if steps >= LEAST_STEPS else ""
        return f"ended after {steps} of the {self._steps} steps. Have it train for longer{fewer}."


def _end_of(path: Path) -> str:
    with open(path, "rb") as file:
        file.seek(max(path.stat().st_size - _OUTPUT_BYTES, 0))
        lines = file.read().decode(errors="replace").strip().splitlines()
    return "\n".join(f"    {printable(line)}" for line in lines[-_OUTPUT_LINES:])
