"""Times parameter averaging against tuned DDP on a slow link, in alternating blocks of steps.

    python -m benchmarks.averaging [--rate 1gbit] [--every K] [--state keep] [--periods N]

Two CPU ranks of one thread train the `mlp` of against_ddp.py with fp32 AdamW, in network namespaces
joined by a link that `tc tbf` limits. Making those needs root. fastdp is timed over whole periods.
"""

import argparse
import copy
import statistics
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fastdp
from benchmarks.against_ddp import CASES
from tests.network import NoNamespacesError, limited_link
from tests.ranks import run

DDP_STEPS = 2  # in a block: all of DDP's steps are alike


def measure(rank: int, _: int, averaging: fastdp.Averaging, periods: int) -> list[list[float]]:
    """Milliseconds per step on the slower rank in each block, for DDP and for fastdp."""
    torch.manual_seed(rank)
    case = CASES["mlp"]
    ours = case.model()
    theirs = copy.deepcopy(ours)
    our_optimizer = torch.optim.AdamW(ours.parameters(), lr=1e-4)
    their_optimizer = torch.optim.AdamW(theirs.parameters(), lr=1e-4, fused=True)
    fused = fastdp.fuse(ours, our_optimizer, transport="gloo", averaging=averaging)
    contenders = [
        (DistributedDataParallel(theirs, gradient_as_bucket_view=True), their_optimizer, DDP_STEPS),
        (fused, our_optimizer, averaging.every),
    ]
    times = torch.zeros(2, 1 + periods)  # the first block warms up
    for block in range(1 + periods):
        for i in (0, 1) if block % 2 else (1, 0):
            model, optimizer, steps = contenders[i]
            batches = torch.randn(steps, *case.inputs)
            dist.barrier()
            start = time.perf_counter()
            for inputs in batches:
                model(inputs).backward()
                optimizer.step()
                optimizer.zero_grad()
            times[i, block] = 1e3 * (time.perf_counter() - start) / steps
    assert fused.stats()["averages"] == 1 + periods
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
