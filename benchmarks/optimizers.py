"""The targets for other optimizers than the fused ones, and for LARC, on two CPU ranks in turns.

python -m benchmarks.optimizers [--steps N] [CASE ...]
"""

import argparse
import copy
from functools import partial

import torch
from torch import nn

import fastdp
from benchmarks.steps import CPU, named, whole_steps
from fastdp.bench import race
from fastdp.bench.contenders import PEERS, RATE, with_fastdp
from fastdp.bench.models import Block, Regression
from fastdp.bench.workload import Workload
from tests import ranks

RANKS = 2


def transformer(width: int, layers: int) -> Workload:
    torch.manual_seed(0)
    model: nn.Module = Regression(*(Block(width) for _ in range(layers)))
    torch.manual_seed(1 + torch.distributed.get_rank())
    return Workload("", model, (torch.randn(2, 32, width), torch.randn(2, 32, width)), 2)


# The workload, the optimizer, and the target for the speed-up over DDP.
SPLIT = {
    "muon-64": (partial(transformer, 64, 4), "muon", 1.7),
    "muon-128": (partial(transformer, 128, 4), "muon", 1.7),
    "nadam-mlp": (partial(named, "mlp"), "nadam", 1.0),
    "rmsprop-mlp": (partial(named, "mlp"), "rmsprop", 1.0),
}
LARC = {"larc-mlp": "mlp", "larc-resnet18": "resnet18"}
LARC_LIMIT = 1.15


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def split(_: int, __: int, name: str, steps: int) -> str:
    build, optimizer, target = SPLIT[name]
    load = build()
    load.optimizer = optimizer
    ours = with_fastdp(load)
    peers = {peer: PEERS[peer](load) for peer in ("ddp", "zero")}
    contenders = {"fastdp": ours} | peers
    times = race.race({who: whole_steps(c, load.batch) for who, c in contenders.items()}, steps)
    for peer, contender in peers.items():
        gap = race.gap(load.model.parameters(), ours.weights(), contender.weights())
        assert gap < race.TOLERANCE[torch.float32], (peer, gap)
    ddp, zero = (times[peer].over(times["fastdp"]) for peer in peers)

    held = torch.tensor(ours.model.stats()["sharded_state_bytes"])  # type: ignore[operator]
    torch.distributed.all_reduce(held, torch.distributed.ReduceOp.MAX)
    whole = filter(None, (peers["ddp"].optimizer, peers["ddp"].second))
    sizes = [sum(t.nbytes for t in entry.values()) for o in whole for entry in o.state.values()]
    return (
        ", ".join(f"{who} {row.median:.1f} ms" for who, row in times.items())
        + f"; {ddp:.2f}x DDP ({target}x {verdict(ddp >= target)})"
        + f", {zero:.2f}x ZeRO (1x {verdict(zero >= 1)})"
        + f"; state {held / sum(sizes):.2f} of DDP's"
        + f" ({verdict(bool(held <= sum(sizes) / RANKS + max(sizes)))})"
    )


def larc(_: int, __: int, name: str, steps: int) -> str:
    load, solvers = named(LARC[name]), {}
    for rule in ("sgd", "larc"):
        config = fastdp.SolverConfig(
            base_lr=RATE, lr_policy="fixed", momentum=0.9, weight_decay=1e-4, larc=rule == "larc"
        )
        net = fastdp.Net(copy.deepcopy(load.model), lambda model, x: model(x), [load.batch] * 1000)
        # Two models on one group would otherwise send nothing during backward.
        solvers[rule] = fastdp.Solver(config, net, overlap="reduce")
    turns = {rule: race.back_to_back(partial(s.step, 1), CPU) for rule, s in solvers.items()}
    times = race.race(turns, steps)
    for solver in solvers.values():
        solver.close()
    ratio = times["larc"].over(times["sgd"])
    return (
        ", ".join(f"{rule} {row.median:.1f} ms" for rule, row in times.items())
        + f"; {ratio:.2f} of SGD's time (at most {LARC_LIMIT}: {verdict(ratio <= LARC_LIMIT)})"
    )


def main() -> None:
    cases = dict.fromkeys(SPLIT, split) | dict.fromkeys(LARC, larc)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(cases)}")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    if not set(args.cases) <= set(cases) or args.steps < 1:
        parser.error(f"pass at least 1 step, and cases from: {', '.join(cases)}")
    print(f"torch {torch.__version__}; medians, and median ratios of steps from the same round")
    for name in args.cases or cases:
        line = ranks.run(cases[name], RANKS, name, args.steps, seconds=3600)[0]
        print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
