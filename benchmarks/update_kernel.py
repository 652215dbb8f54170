"""Times one AdamW step on one GPU: fastdp, torch's fused kernel, and unfused CuPy.

    python -m benchmarks.update_kernel [--json FILE]

"device" is the time that the GPU spends, with the host's share hidden behind earlier work. "wall"
is a step among many in a row, so it is the slower of the host and the GPU. Bandwidth counts each
byte that the update must read or write, and is set against a large copy on the same card.
Under tests/cuda/simulate it uses small shapes, to test the script. Those figures mean nothing.
"""

import argparse
import importlib.util
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fastdp
from fastdp.bench.models import MODELS
from tests.cuda.simulation import SIMULATED

Shape = tuple[int, ...]
Step = Callable[[], object]

TARGET_SHARE_OF_COPY = 0.9
BYTES_PER_PARAMETER = 28  # reads weight, gradient and two moments; writes all but the gradient
LR, BETA1, BETA2, EPS, DECAY = 1e-3, 0.9, 0.999, 1e-8, 0.01


def shapes_of(name: str) -> list[Shape]:
    with torch.device("meta"):
        return [tuple(parameter.shape) for parameter in MODELS[name].build().parameters()]


def parameters(shapes: list[Shape]) -> nn.ParameterList:
    torch.manual_seed(0)
    model = nn.ParameterList([torch.randn(shape, device="cuda") for shape in shapes])
    for parameter in model:
        parameter.grad = torch.randn_like(parameter)
    return model


def adamw(model: nn.Module, **options: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), LR, (BETA1, BETA2), EPS, DECAY, **options)


def with_fastdp(model: nn.ParameterList) -> Step:
    optimizer = adamw(model)
    fastdp.fuse(model, optimizer)
    return optimizer.step


def with_torch(model: nn.ParameterList) -> Step:
    return adamw(model, fused=True).step


def with_cupy(model: nn.ParameterList) -> Step:
    """A kernel per operation and parameter, on the same memory through DLPack."""
    arrays = importlib.import_module("cupy")
    rows = []
    for parameter in model:
        weight = arrays.from_dlpack(parameter.detach())
        moments = arrays.zeros_like(weight), arrays.zeros_like(weight)
        rows.append((weight, arrays.from_dlpack(parameter.grad), *moments))
    steps = 0

    def step() -> None:
        nonlocal steps
        steps += 1
        rate, correction = LR / (1 - BETA1**steps), math.sqrt(1 - BETA2**steps)
        for weight, gradient, first, second in rows:
            first += (1 - BETA1) * (gradient - first)
            second *= BETA2
            second += (1 - BETA2) * gradient * gradient
            weight *= 1 - LR * DECAY
            weight -= rate * first / (arrays.sqrt(second) / correction + EPS)

    return step


def wall_ms(step: Step, repeats: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / repeats


def device_ms(step: Step) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(20_000_000)  # about 10 ms, in which the host queues the step
    start.record()
    step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def copy_gb_per_s(count: int, repeats: int) -> float:
    source = torch.randn(count, device="cuda")
    target = source.clone()
    times = [device_ms(lambda: target.copy_(source)) for _ in range(repeats)]
    return 2 * source.nbytes / statistics.median(times) / 1e6


def measure(shapes: list[Shape], repeats: int, copy_rate: float) -> dict[str, Any]:
    makers = {"fastdp": with_fastdp, "torch fused": with_torch}
    if not SIMULATED and importlib.util.find_spec("cupy"):
        makers["cupy unfused"] = with_cupy
    models = {name: parameters(shapes) for name in makers}
    steps = {name: make(models[name]) for name, make in makers.items()}
    for step in steps.values():
        wall_ms(step, 3)
    # A fast wrong answer is worth nothing.
    want: list[Tensor] = list(models["torch fused"])
    for model in models.values():
        torch.testing.assert_close(list(model), want, rtol=0, atol=1e-5)

    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(repeats):  # interleaved, so that a change of clock speed hits all alike
        for name, step in steps.items():
            times[name].append(device_ms(step))
    median = {name: statistics.median(samples) for name, samples in times.items()}
    count = sum(map(math.prod, shapes))
    rate = BYTES_PER_PARAMETER * count / median["fastdp"] / 1e6
    return {
        "tensors": len(shapes),
        "parameters": count,
        "device_ms": median,
        "device_ms_range": {name: [min(samples), max(samples)] for name, samples in times.items()},
        "wall_ms": {name: wall_ms(step, repeats) for name, step in steps.items()},
        "gb_per_s": rate,
        "share_of_copy": rate / copy_rate,
        "meets_targets": rate >= TARGET_SHARE_OF_COPY * copy_rate
        and median["fastdp"] < median["torch fused"],
    }


def table(report: dict[str, Any]) -> str:
    lines = [
        f"AdamW, fp32, on {report['hardware']}; a copy moves {report['copy_gb_per_s']:.0f} GB/s"
    ]
    for model, result in report["models"].items():
        verdict = "met" if result["meets_targets"] else "MISSED"
        lines.append(f"{model}: {result['share_of_copy']:.0%} of the copy; targets {verdict}")
        for name, on_device in result["device_ms"].items():
            wall = result["wall_ms"][name]
            lines.append(f"  {name:13} device {on_device:8.3f} ms   wall {wall:8.3f} ms")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    models = {name: shapes_of(name) for name in ("resnet50", "gpt2")}
    if not torch.cuda.is_available():
        parser.error("there is no GPU. To test this script, run it under tests/cuda/simulate.")
    repeats, copied = 30, 1 << 28
    if SIMULATED:
        repeats, copied = 2, 1 << 20
        models = {name: [tuple(min(n, 8) for n in s) for s in models[name]] for name in models}
    copy_rate = copy_gb_per_s(copied, repeats)
    report = {
        "hardware": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "build": fastdp._C.cuda_build(),
        "copy_gb_per_s": copy_rate,
        "models": {name: measure(s, repeats, copy_rate) for name, s in models.items()},
    }
    print(table(report))
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
