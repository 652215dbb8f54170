"""The speed targets: fastdp against its peers on the same CPU ranks, in turns.

    python -m benchmarks.speed [--steps N] [--transport gloo | --link RATE] [--shard]
                               [--overlap WHEN] [--chart F] [CASE ...]

docs/performance.md has the method. `--link 1gbit` puts the two ranks in network namespaces joined
at that rate, which needs root. Over a network the only peer is DDP. benchmarks.link sets the
schedules and 16-bit gradients side by side.
"""

import argparse
import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks.chart import draw
from benchmarks.steps import clipped_steps, named, ready, whole_steps, without_forward
from fastdp.bench import race
from fastdp.bench.contenders import PEERS, Contender, with_fastdp
from fastdp.bench.workload import Workload
from tests import network, ranks

ALONE = "passes alone"
TARGET_OVER_GLOO = 0.97


class NoUpdate(torch.optim.SGD):
    def step(self) -> None:
        """Leaves only the passes to be timed."""


def passes_alone(load: Workload) -> Contender:
    model = copy.deepcopy(load.model)
    # The engines free each gradient at once. Keeping large ones would add page faults.
    for parameter in model.parameters():
        if parameter.nbytes >= 1 << 20:
            parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    return Contender(model, NoUpdate(model.parameters()))


@dataclass(frozen=True)
class Case:
    load: Callable[[], Workload]
    turn: Callable[[Contender, Any], race.Turn]
    target: float  # of the speed-up over "ddp", which for one rank is the plain optimizer
    ranks: int = 2
    more_steps: int = 1  # a factor, for short ones


CASES = {
    "update-26M": Case(partial(ready, 26, 1_000_000), without_forward, 3),
    "update-65K": Case(partial(ready, 2, 32_768), without_forward, 8, more_steps=20),
    "mlp": Case(partial(named, "mlp"), whole_steps, 1.7),
    "transformer": Case(partial(named, "transformer"), whole_steps, 1.25),
    "resnet18": Case(partial(named, "resnet18"), whole_steps, 1.12),
    "many-small": Case(partial(named, "many-small"), whole_steps, 1.5, more_steps=3),
    "mlp-clipped": Case(partial(named, "mlp"), clipped_steps, 1.3),
    "many-small-clipped": Case(partial(named, "many-small"), clipped_steps, 1, more_steps=3),
    "one-rank-fp32": Case(partial(ready, 26, 1_000_000), without_forward, 1, ranks=1),
    "one-rank-bf16": Case(
        partial(ready, 26, 1_000_000, torch.bfloat16), without_forward, 1.3, ranks=1
    ),
    "one-rank-small": Case(partial(ready, 400, 512), without_forward, 1, ranks=1, more_steps=5),
}


def measure(_: int, __: int, name: str, steps: int, options: dict[str, Any]) -> dict[str, Any]:
    case = CASES[name]
    load = case.load()
    peers = PEERS if case.turn is whole_steps and "transport" not in options else ["ddp"]
    contenders = {"fastdp": with_fastdp(load, **options)} | {p: PEERS[p](load) for p in peers}
    contenders[ALONE] = passes_alone(load)
    turns = {name: case.turn(contender, load.batch) for name, contender in contenders.items()}
    times = race.race(turns, steps * case.more_steps)
    for peer in peers:
        weights = contenders["fastdp"].weights(), contenders[peer].weights()
        gap = race.gap(load.model.parameters(), *weights)
        assert gap < race.TOLERANCE[next(load.model.parameters()).dtype], (peer, gap)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--transport", choices=["gloo"])
    parser.add_argument("--link", metavar="RATE", help="in tc's units; implies gloo")
    parser.add_argument("--shard", action="store_true", help="pass shard=True")
    parser.add_argument("--overlap", choices=["none", "reduce", "forward", "update"])
    parser.add_argument("--chart", metavar="F", help="also draw the whole steps in this file")
    args = parser.parse_args()
    if not set(args.cases) <= set(CASES) or args.steps < 1:
        parser.error(f"pass at least 1 step, and cases from: {', '.join(CASES)}")
    chosen = {"transport": "gloo" if args.link else args.transport}
    chosen |= {"shard": args.shard, "overlap": args.overlap}
    options = {name: value for name, value in chosen.items() if value}

    print(f"torch {torch.__version__}; ms: median (quartiles), and the median ratio to fastdp's")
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
            results[name], ours = times, times["fastdp"]
            target = TARGET_OVER_GLOO if options else case.target
            met = times["ddp"].over(ours) >= target
            print(f"{name}: target {target}x {'met' if met else 'MISSED'}")
            for contender, row in times.items():
                spread = "({:.4g}-{:.4g})".format(*row.quartiles)
                print(f"  {contender:14}{row.median:9.4g} {spread:20}{row.over(ours):6.2f}x")
            if case.turn is whole_steps:
                ours_added, ddp_added = (times[c].over(times[ALONE]) - 1 for c in ("fastdp", "ddp"))
                print(f"  fastdp adds {ours_added / ddp_added:.2f} of what DDP adds to the passes")
    if args.chart:
        draw({name: times for name, times in results.items() if "fsdp2" in times}, args.chart)


if __name__ == "__main__":
    main()
