"""Times parameter averaging against tuned DDP on a slow link, in alternating blocks of steps.

    python -m benchmarks.averaging [--rate 1gbit] [--every K] [--state keep] [--periods N]

Two CPU ranks of one thread train the `mlp` with fp32 AdamW, in network namespaces joined by a
link that `tc tbf` limits. Making those needs root. fastdp is timed over whole periods.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist

import fastdp
from benchmarks.steps import named
from fastdp.bench.contenders import with_ddp, with_fastdp
from tests.network import NoNamespacesError, limited_link
from tests.ranks import run

DDP_STEPS = 2  # in a block: all of DDP's steps are alike


def measure(rank: int, _: int, averaging: fastdp.Averaging, periods: int) -> list[list[float]]:
    """Milliseconds per step on the slower rank in each block, for DDP and for fastdp."""
    load = named("mlp")
    ours = with_fastdp(load, transport="gloo", averaging=averaging)
    contenders = [(with_ddp(load), DDP_STEPS), (ours, averaging.every)]
    times = torch.zeros(2, 1 + periods)  # the first block warms up
    for block in range(1 + periods):
        for i in (0, 1) if block % 2 else (1, 0):
            contender, steps = contenders[i]
            dist.barrier()
            start = time.perf_counter()
            for _ in range(steps):
                contender.train(load.batch)
            times[i, block] = 1e3 * (time.perf_counter() - start) / steps
    assert ours.model.stats()["averages"] == 1 + periods
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return times[:, 1:].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rate", default="1gbit", help="in tc's units")
    parser.add_argument("--every", type=int, default=8)
    parser.add_argument("--state", default="keep")
    parser.add_argument("--periods", type=int, default=5)
    args = parser.parse_args()
    if args.periods < 1:
        parser.error("pass at least 1 period")
    try:
        averaging = fastdp.Averaging(args.every, args.state)
        with limited_link(args.rate) as link:
            ddp, ours = run(measure, 2, averaging, args.periods, enter=link.enter)[0]
    except (fastdp.FastdpError, NoNamespacesError) as error:
        parser.error(str(error))
    print(f"{args.rate}, torch {torch.__version__}; ms per step: median (range) of {args.periods}")
    for name, row in [("tuned DDP", ddp), (str(averaging), ours)]:
        print(f"{name:40}{statistics.median(row):8.1f} ({min(row):.1f}-{max(row):.1f})")
    print(f"{'throughput':40}{statistics.median(ddp) / statistics.median(ours):7.2f}x")


if __name__ == "__main__":
    main()
