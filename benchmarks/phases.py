"""Where a step's time goes: each of its calls, under fastdp, under DDP and with no engine.

python -m benchmarks.phases [--steps N] [MODEL ...]
"""

import argparse
import statistics
import time
from collections import defaultdict
from itertools import pairwise

import torch.distributed as dist

from benchmarks.speed import ALONE, passes_alone
from benchmarks.steps import named
from fastdp.bench import race
from fastdp.bench.contenders import with_ddp, with_fastdp
from tests import ranks

PHASES = "forward", "backward", "step", "zero_grad"


def measure(_: int, __: int, name: str, steps: int) -> dict[str, list[float]]:
    load = named(name)
    contenders = {"fastdp": with_fastdp(load), "ddp": with_ddp(load), ALONE: passes_alone(load)}
    rows = defaultdict(list)
    for turn, length in enumerate(race.turn_lengths(steps)):
        for who, contender in contenders.items():
            dist.barrier()
            for step in range(1 + length):
                marks = [time.perf_counter()]
                loss = contender.model(load.batch)
                for call in (
                    loss.backward,
                    contender.optimizer.step,
                    contender.optimizer.zero_grad,
                ):
                    marks.append(time.perf_counter())
                    call()
                marks.append(time.perf_counter())
                if turn and step:
                    rows[who].append([1e3 * (end - start) for start, end in pairwise(marks)])
    return {who: list(map(statistics.median, zip(*rows[who], strict=True))) for who in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["mlp", "transformer", "many-small"])
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    for name in args.models:
        print(f"{name + ', median ms':24}" + "".join(f"{phase:>10}" for phase in PHASES))
        for who, medians in ranks.run(measure, 2, name, args.steps, seconds=3600)[0].items():
            print(f"  {who:22}" + "".join(f"{ms:10.2f}" for ms in medians), flush=True)


if __name__ == "__main__":
    main()
