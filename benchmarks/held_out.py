"""What compression costs in held-out loss, over the exact run with the same seed.

    python -m benchmarks.held_out [--ranks 4] [--seeds 3] [--shard] [TASK ...]

The tasks are in tasks.py. Two of them need Debian's dataset-fashion-mnist and `transformers`.
"""

import argparse
import statistics

import torch

import fastdp
from benchmarks import tasks
from tests import ranks

TARGETS = {"int8": 0.002, "int4": 0.006}


def measure(_: int, __: int, name: str, seed: int, shard: bool) -> dict[str | None, float]:
    task, losses = tasks.TASKS[name], {}
    training, held_out = task.data()
    for compress in (None, *TARGETS):
        torch.manual_seed(seed)
        model = fastdp.fuse(task.build(), compress=compress, shard=shard)
        for _ in tasks.train(task, model, training, task.steps, seed):
            pass
        losses[compress] = tasks.held_out_loss(model.module, held_out, 4 * task.batch_size)
        del model
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", default=list(tasks.TASKS))
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--shard", action="store_true")
    args = parser.parse_args()
    if not set(args.tasks) <= set(tasks.TASKS) or args.seeds < 1 or args.ranks < 2:
        parser.error(f"pass 1 seed and 2 ranks or more, and tasks of: {', '.join(tasks.TASKS)}")
    for name in args.tasks:
        runs = [
            ranks.run(measure, args.ranks, name, seed, args.shard, seconds=7200)[0]
            for seed in range(args.seeds)
        ]
        print(f"{name}: exact", *(f"{losses[None]:.4f}" for losses in runs))
        for compress, target in TARGETS.items():
            costs = [losses[compress] / losses[None] - 1 for losses in runs]
            mean, each = statistics.fmean(costs), ", ".join(f"{cost:+.2%}" for cost in costs)
            verdict = "met" if mean <= target else "MISSED"
            print(f"  {compress} {mean:+.2%} ({each}); target {target:.1%} {verdict}", flush=True)


if __name__ == "__main__":
    main()
