"""Peak memory per rank while training, saving and resuming: fastdp beside DDP, ZeRO and FSDP2.

    python -m benchmarks.memory [--ranks 2 4 8] [--saving-ranks 4] [--device cuda]

The model is a transformer of 24 layers, and each step clips its gradients. Rank 0 saves with
torch.save, except where a row says "dcp". New processes then resume, each loading all of that file
and keeping what it has loaded, as most scripts do.

On a CPU a peak is the kernel's high-water mark of the resident set, less what the process had
before the model and less the pages of files. A shared page is split among those that map it. On a
GPU it is the peak of torch's allocator, which holds fastdp's buckets but not NCCL's buffers.
"""

import argparse
import multiprocessing
import re
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import fastdp
from fastdp.bench.models import Block, Regression, stack

LAYERS = 24
COLUMNS = "first steps", "training", "saving", "resuming", "rank 0 saving"
# Of the peak while training, over tuned DDP's, by the number of ranks.
SHARDING_TARGETS = {2: 0.68, 4: 0.50, 8: 0.40}
# Once for all ranks of all rows.
PRELOADED = [
    *("fastdp.bench.models", "fastdp.parallel.wrapper", "torch._dynamo", "torch.distributed.fsdp"),
    *("torch.distributed.checkpoint.state_dict", "torch.distributed.optim"),
]
AS_VIEWS = {"gradient_as_bucket_view": True}


@dataclass(frozen=True)
class Row:
    engine: str
    options: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    optimizer: str = "AdamW"
    saves_pieces: bool = False
    saves: bool = True


TUNED = {
    "DDP, tuned": Row("ddp", AS_VIEWS),
    "fastdp": Row("fastdp", AS_VIEWS),
    "shard=True": Row("fastdp", {"shard": True}),
    "shard=True, dcp": Row("fastdp", {"shard": True}, saves_pieces=True),
    # Its consolidate_state_dict() would take longer than all the other rows together.
    "ZeRO": Row("zero", AS_VIEWS, saves=False),
    "FSDP2, dcp": Row("fsdp2", saves_pieces=True),
}
# Each beside DDP with the same arguments, on the fewest ranks.
DEFAULTS = {
    "fp32": Row("fastdp"),
    "bf16": Row("fastdp", dtype=torch.bfloat16),
    "NAdam": Row("fastdp", optimizer="NAdam"),
}


def kib(file: str) -> dict[str, int]:
    lines = re.findall(r"^(\w+):\s+(\d+) kB", Path("/proc/self", file).read_text(), re.M)
    return {name: int(number) for name, number in lines}


class Meter:
    def __init__(self, device: torch.device) -> None:
        self.device, self.before = device, 0.0
        self.peak_mib()
        self.before = self.peak_mib()

    def peak_mib(self) -> float:
        """Since the last call. Collective."""
        dist.barrier()
        if self.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated() / 2**20
            torch.cuda.reset_peak_memory_stats()
        else:
            status = kib("status")
            private = status["VmHWM"] - status["RssFile"] - status["RssShmem"]
            peak = (private + kib("smaps_rollup")["Pss_Shmem"]) / 1024
            Path("/proc/self/clear_refs").write_text("5")
        dist.barrier()
        return peak - self.before


def layers(args: Any, count: int = LAYERS) -> nn.Sequential:
    if args.model == "mlp":
        return stack(count, args.width)
    return Regression(*(Block(args.width) for _ in range(count)))


def build(row: Row, args: Any, device: torch.device) -> tuple[nn.Module, Optimizer]:
    model, kind = layers(args).to(device, row.dtype), getattr(torch.optim, row.optimizer)
    settings = {"lr": 1e-6} | ({"fused": True} if row.optimizer == "AdamW" else {})
    if row.engine == "fsdp2":
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*(layer for layer in model if list(layer.parameters())), model):
            fully_shard(module, mesh=mesh)
    else:
        wrap = fastdp.fuse if row.engine == "fastdp" else DistributedDataParallel
        model = wrap(model, **row.options)
    if row.engine == "zero":
        return model, ZeroRedundancyOptimizer(model.parameters(), kind, **settings)
    return model, kind(model.parameters(), **settings)


def train(model: nn.Module, optimizer: Optimizer, width: int, steps: int) -> None:
    first = next(model.parameters())
    batch = torch.randn(2, 1, 2, width, device=first.device, dtype=first.dtype).unbind()
    for _ in range(steps):
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def save(row: Row, model: nn.Module, optimizer: Optimizer, path: Path) -> None:
    if row.saves_pieces:
        dcp.save(pieces(model, optimizer), checkpoint_id=path)
        return
    if dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


def load(row: Row, model: nn.Module, optimizer: Optimizer, path: Path) -> dict[str, Any]:
    if row.saves_pieces:
        dcp.load(parts := pieces(model, optimizer), checkpoint_id=path)
        set_state_dict(
            model, optimizer, model_state_dict=parts["model"], optim_state_dict=parts["optimizer"]
        )
    else:
        parts = torch.load(path, "cpu")
        model.load_state_dict(parts["model"])
        optimizer.load_state_dict(parts["optimizer"])
    return parts


