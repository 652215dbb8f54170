"""Times fastdp against tuned DDP on the same ranks, in alternating steps.

    python -m benchmarks.against_ddp [--ranks N] [--steps N] [--transport T] [--link R] [CASE ...]

Both train with fp32 AdamW on CPU ranks of one thread each. DDP gets `gradient_as_bucket_view=True`
and `fused=True`; fastdp gets its defaults. A step's time is that of its slowest rank.
`--link 1gbit` puts two ranks in network namespaces joined at that rate, which needs root.
"""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import fastdp
from tests import network, ranks

WARM_UP = 5


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = tuple(ctx.gradients)
        ctx.gradients.clear()  # autograd copies a gradient that anyone else still holds
        return None, *gradients


class ReadyGradients(nn.Module):
    """Its forward pass makes the gradients, so that backward only hands them over."""

    def __init__(self, tensors: int, elements: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(elements) for _ in range(tensors))

    def forward(self, inputs: Tensor) -> Tensor:
        gradients = [torch.full_like(weight, float(inputs)) for weight in self.weights]
        return _HandOver.apply(gradients, *self.weights)


class Stack(nn.Sequential):
    def __init__(self, depth: int, width: int) -> None:
        super().__init__(*(m for _ in range(depth) for m in (nn.Linear(width, width), nn.Tanh())))

    def forward(self, inputs: Tensor) -> Tensor:
        return (super().forward(inputs) - inputs).square().mean()


@dataclass(frozen=True)
class Case:
    model: Callable[[], nn.Module]
    inputs: tuple[int, ...]
    clip: bool = False
    times_forward: bool = True


CASES = {
    "update-26M": Case(functools.partial(ReadyGradients, 26, 1_000_000), (), times_forward=False),
    "mlp": Case(functools.partial(Stack, 6, 2048), (16, 2048)),
    "mlp-clipped": Case(functools.partial(Stack, 6, 2048), (16, 2048), clip=True),
    "many-small": Case(functools.partial(Stack, 200, 32), (8, 32)),
    "many-small-clipped": Case(functools.partial(Stack, 200, 32), (8, 32), clip=True),
}


def timed_step(case: Case, model: nn.Module, optimizer: Any, inputs: Tensor) -> float:
    loss = None if case.times_forward else model(inputs)
    dist.barrier()
    start = time.perf_counter()
    (model(inputs) if loss is None else loss).backward()
    if case.clip:
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    optimizer.zero_grad()
    return time.perf_counter() - start


def measure(case: Case, steps: int, transport: str) -> str:
    ours = case.model()
    theirs = copy.deepcopy(ours)
    our_optimizer = torch.optim.AdamW(ours.parameters(), lr=1e-4)
    their_optimizer = torch.optim.AdamW(theirs.parameters(), lr=1e-4, fused=True)
    contenders = [
        (DistributedDataParallel(theirs, gradient_as_bucket_view=True), their_optimizer),
        (fastdp.fuse(ours, our_optimizer, transport=transport), our_optimizer),
    ]
    seconds = torch.zeros(2, WARM_UP + steps)
    for step in range(WARM_UP + steps):
        inputs = torch.randn(case.inputs)
        for i in (0, 1) if step % 2 else (1, 0):
            seconds[i, step] = timed_step(case, *contenders[i], inputs)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    with torch.no_grad():
        pairs = zip(ours.parameters(), theirs.parameters(), strict=True)
        gap = max(float((a - b).abs().max()) for a, b in pairs)
    contenders[1][0].close()

    ddp, fused = (statistics.quantiles(row) for row in (1e3 * seconds[:, WARM_UP:]).tolist())
    cells = [f"{median:.1f} ({low:.1f}-{high:.1f})" for low, median, high in (ddp, fused)]
    return f"{cells[0]:>22}{cells[1]:>22}{ddp[1] / fused[1]:>9.2f}x{gap:>12.0e}"


def run(rank: int, world_size: int, names: list[str], steps: int, transport: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    if rank == 0:
        print(f"{world_size} ranks, torch {torch.__version__}; ms: median (quartiles) of {steps}")
        print(f"{'':20}{'tuned DDP':>22}{'fastdp':>22}{'speed-up':>10}{'weight gap':>12}")
    for name in names:
        row = measure(CASES[name], steps, transport)
        if rank == 0:
            print(f"{name:20}{row}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--transport", choices=["auto", "gloo"], default="auto")
    parser.add_argument("--link", metavar="RATE", help="in tc's units; implies gloo and two ranks")
    args = parser.parse_args()
    if not set(args.cases) <= set(CASES) or args.steps < 2:
        parser.error(f"pass at least 2 steps, and cases from: {', '.join(CASES)}")
    work = args.cases or list(CASES), args.steps
    if not args.link:
        fastdp.spawn(run, (*work, args.transport), devices=["cpu"] * args.ranks)
        return
    try:
        with network.limited_link(args.link) as link:
            ranks.run(run, 2, *work, "gloo", enter=link.enter)
    except network.NoNamespacesError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
