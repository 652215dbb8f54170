"""The speed targets: fastdp, by default and sharded, against its peers on the same CPU ranks.

    python -m benchmarks.speed [--steps N] [--transport gloo | --link RATE] [--chart F] [CASE ...]

docs/performance.md has the method. `--link 1gbit` puts the two ranks in network namespaces joined
at that rate, which needs root. Over a network the only peer is DDP. benchmarks.link sets the
schedules and 16-bit gradients side by side.
"""

import argparse
import contextlib
import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.chart import draw
from benchmarks.steps import CPU, clipped_steps, named, ready, whole_steps, without_forward
from fastdp.bench import race, workload
from fastdp.bench.contenders import PEERS, Contender, with_fastdp
from fastdp.bench.workload import Workload
from tests import network, ranks

ALONE = "passes alone"
TARGET_OVER_GLOO = 1.0
# Of what DDP adds to the passes of many small tensors.
TARGET_SHARE = 1 / 3


class NoUpdate(torch.optim.SGD):
    def step(self) -> None:
        """Leaves only the passes to be timed."""


def passes_alone(load: Workload) -> Contender:
    model = copy.deepcopy(load.model)
    # Sharding frees each gradient at once. Keeping large ones would add page faults.
    for parameter in model.parameters():
        if parameter.nbytes >= 1 << 20:
            parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    return Contender(model, NoUpdate(model.parameters()))


@dataclass(frozen=True)
class Case:
    load: Callable[[], Workload]
    turn: Callable[[Contender, Any], race.Turn]
    # Of the speed-up over "ddp", by default and sharded. On one rank "ddp" is the plain optimizer.
    targets: tuple[float, float] = (1, 1)
    ranks: int = 2
    more_steps: float = 1  # a factor, for short and for long ones


CASES = {
    "mlp": Case(partial(named, "mlp"), whole_steps, (1.5, 1.7)),
    "transformer": Case(partial(named, "transformer"), whole_steps, (1.2, 1.25)),
    "many-small": Case(partial(named, "many-small"), whole_steps, (1.5, 1.5), more_steps=3),
    "resnet18": Case(
        partial(workload.build, "resnet18", 128, torch.float32, CPU), whole_steps, more_steps=0.5
    ),
    "mlp-clipped": Case(partial(named, "mlp"), clipped_steps, (1.3, 1.3)),
    "many-small-clipped": Case(partial(named, "many-small"), clipped_steps, more_steps=3),
    "update-26M": Case(partial(ready, 26, 1_000_000), without_forward, (2, 3)),
    "update-65K": Case(partial(ready, 2, 32_768), without_forward, (4, 4), more_steps=20),
    "one-rank-fp32": Case(partial(ready, 26, 1_000_000), without_forward, ranks=1),
    "one-rank-bf16": Case(
        partial(ready, 26, 1_000_000, torch.bfloat16), without_forward, (1.3, 1.3), ranks=1
    ),
    "one-rank-small": Case(partial(ready, 400, 512), without_forward, ranks=1, more_steps=5),
}


def measure(_: int, size: int, name: str, steps: int, options: dict[str, Any]) -> dict[str, Any]:
    case = CASES[name]
    load = case.load()
    ours = {"fastdp": with_fastdp(load, **options)}
    if size > 1:  # on its own group, since two models on one would not overlap
        ours["sharded"] = with_fastdp(load, shard=True, process_group=dist.new_group(), **options)
    has_all_peers = name in ("mlp", "transformer", "many-small") and not options
    peers = {peer: PEERS[peer](load) for peer in (PEERS if has_all_peers else ["ddp"])}
    contenders = ours | peers | ({ALONE: passes_alone(load)} if case.turn is whole_steps else {})
    turns = {name: case.turn(contender, load.batch) for name, contender in contenders.items()}
    times = race.race(turns, math.ceil(steps * case.more_steps))
    for other in [*ours.values(), *peers.values()]:
        gap = race.gap(load.model.parameters(), ours["fastdp"].weights(), other.weights())
        assert gap < race.TOLERANCE[next(load.model.parameters()).dtype], (other, gap)
    return times


def report(name: str, times: dict[str, Any], targets: tuple[float, float]) -> None:
    print(name)
    wanted = dict(zip(("fastdp", "sharded"), targets, strict=True))
    for contender, row in times.items():
        spread, gain = "({:.4g}-{:.4g})".format(*row.quartiles), times["ddp"].over(row)
        verdict = ""
        if contender in wanted:
            verdict = (
                f"  target {wanted[contender]}x {'met' if gain >= wanted[contender] else 'MISSED'}"
            )
        print(f"  {contender:14}{row.median:9.4g} {spread:20}{gain:6.2f}x{verdict}")
    if name == "many-small" and "zero" in times:  # the target is for shared memory
        ours, theirs = (times[contender].over(times[ALONE]) - 1 for contender in ("fastdp", "ddp"))
        verdict = "met" if ours / theirs <= TARGET_SHARE else "MISSED"
        print(
            f"  fastdp adds {ours / theirs:.2f} of what DDP adds to the passes: a third {verdict}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--transport", choices=["gloo"])
    parser.add_argument("--link", metavar="RATE", help="in tc's units; implies gloo")
    parser.add_argument("--chart", metavar="F", help="also draw the whole steps in this file")
    args = parser.parse_args()
    if not set(args.cases) <= set(CASES) or args.steps < 1:
        parser.error(f"pass at least 1 step, and cases from: {', '.join(CASES)}")
    options = {"transport": "gloo"} if args.link or args.transport else {}

    print(f"torch {torch.__version__}; ms: median (quartiles), and the median speed-up over DDP")
    results = {}
    with contextlib.ExitStack() as stack:
        try:
            link = stack.enter_context(network.limited_link(args.link)) if args.link else None
        except network.NoNamespacesError as error:
            parser.error(str(error))
        enter = link.enter if link else None
        for name in args.cases or CASES:
            case, work = CASES[name], (name, args.steps, options)
            times = ranks.run(measure, case.ranks, *work, enter=enter, seconds=3600)[0]
            results[name] = times
            report(name, times, (TARGET_OVER_GLOO,) * 2 if options else case.targets)
    if args.chart:
        draw({name: times for name, times in results.items() if "fsdp2" in times}, args.chart)


if __name__ == "__main__":
    main()
