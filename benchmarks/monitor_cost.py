"""What a Monitor costs, as a share of the `mlp` step on two CPU ranks.

    python -m benchmarks.monitor_cost

Blocks of steps run with and without a Monitor in turn, on one model, with a record every ten
steps. The difference is smaller than the noise of the `mlp` step, so it is also measured on the
same layers made narrow. A Monitor's work does not depend on their width.
"""

import contextlib
import statistics
import tempfile
import time

import torch
import torch.distributed as dist

import fastdp
from fastdp.bench.models import stack


def compare(width: int, steps: int, pairs: int, folder: str) -> tuple[float, list[float]]:
    """Returns the plain step's seconds, and what the Monitor added to it in each pair of blocks."""
    model = stack(6, width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    model = fastdp.fuse(model, optimizer)
    loader = [(torch.randn(16, width), torch.randn(16, width))] * steps

    def block(watched: bool) -> float:
        monitor = fastdp.Monitor(model, folder, interval=10) if watched else None
        with monitor or contextlib.nullcontext():
            dist.barrier()
            start = time.perf_counter()
            for batch in monitor.batches(loader) if monitor else loader:
                loss = model(batch)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                if monitor:
                    monitor.log(loss=loss)
            return (time.perf_counter() - start) / steps

    block(watched=True)
    plain, added = [], []
    for pair in range(pairs):
        seconds = {watched: block(watched) for watched in (pair % 2 == 0, pair % 2 == 1)}
        plain.append(seconds[False])
        added.append(seconds[True] - seconds[False])
    model.close()
    return statistics.median(plain), added


def run(rank: int, world_size: int, folder: str) -> None:
    torch.set_num_threads(1)
    results = {"mlp": compare(2048, 10, 14, folder), "narrow": compare(32, 200, 10, folder)}
    if rank == 0:
        mlp_step = results["mlp"][0]
        print(f"{'':8}{'step, ms':>10}{'added, ms (quartiles)':>28}{'of the mlp step':>18}")
        for name, (step, added) in results.items():
            low, median, high = (1000 * value for value in statistics.quantiles(added))
            spread = f"{median:.2f} ({low:.2f} to {high:.2f})"
            print(f"{name:8}{1000 * step:10.1f}{spread:>28}{median / 1000 / mlp_step:18.2%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as run_dir:
        fastdp.spawn(run, (run_dir,), devices=["cpu"] * 2)