def pieces(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def first_run(row: Row, args: Any, meter: Meter, path: Path) -> list[float]:
    model, optimizer = build(row, args, meter.device)
    peaks = []
    for steps in (2, 2):  # DDP builds its buckets again in its second step
        train(model, optimizer, args.width, steps)
        peaks.append(meter.peak_mib())
    if row.saves:
        save(row, model, optimizer, path)
        peaks.append(meter.peak_mib())
    return peaks


def resumed_run(row: Row, args: Any, meter: Meter, path: Path) -> list[float]:
    model, optimizer = build(row, args, meter.device)
    checkpoint = load(row, model, optimizer, path)
    train(model, optimizer, args.width, 2)
    peak = meter.peak_mib()
    del checkpoint
    return [peak]


def on_a_rank(
    rank: int, ranks: int, run: Callable[..., list[float]], row: Row, args: Any, folder: Path
) -> list[float]:
    torch.set_num_threads(1)
    device = torch.device("cpu")
    if args.device == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank))
    store = dist.FileStore(str(folder / run.__name__), ranks)
    backend = "cpu:gloo,cuda:nccl" if args.device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    if args.bucket_cap_mb and row.engine != "fsdp2":
        row = replace(row, options=row.options | {"bucket_cap_mb": args.bucket_cap_mb})
    # So that what torch sets up at its first step is counted for nobody.
    small = layers(argparse.Namespace(model=args.model, width=64), 1).to(device, row.dtype)
    train(small, torch.optim.AdamW(small.parameters(), fused=True), 64, 1)
    return run(row, args, Meter(device), folder / "checkpoint")


def measure(row: Row, ranks: int, args: argparse.Namespace) -> list[list[float]]:
    """By phase, each rank's peak in MiB."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    peaks: list[list[float]] = []
    with tempfile.TemporaryDirectory() as folder:
        for run in (first_run, resumed_run) if row.saves else (first_run,):
            with ProcessPoolExecutor(ranks, context) as pool:
                rest = ranks, run, row, args, Path(folder)
                jobs = [pool.submit(on_a_rank, rank, *rest) for rank in range(ranks)]
                peaks += map(list, zip(*(job.result() for job in jobs), strict=True))
    return peaks


def table(title: str, rows: dict[str, Row], ranks: int, args: Any) -> dict[str, list[float]]:
    """Prints the mean over the ranks, and its ratio to the first row's. Returns those ratios."""
    print(f"\n{title:22}{''.join(f'{c:>14}' for c in COLUMNS[: None if args.saves else 2])}")
    results, first = {}, None
    for name, row in rows.items():
        peaks = measure(replace(row, saves=row.saves and args.saves), ranks, args)
        means = [*map(statistics.mean, peaks), *(saving[0] for saving in peaks[2:3])]
        first = first or means
        results[name] = [ours / theirs for ours, theirs in zip(means, first, strict=False)]
        cells = (
            f"{mib:7.0f} ({ratio:.2f})" for mib, ratio in zip(means, results[name], strict=True)
        )
        print(f"{name:22}{''.join(cells)}", flush=True)
    return results


def verdict(claim: str, holds: bool) -> None:
    print(f"{claim}: {'met' if holds else 'MISSED'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=list(SHARDING_TARGETS))
    parser.add_argument(
        "--saving-ranks", type=int, nargs="*", default=[4], help="those that also save and resume"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", choices=["transformer", "mlp"], default="transformer")
    parser.add_argument("--width", type=int, default=320)
    parser.add_argument("--bucket-cap-mb", type=float, help="for every row that has buckets")
    parser.add_argument("--rows", nargs="+", choices=[*TUNED, *DEFAULTS], metavar="ROW")
    args = parser.parse_args()
    wanted = {"DDP, tuned", *(args.rows or [*TUNED, *DEFAULTS])}
    weights = LAYERS * sum(parameter.nbytes for parameter in layers(args, 1).parameters())
    print(f"MiB a rank. The weights take {weights / 2**20:.0f} in fp32.")
    for ranks in args.ranks if len(wanted & TUNED.keys()) > 1 else ():
        args.saves = ranks in args.saving_ranks
        rows = {name: row for name, row in TUNED.items() if name in wanted}
        if not args.saves:
            rows.pop("shard=True, dcp", None)
        if ratios := table(f"{ranks} ranks", rows, ranks, args).get("shard=True"):
            if target := SHARDING_TARGETS.get(ranks):
                verdict(f"shard=True trains in {target:.2f} of DDP's", ratios[1] <= target)
            if args.saves:
                verdict("and saves and resumes below DDP's", max(ratios[2:4]) < 1)
    args.saves = True
    for name, row in DEFAULTS.items():
        if name in wanted:
            rows = {"DDP": replace(row, engine="ddp"), "fastdp": row}
            ratios = table(f"{name}, no options", rows, min(args.ranks), args)["fastdp"]
            verdict("at most DDP's", max(ratios) <= 1)


if __name__ == "__main__":
    main()
