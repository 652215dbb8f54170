"""Times a training loop with and without a Prefetcher, in alternating epochs.

    python -m benchmarks.prefetch

The loader sleeps, as one that waits for storage does, for as long as a step computes.
"""

import statistics
import time
from collections.abc import Iterable, Iterator

import torch

import fastdp
from fastdp.bench.models import Batch, stack

BATCHES = 40
ROUNDS = 5


def main() -> None:
    torch.set_num_threads(1)
    model = stack(6, 512)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    model = fastdp.fuse(model, optimizer)

    def load(seconds: float) -> Iterator[Batch]:
        for _ in range(BATCHES):
            time.sleep(seconds)
            yield torch.randn(32, 512), torch.randn(32, 512)

    def seconds_per_step(batches: Iterable[Batch]) -> float:
        start = time.perf_counter()
        for batch in batches:
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        return (time.perf_counter() - start) / BATCHES

    rounds = []
    for _ in range(1 + ROUNDS):
        computing = seconds_per_step(load(0))
        plain = seconds_per_step(load(computing))
        prefetched = seconds_per_step(fastdp.Prefetcher(load(computing), "cpu"))
        rounds.append((computing, plain, prefetched))
    del rounds[0]  # the warm-up
    print(f"ms per step: median of {ROUNDS} epochs of {BATCHES} batches")
    names = "computing alone", "plain loader", "Prefetcher"
    for name, times in zip(names, zip(*rounds, strict=True), strict=True):
        print(f"{name:16}{1000 * statistics.median(times):6.1f}")
    gains = [plain / prefetched for _, plain, prefetched in rounds]
    print(f"speed-up {statistics.median(gains):.2f}x ({min(gains):.2f}-{max(gains):.2f})")


if __name__ == "__main__":
    main()
