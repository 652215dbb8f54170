"""Kills `fastdp train` again and again, then watches the memory of one long run.

    python -m benchmarks.soak [--seed N] [--kills N] [--steps N]

The seed fixes each kill's victims, transport and moment. Exits non-zero at a hang, a lost or
damaged snapshot, a stray file, final weights unlike an undisturbed run's, or memory that grows.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import re
import signal
import statistics
import tempfile
import time
from concurrent import futures
from pathlib import Path
from typing import Any

import torch

import fastdp
from fastdp.solver.checkpoint import archive, snapshot
from tests.ranks import run
from tests.solver import nets
from tests.solver.commands import train_as_rank

# So frequent that many kills come while one is being written.
SNAPSHOT_EVERY = 3
RULE = 'type: "Adam" base_lr: 0.01 momentum: 0.9 lr_policy: "inv" gamma: 0.01 power: 0.5 '
SOLVER = f"{RULE} random_seed: 1 display: 1 snapshot: {SNAPSHOT_EVERY}"
LONGEST_DELAY = 0.05
HANG_SECONDS = 20
MOST_GROWTH = 1 << 20


def require(condition: object, failure: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {failure}")


def train(
    rank: int, world_size: int, root: Path, name: str, transport: str, end: int
) -> tuple[int, float]:
    """Returns the exit status and the time. The log begins with the process's id."""
    with open(root / f"log{rank}", "w") as log:
        os.dup2(log.fileno(), 2)
    os.write(2, f"pid {os.getpid()}\n".encode())
    options = "--resume", "--net", str(root / "net.py"), "--set", f"max_iter={end}"
    return train_as_rank(
        rank, world_size, root / name, transport, SOLVER, options
    ), time.monotonic()


def wait_for(count: int, pattern: str, log: Path, job: futures.Future[Any]) -> list[str]:
    while len(found := re.findall(pattern, log.read_text())) < count:
        require(not job.done(), f"the run ended by itself:\n{log.read_text()}")
        time.sleep(0.002)
    return found


def kill_once(root: Path, dice: random.Random, pool: futures.Executor) -> list[float]:
    """Returns how many seconds each survivor took to end."""
    victims, transport = dice.choice([[0], [1], [0, 1]]), dice.choice(["peer", "gloo"])
    # Counting iterations first spreads the kills alike on a fast machine and a busy one.
    iterations, delay = dice.randrange(2 * SNAPSHOT_EVERY + 1), dice.uniform(0, LONGEST_DELAY)
    logs = [root / "log0", root / "log1"]
    for log in logs:
        log.write_text("")
    job = pool.submit(run, train, 2, root, "killed", transport, 10**9, may_die=[0, 1])
    pids = [int(wait_for(1, r"pid (\d+)\n", log, job)[0]) for log in logs]
    wait_for(iterations, ", lr = ", logs[0], job)
    time.sleep(delay)
    require(not job.done(), f"the run ended by itself:\n{logs[0].read_text()}")
    for victim in victims:
        os.kill(pids[victim], signal.SIGKILL)
    killed_at = time.monotonic()
    try:
        outcomes = job.result(HANG_SECONDS)
    except futures.TimeoutError:
        raise SystemExit(f"FAILED: a hang on {transport}:\n{logs[0].read_text()}") from None
    survivors = [outcome for rank, outcome in enumerate(outcomes) if rank not in victims]
    require(all(outcome and outcome[0] == 1 for outcome in survivors), f"survivors: {survivors}")
    return [ended_at - killed_at for _, ended_at in survivors]


def check_snapshots(root: Path, before: int) -> int:
    """Returns the newest one's iteration, which was `before` when the latest run began."""
    folder, log = root / "killed", (root / "log0").read_text()
    names = set(os.listdir(folder)) if folder.exists() else set()
    newest = SNAPSHOT_EVERY * len(names)
    paths = [snapshot.path_at(folder / "solver", i) for i in range(0, newest + 1, SNAPSHOT_EVERY)]
    require(names == {path.name for path in paths[1:]}, f"lost or stray files: {sorted(names)}")
    for path in paths[before // SNAPSHOT_EVERY + 1 :]:
        archive.read(path)
    if reached := [int(i) for i in re.findall(r"Iteration (\d+), lr", log)]:
        require(reached[0] == before, f"resumed at {reached[0]}, not at {before}")
    due = max([before, *reached]) // SNAPSHOT_EVERY * SNAPSHOT_EVERY
    require(newest >= due, f"the snapshot of iteration {due} is lost")
    return newest


def end_ranks() -> None:
    for process in multiprocessing.active_children():
        process.kill()


def soak_with_kills(root: Path, kills: int, seed: int) -> None:
    (root / "net.py").write_text("from tests.solver.golden_net import noisy as net")
    dice, newest, in_snapshot, waits = random.Random(seed), 0, 0, []
    with futures.ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as cleanup:
        cleanup.callback(end_ranks)  # or the pool would wait for a run that has no end
        for _ in range(kills):
            waits += kill_once(root, dice, pool)
            newest = check_snapshots(root, newest)
            in_snapshot += "Snapshotting" in (root / "log0").read_text().splitlines()[-1]
    end, results = newest + 2 * SNAPSHOT_EVERY, []
    for name in ("killed", "undisturbed"):
        statuses = [status for status, _ in run(train, 2, root, name, "peer", end)]
        require(statuses == [0, 0], (root / "log0").read_text())
        results.append(archive.read(snapshot.path_at(root / name / "solver", end)))
    for part in ("model", "history"):
        nets.assert_identical(results[0][part], results[1][part])
    print(f"{kills} kills, at least {in_snapshot} during a snapshot: no hang, no lost snapshot")
    if waits:
        median = statistics.median(waits)
        print(
            f"{len(waits)} survivors ended after {median:.2f} s (median), {max(waits):.2f} at most"
        )
    print(f"after {end} iterations, weights and history equal an undisturbed run's", flush=True)


def long_run(rank: int, world_size: int, steps: int) -> list[tuple[int, int]]:
    """Resident bytes and open files after each tenth of the steps."""
    solver = fastdp.Solver(fastdp.SolverConfig.from_text(RULE), nets.golden(rank, world_size))
    samples = []
    for tenth in range(1, 11):
        solver.step(steps * tenth // 10 - solver.iter)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        samples.append((pages * os.sysconf("SC_PAGE_SIZE"), len(os.listdir("/proc/self/fd"))))
    return samples


def soak_with_steps(steps: int) -> None:
    for rank, samples in enumerate(run(long_run, 2, steps, seconds=60 + steps / 50)):
        resident, files = zip(*samples, strict=True)
        growth = max(resident) - resident[0]
        print(
            f"rank {rank}: {resident[0] / 2**20:.1f} MiB after {steps // 10:,} steps, and at most "
            f"{growth // 1024} KiB more until {steps:,}"
        )
        require(growth < MOST_GROWTH, f"memory grows: {resident}")
        require(len(set(files)) == 1, f"the number of open files changes: {files}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    if args.kills < 0 or args.steps < 0:
        parser.error("pass 0 or more kills and steps")
    print(f"2 ranks, torch {torch.__version__}, seed {args.seed}", flush=True)
    if args.kills:
        with tempfile.TemporaryDirectory(prefix="fastdp-soak-") as folder:
            soak_with_kills(Path(folder), args.kills, args.seed)
    if args.steps:
        soak_with_steps(args.steps)


if __name__ == "__main__":
    main()
