"""Runs common training loops on two GPU ranks, under DDP and under fastdp, and counts their costs.

    python -m benchmarks.loops [LOOP ...] [--json FILE]

The models are small, and the buckets with them. It fails if the two end with different losses.
Only the simulation can count NCCL launches, host waits and the memory outside torch's allocator.
Only a card gives a time, which says little if the ranks share it.
"""

import argparse
import contextlib
import gc
import json
import math
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fastdp
from fastdp.bench.models import Block, Embeddings, Residual
from tests.cuda.simulation import SIMULATED, blocking_calls, nccl_launches
from tests.ranks import run

WARM_UP, STEPS = (3, 1) if SIMULATED else (5, 10)
VOCABULARY, CONTEXT, WIDTH = 512, 8, 128
MICRO_BATCHES = 2
BUCKET_MB = 1  # the least that torch.compile splits a graph by
LOSS_TOLERANCE = 2**-7  # of the loss: one step between bf16 numbers


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        embeddings, head = Embeddings(VOCABULARY, CONTEXT, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        head.weight = embeddings.tokens
        self.layers = nn.Sequential(embeddings, Block(WIDTH), Block(WIDTH), Block(WIDTH), head)

    def forward(self, tokens):
        logits = self.layers(tokens[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def token_batches():
    return torch.randint(VOCABULARY, (MICRO_BATCHES, 2, CONTEXT + 1)).cuda()


# Each loop wraps its model, and returns a function that takes a step and returns its loss.


def nanogpt(wrap, group):
    """bf16 autocast, compiled. Dynamo splits the graph, whichever back end then takes the parts."""
    net, batches = LanguageModel().cuda(), token_batches()
    groups = [
        {"params": [p for p in net.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in net.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=6e-4, betas=(0.9, 0.95), fused=True)
    model = wrap(torch.compile(net, backend="aot_eager"))

    def step(number):
        for settings in optimizer.param_groups:
            settings["lr"] = 6e-4 * math.cos(number / 100)
        for micro_step, tokens in enumerate(batches):
            model.require_backward_grad_sync = micro_step == MICRO_BATCHES - 1
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens) / MICRO_BATCHES
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        return loss.item()

    return step


def trainer(wrap, group):
    """What Hugging Face's Trainer does with a model that was loaded in bf16."""
    net, batches = LanguageModel().cuda().bfloat16(), token_batches()
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda number: 1 - number / 100)
    model = wrap(net)

    def step(_):
        for micro_step, tokens in enumerate(batches):
            with model.no_sync() if micro_step < MICRO_BATCHES - 1 else contextlib.nullcontext():
                loss = model(tokens) / MICRO_BATCHES
                loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        model.zero_grad()
        return loss.detach()

    return step


def resnet(wrap, group):
    """fp16 autocast with a GradScaler, SyncBatchNorm and channels_last."""
    blocks = Residual(3, 32, 64, 1), Residual(64, 128, 256, 2), Residual(256, 128, 256, 1)
    net = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))
    net = nn.SyncBatchNorm.convert_sync_batchnorm(net, group)
    net.to("cuda", memory_format=torch.channels_last)
    images = torch.randn(4, 3, 4, 4).to("cuda", memory_format=torch.channels_last)
    labels = torch.randint(10, (4,)).cuda()
    optimizer = torch.optim.SGD(net.parameters(), 1e-3, 0.9, weight_decay=1e-4, fused=True)
    scaler = torch.amp.GradScaler(init_scale=256)
    model = wrap(net)

    def step(_):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = nn.functional.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step


def reduce_overhead(wrap, group):
    """CUDA graphs from torch.compile. The simulation has none, and only splits the graph."""
    layers = [layer for _ in range(3) for layer in (nn.Linear(512, 512), nn.Tanh())]
    net, inputs = nn.Sequential(*layers).cuda(), torch.randn(8, 512).cuda()
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    how = {"backend": "aot_eager"} if SIMULATED else {"mode": "reduce-overhead"}
    model = wrap(torch.compile(net, **how))

    def step(_):
        torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        loss = (model(inputs) - inputs).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


LOOPS = {
    "nanogpt": nanogpt,
    "trainer": trainer,
    "resnet": resnet,
    "reduce-overhead": reduce_overhead,
}
USUAL = ["nanogpt", "trainer", "resnet"]
WRAPPERS = {"DDP": DistributedDataParallel, "fastdp": fastdp.fuse}


def bytes_outside_torch():
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def requested_bytes(which):
    """Unlike the allocated bytes, these do not depend on which blocks were in torch's cache."""
    return torch.cuda.memory_stats()[f"requested_bytes.all.{which}"]


def counters():
    if SIMULATED:
        return {"NCCL launches": nccl_launches(), "host waits": blocking_calls()}
    torch.cuda.synchronize()
    return {"ms": time.perf_counter() * 1e3}


def costs_of(loop, wrapper, rank):
    """The peak is that of the whole run, and the rest are for one steady step."""
    group = dist.new_group(backend="nccl")  # an old one would free DDP's buckets at its next call
    torch.compiler.reset()
    torch.cuda.synchronize()  # so that the last model's buckets can be freed at once
    gc.collect()
    torch.manual_seed(rank)
    torch.cuda.reset_peak_memory_stats()
    inside, outside = requested_bytes("current"), bytes_outside_torch()
    step = loop(lambda net: wrapper(net, process_group=group, bucket_cap_mb=BUCKET_MB), group)
    for number in range(WARM_UP):
        step(number)
    torch.cuda.synchronize()
    before = counters()
    losses = [step(WARM_UP + number) for number in range(STEPS)]
    costs = {what: (count - before[what]) / STEPS for what, count in counters().items()}
    if SIMULATED:
        costs["bytes outside torch"] = bytes_outside_torch() - outside
    return {"peak bytes": requested_bytes("peak") - inside, **costs}, float(losses[-1])


def measure(rank, ranks, names):
    # cuBLAS keeps the workspaces that it takes here, one for each of two threads.
    nn.Linear(8, 8).cuda()(torch.ones(8, 8, device="cuda")).sum().backward()
    table = {}
    for name in names:
        found = {who: costs_of(LOOPS[name], wrapper, rank) for who, wrapper in WRAPPERS.items()}
        ours, theirs = found["fastdp"][1], found["DDP"][1]
        if not math.isclose(ours, theirs, rel_tol=LOSS_TOLERANCE):
            raise AssertionError(f"{name} ends with a loss of {ours}, and with {theirs} under DDP")
        table[name] = {who: costs for who, (costs, _) in found.items()}
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loops", nargs="*", metavar="LOOP", help=f"of: {', '.join(LOOPS)}")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    if set(arguments.loops) - set(LOOPS):
        parser.error(f"the loops are {', '.join(LOOPS)}")
    if not torch.cuda.device_count():
        parser.error("there is no GPU. To test this script, run it under tests/cuda/simulate.")
    table = run(measure, 2, arguments.loops or USUAL, device="cuda")[0]
    print("On simulated GPUs: not a GPU result" if SIMULATED else torch.cuda.get_device_name())
    for name, row in table.items():
        for who, costs in row.items():
            print(f"{name:16}{who:8}", ", ".join(f"{n:,.1f} {what}" for what, n in costs.items()))
    if arguments.json:
        arguments.json.write_text(json.dumps({"loops": table}, indent=2))


if __name__ == "__main__":
    main()
