"""How set-up and step time grow with ten times the parameters, or ten times the tensors.

    python -m benchmarks.scaling

Set-up is `fuse` and the first step. A step runs from gradients ready to weights updated. The
smaller model of each pair is too large for the caches, or too small for memory to matter.
"""

import gc
from functools import partial
from time import perf_counter

import torch

import fastdp
from benchmarks.steps import ReadyGradients, without_forward
from fastdp.bench import race
from fastdp.bench.contenders import Contender
from tests import ranks

TARGET = 12
# Tensors, and the elements in each.
PAIRS = {
    "parameters": ((10, 1_000_000), (10, 10_000_000)),
    "tensors": ((400, 512), (4000, 512)),
}


def fused(shape: tuple[int, int]) -> tuple[Contender, float]:
    """Also returns the seconds of set-up."""
    model = ReadyGradients(*shape)
    optimizer = torch.optim.AdamW(model.parameters())
    start = perf_counter()
    contender = Contender(fastdp.fuse(model, optimizer, overlap="reduce"), optimizer)
    seconds = perf_counter() - start
    return contender, seconds + without_forward(contender, 1.0)(1)[0]


def set_ups(shape: tuple[int, int], count: int) -> list[float]:
    seconds = []
    for _ in range(count):
        contender, taken = fused(shape)
        del contender
        gc.collect()
        seconds.append(taken)
    return seconds


def measure(_: int, __: int, pair: tuple[tuple[int, int], ...]) -> dict[str, list[float]]:
    set_up = race.race({str(shape): partial(set_ups, shape) for shape in pair}, 5)
    step = race.race({str(shape): without_forward(fused(shape)[0], 1.0) for shape in pair}, 20)
    kinds = {"set-up": set_up, "step": step}
    return {kind: [row.median for row in times.values()] for kind, times in kinds.items()}


def main() -> None:
    for name, pair in PAIRS.items():
        print(f"ten times the {name}:", " to ".join(f"{n} x {size:,}" for n, size in pair))
        for kind, (small, large) in ranks.run(measure, 2, pair, seconds=900)[0].items():
            verdict = "met" if large / small <= TARGET else "MISSED"
            print(f"  {kind:8}{small:9.1f} to {large:7.1f} ms{large / small:7.1f}x  {verdict}")


if __name__ == "__main__":
    main()
