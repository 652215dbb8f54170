"""The schedules against tuned DDP across a link of limited rate: two ranks, AdamW with clipping.

    python -m benchmarks.link [--rates 1gbit,10gbit] [--bucket-cap-mb MB] [--steps N] [MODEL ...]
    python -m benchmarks.link --check-model

The ranks are in network namespaces, which needs root. DDP and fastdp get the same bucket size.
`--check-model` sets every schedule beside the cost model's figure, for the mlp over 1 Gbit/s.
"""

import argparse
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

from benchmarks import cost_model
from benchmarks.speed import ALONE, passes_alone
from benchmarks.steps import CPU, clipped_steps, named, whole_steps
from fastdp.bench import race
from fastdp.bench.contenders import with_ddp, with_fastdp
from fastdp.bench.tune import whole_turn
from tests import network, ranks

TARGETS = {("transformer", "1gbit"): 1.12, ("mlp", "1gbit"): 1.08}

# fuse's options, or None for DDP. A name with "bf16" in it also gets torch's hook.
Entrants = dict[str, dict[str, Any] | None]
AGAINST_DDP: Entrants = {
    "DDP": None,
    "forward": {"overlap": "forward"},
    "DDP, bf16": None,
    "forward, bf16": {"overlap": "forward"},
    "unsharded, bf16": {},
}
MODELLED: Entrants = {
    "DDP, unsharded": {},
    **{
        f"sharded, {overlap}": {"shard": True, "overlap": overlap}
        for overlap in ("none", "reduce", "forward", "update")
    },
}


def measure(
    _: int, __: int, model: str, entrants: Entrants, bucket_cap_mb: float, steps: int
) -> dict[str, race.Times]:
    load, contenders = named(model), {}
    for name, options in entrants.items():
        # Two fused models on one group would not overlap.
        shared = {"bucket_cap_mb": bucket_cap_mb, "process_group": dist.new_group()}
        contenders[name] = (
            with_ddp(load, **shared)
            if options is None
            else with_fastdp(load, transport="gloo", **shared, **options)
        )
        if "bf16" in name:
            wrapper: Any = contenders[name].model
            wrapper.register_comm_hook(shared["process_group"], bf16_compress_hook)
    clips = "DDP" in entrants  # overlap="update" allows no clipping
    timed = contenders | ({} if clips else {ALONE: passes_alone(load)})
    steps_of = clipped_steps if clips else whole_steps
    turns = {name: whole_turn(c, steps_of(c, load.batch), CPU) for name, c in timed.items()}
    times = race.race(turns, steps, warm_up=2)
    first, *others = contenders
    for name in others:
        weights = contenders[first].weights(), contenders[name].weights()
        gap = race.gap(load.model.parameters(), *weights)
        assert gap < race.TOLERANCE[torch.bfloat16 if "bf16" in name else torch.float32], name
    return times


def across(rate: str, *arguments: Any) -> dict[str, race.Times]:
    with network.limited_link(rate) as link:
        times: dict[str, race.Times] = ranks.run(
            measure, 2, *arguments, enter=link.enter, seconds=3600
        )[0]
    return times


def against_ddp(model: str, rate: str, bucket_cap_mb: float, steps: int) -> None:
    times = across(rate, model, AGAINST_DDP, bucket_cap_mb, steps)
    print(f"{model}, {rate}, buckets of {bucket_cap_mb:g} MiB")
    for name, row in times.items():
        rival = "DDP, bf16" if "bf16" in name and "DDP" not in name else "DDP"
        gain, spread = times[rival].over(row), "({:.4g}-{:.4g})".format(*row.quartiles)
        line = f"  {name:16}{row.median:7.4g} ms {spread:16}{gain:5.2f}x {rival}"
        if name == "forward" and (target := TARGETS.get((model, rate))):
            line += f"; target {target}x {'met' if gain >= target else 'MISSED'}"
        print(line, flush=True)


def check_model(steps: int) -> None:
    times = across("1gbit", "mlp", MODELLED, cost_model.BUCKET_BYTES / 2**20, steps)
    projected = cost_model.exposed_seconds(cost_model.CHECK)
    print(f"{'exposed ms':18}{'projected':>10}{'measured':>10}{'ratio':>7}")
    for name in MODELLED:
        expected, found = 1e3 * projected[name], times[name].median - times[ALONE].median
        print(f"{name:18}{expected:10.0f}{found:10.0f}{found / expected:7.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", default=["transformer", "mlp"])
    parser.add_argument("--rates", default="1gbit,10gbit", help="in tc's units")
    parser.add_argument("--bucket-cap-mb", metavar="MB", type=float, default=5)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--check-model", action="store_true")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("pass at least 1 step")
    try:
        if args.check_model:
            return check_model(args.steps)
        for rate in args.rates.split(","):
            for model in args.models:
                against_ddp(model, rate, args.bucket_cap_mb, args.steps)
    except network.NoNamespacesError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
