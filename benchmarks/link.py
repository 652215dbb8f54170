"""Compression against tuned DDP across a link of limited rate: two ranks, AdamW with clipping.

    python -m benchmarks.link [--rates 1gbit,10gbit] [--steps N] [--only NAME;NAME] [MODEL ...]
    python -m benchmarks.link --check-model

The ranks are in network namespaces, which needs root. This times steps: `held_out` has what the
lossy contenders cost in loss. `--check-model` sets every schedule beside the cost model's figure,
for the mlp over 1 Gbit/s.
"""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import cost_model, slow_link
from benchmarks.speed import ALONE, passes_alone
from benchmarks.steps import CPU, clipped_steps, named, whole_steps
from fastdp.bench import race
from fastdp.bench.contenders import Contender, with_fastdp
from fastdp.bench.tune import whole_turn
from tests import network, ranks

TARGETS = {
    ("mlp", "1gbit", "fastdp, int8"): 3.1,
    ("mlp", "1gbit", "fastdp, int4"): 5.0,
    ("transformer", "1gbit", "fastdp, int8"): 2.6,
    ("transformer", "1gbit", "fastdp, int4"): 2.7,
    ("mlp", "100mbit", "fastdp, int4"): 7,
    ("mlp", "1gbit", "fastdp, forward"): 1.08,
    ("transformer", "1gbit", "fastdp, forward"): 1.12,
}
EXACT = "fastdp", "fastdp, forward"
MODELLED: dict[str, dict[str, Any]] = {
    "unsharded": {},
    **{
        f"sharded, {overlap}": {"shard": True, "overlap": overlap}
        for overlap in ("none", "reduce", "forward", "update")
    },
}


def race_ddp(_: int, __: int, model: str, names: list[str], steps: int) -> dict[str, race.Times]:
    load, contenders = named(model), {}
    for name in names:
        wrapped = slow_link.wrap(name, copy.deepcopy(load.model))
        optimizer = torch.optim.AdamW(wrapped.parameters(), 1e-6, fused=True)
        contenders[name] = Contender(wrapped, optimizer)
    turns = {n: whole_turn(c, clipped_steps(c, load.batch), CPU) for n, c in contenders.items()}
    times = race.race(turns, steps, warm_up=2)
    for name in filter(EXACT.__contains__, names):
        weights = contenders["DDP"].weights(), contenders[name].weights()
        assert race.gap(load.model.parameters(), *weights) < race.TOLERANCE[torch.float32], name
    return times


def race_schedules(_: int, __: int, steps: int) -> dict[str, race.Times]:
    """Without clipping, which overlap="update" does not allow."""
    load = named("mlp")
    shared = {"bucket_cap_mb": cost_model.BUCKET_BYTES / 2**20, "transport": "gloo"}
    contenders = {ALONE: passes_alone(load)} | {
        name: with_fastdp(load, process_group=dist.new_group(), **shared, **options)
        for name, options in MODELLED.items()
    }
    turns = {n: whole_turn(c, whole_steps(c, load.batch), CPU) for n, c in contenders.items()}
    return race.race(turns, steps, warm_up=2)


def across(rate: str, measure: Callable[..., Any], *arguments: Any) -> dict[str, race.Times]:
    with network.limited_link(rate) as link:
        times: dict[str, race.Times] = ranks.run(
            measure, 2, *arguments, enter=link.enter, seconds=3600
        )[0]
    return times


def against_ddp(model: str, rate: str, names: list[str], steps: int) -> None:
    times = across(rate, race_ddp, model, list(dict.fromkeys(["DDP", *names])), steps)
    print(f"{model}, {rate}")
    for name, row in times.items():
        gain, spread = times["DDP"].over(row), "({:.4g}-{:.4g})".format(*row.quartiles)
        line = f"  {name:16}{row.median:7.4g} ms {spread:16}{gain:5.2f}x"
        if target := TARGETS.get((model, rate, name)):
            line += f"; target {target}x {'met' if gain >= target else 'MISSED'}"
        print(line, flush=True)


def check_model(steps: int) -> None:
    times = across("1gbit", race_schedules, steps)
    projected = cost_model.exposed_seconds(cost_model.CHECK)
    print(f"{'exposed ms':18}{'projected':>10}{'measured':>10}{'ratio':>7}")
    for name in MODELLED:
        expected, found = 1e3 * projected[name], times[name].median - times[ALONE].median
        print(f"{name:18}{expected:10.0f}{found:10.0f}{found / expected:7.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", default=["transformer", "mlp"])
    parser.add_argument("--rates", default="1gbit,10gbit", help="in tc's units")
    known = [*slow_link.DDP, *slow_link.FASTDP]
    parser.add_argument("--only", default=";".join(known), help="by default: %(default)s")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--check-model", action="store_true")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("pass at least 1 step")
    if not set(names := args.only.split(";")) <= set(known):
        parser.error(f"--only takes some of: {';'.join(known)}")
    try:
        if args.check_model:
            return check_model(args.steps)
        for rate in args.rates.split(","):
            for model in args.models:
                against_ddp(model, rate, names, args.steps)
    except network.NoNamespacesError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
