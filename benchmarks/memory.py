"""Peak memory per rank for the `mlp` on two CPU ranks: fastdp against tuned DDP.

    python -m benchmarks.memory

Each trains in new processes. This one samples their proportional set size (PSS), which splits a
shared page among those that map it, from before the model is built until after the last step.
"""

import multiprocessing
import os
import re
import statistics
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fastdp
from fastdp.bench.contenders import Contender
from fastdp.bench.models import MODELS

RANKS, STEPS, ROUNDS, TARGET = 2, 12, 3, 0.85
# fuse's options. Those for Gloo show what deferring the gather costs.
FUSED: dict[str, dict[str, Any]] = {
    "fastdp": {},
    "gloo, sharded": {"transport": "gloo", "shard": True},
    "gloo, forward": {"transport": "gloo", "overlap": "forward"},
}


def pss_mib(process: int) -> float:
    found = re.search(r"^Pss: +(\d+)", Path(f"/proc/{process}/smaps_rollup").read_text(), re.M)
    return int(found[1]) / 1024


def train(rank: int, _: int, engine: str, reports: Any, meeting: Any) -> None:
    torch.optim.AdamW([torch.zeros(1)])  # its first use imports torch._dynamo
    dist.barrier()
    reports.put(os.getpid())
    meeting.wait(60)
    meeting.wait(60)  # the baseline has been taken
    # Not the bench's contenders, which would keep a second copy of the model.
    model = MODELS["mlp"].build()
    optimizer = torch.optim.AdamW(model.parameters(), fused=engine == "DDP" or None)
    if engine == "DDP":
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        model = fastdp.fuse(model, optimizer, **FUSED[engine])
    for _ in range(STEPS):
        Contender(model, optimizer).train(MODELS["mlp"].batch(16))
    if engine == "DDP":
        state = sum(t.nbytes for entry in optimizer.state.values() for t in entry.values())
    else:
        state = model.stats()["sharded_state_bytes"]
    reports.put(state)
    meeting.wait(60)


def measure(engine: str) -> tuple[float, float]:
    """In MiB a rank: the peak over the bare import, and the optimizer's state."""
    context = multiprocessing.get_context("spawn")
    reports, meeting = context.Queue(), context.Barrier(RANKS + 1)
    options = {"fn": train, "args": (engine, reports, meeting), "devices": ["cpu"] * RANKS}
    launcher = threading.Thread(target=fastdp.spawn, kwargs=options)
    launcher.start()
    processes = [reports.get(timeout=120) for _ in range(RANKS)]
    meeting.wait(60)
    peak = bare = sum(map(pss_mib, processes))
    meeting.wait(60)
    deadline = time.monotonic() + 300
    while reports.empty() and time.monotonic() < deadline:
        peak = max(peak, sum(map(pss_mib, processes)))
    state = max(reports.get(timeout=60) for _ in range(RANKS))
    meeting.wait(60)
    launcher.join()
    return (peak - bare) / RANKS, state / 2**20


def main() -> None:
    rounds = [{engine: measure(engine) for engine in ("DDP", *FUSED)} for _ in range(ROUNDS)]
    results = {
        engine: [statistics.median(row[engine][column] for row in rounds) for column in (0, 1)]
        for engine in rounds[0]
    }
    print(f"{'MiB a rank':16}{'peak':>16}{'optimizer state':>18}   (medians of {ROUNDS})")
    ddp_peak, ddp_state = results["DDP"]
    for engine, (peak, state) in results.items():
        print(
            f"{engine:16}{peak:9.0f} ({peak / ddp_peak:.2f}){state:11.0f} ({state / ddp_state:.2f})"
        )
    print(f"target {TARGET} {'met' if results['fastdp'][0] <= TARGET * ddp_peak else 'MISSED'}")


if __name__ == "__main__":
    main()
