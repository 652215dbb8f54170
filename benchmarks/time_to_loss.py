"""The README's chart: held-out loss against wall-clock time, on two ranks across a slow link.

    python -m benchmarks.time_to_loss [--rate 1gbit] [--steps N] [--chart docs/slow-link.png]

Every contender trains the same language model from the same start on the same batches. They take
turns of 25 steps, and the clock stops for the evaluation. Making the link needs root.
"""

import argparse
import time

import torch
import torch.distributed as dist

from benchmarks import slow_link, tasks
from tests import network, ranks

STEPS_PER_TURN = 25
COLOURS = "#1c2430", "#7b8694", "#c98a1b", "#0b62c4", "#1aa37a"
# For each contender, the seconds so far and the loss after each turn.
Curves = dict[str, list[tuple[float, float]]]


def measure(_: int, __: int, steps: int) -> Curves:
    task, runs = tasks.LINK_BOUND, {}
    training, held_out = task.data()
    for name in slow_link.HEADLINE:
        torch.manual_seed(0)
        model = slow_link.wrap(name, task.build())
        runs[name] = model, tasks.train(task, model, training, steps, seed=0)
    curves: Curves = {name: [] for name in runs}
    for done in range(0, steps, STEPS_PER_TURN):
        for name, (model, run) in runs.items():
            torch.manual_seed(done * dist.get_world_size() + dist.get_rank())
            dist.barrier()
            start = time.perf_counter()
            for _ in range(min(STEPS_PER_TURN, steps - done)):
                next(run)
            dist.barrier()
            seconds = time.perf_counter() - start + (curves[name][-1][0] if done else 0)
            curves[name].append((seconds, tasks.held_out_loss(model.module, held_out, 16)))
    return curves


def draw(curves: Curves, rate: str, path: str) -> None:
    from matplotlib.figure import Figure  # only charts need it

    figure = Figure(figsize=(8, 3.6), dpi=150, layout="constrained")
    axes = figure.subplots()
    for (name, curve), colour in zip(curves.items(), COLOURS, strict=True):
        seconds, loss = curve[-1]
        label = f"{name}: {loss:.3f} after {seconds:.0f} s"
        axes.plot(*zip(*curve, strict=True), "-o", color=colour, label=label, markevery=[-1])
    axes.set(xlabel=f"seconds, on two CPU ranks with a link of {rate}", ylabel="held-out loss")
    axes.set_xlim(left=0)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rate", default="1gbit", help="in tc's units")
    parser.add_argument("--steps", type=int, default=tasks.LINK_BOUND.steps)
    parser.add_argument("--chart", metavar="FILE")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("pass at least 1 step")
    try:
        with network.limited_link(args.rate) as link:
            curves = ranks.run(measure, 2, args.steps, enter=link.enter, seconds=7200)[0]
    except network.NoNamespacesError as error:
        parser.error(str(error))
    for name, curve in curves.items():
        seconds, loss = curve[-1]
        print(f"{name:16}{seconds:7.1f} s {curves['DDP'][-1][0] / seconds:5.2f}x  loss {loss:.4f}")
    if args.chart:
        draw(curves, args.rate.replace("gbit", " Gbit/s").replace("mbit", " Mbit/s"), args.chart)


if __name__ == "__main__":
    main()
