"""Times the host's share of a training step on a GPU: how long Python takes to queue it.

    python -m benchmarks.host_time [--ranks N] [--json FILE]

The batch has two samples and the GPU is idle when a step starts, so the host never waits for it.
One rank sets fastdp beside DDP and beside no wrapper at all. More ranks also set NCCL's two modes
and overlap="forward" side by side. They may share one GPU, since the time that it takes is left
out.
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fastdp
from fastdp.bench.models import MODELS
from tests.cuda.simulation import SIMULATED
from tests.ranks import run

NAMES = ("many-small",) if SIMULATED else ("many-small", "resnet50")
WARM_UP, STEPS = (1, 1) if SIMULATED else (4, 20)


def contender(name, model_name):
    model = MODELS[model_name].build().cuda()
    if name.startswith("fastdp"):
        os.environ["FASTDP_NCCL_NONBLOCKING"] = str(int("non-blocking" in name))
        optimizer = torch.optim.AdamW(model.parameters())
        # Engines on one group would share a communicator, and so its mode.
        group, overlap = dist.new_group(), "forward" if "forward" in name else None
        return fastdp.fuse(model, optimizer, process_group=group, overlap=overlap), optimizer
    if name == "DDP":
        group = dist.new_group(backend="nccl")
        model = DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def queuing_ms(model, optimizer, batch):
    torch.cuda.synchronize()
    dist.barrier()
    start = time.perf_counter()
    optimizer.zero_grad()
    model(batch).backward()
    optimizer.step()
    return (time.perf_counter() - start) * 1e3


def measure(rank, ranks):
    names = ["fastdp", "DDP", "no wrapper" if ranks == 1 else "fastdp, non-blocking NCCL"]
    names += ['fastdp, overlap="forward"'] * (ranks > 1)
    medians = {}
    for model_name in NAMES:
        batch = tuple(tensor.cuda() for tensor in MODELS[model_name].batch(2))
        contenders = {name: contender(name, model_name) for name in names}
        rounds = [  # interleaved, so that a change of clock speed hits all alike
            {name: queuing_ms(*pair, batch) for name, pair in contenders.items()}
            for _ in range(WARM_UP + STEPS)
        ]
        torch.cuda.synchronize()
        medians[model_name] = {n: statistics.median(r[n] for r in rounds[WARM_UP:]) for n in names}
    return {"hardware": torch.cuda.get_device_name(), "ranks": ranks, "host_ms": medians}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    if not torch.cuda.device_count():
        parser.error("there is no GPU. To test this script, run it under tests/cuda/simulate.")
    report = run(measure, arguments.ranks, device="cuda")[0]
    print(f"The host's time for a step, with {report['ranks']} rank(s) on {report['hardware']}")
    for model_name, medians in report["host_ms"].items():
        print(f"{model_name}:", ", ".join(f"{name} {ms:.2f} ms" for name, ms in medians.items()))
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
