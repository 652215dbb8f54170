"""A small character-level language model, written the way such scripts usually are.

    torchrun --standalone --nproc-per-node 2 examples/language_model.py [--engine ddp] [--resume]

It has tied embeddings, two decay groups, gradient accumulation, clipping, a cosine schedule, and
evaluation and checkpoints on rank 0 alone. `--engine` changes one line.
"""

import argparse
import math
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import fastdp

CONTEXT, WIDTH, BATCH, MICRO_BATCHES = 64, 96, 8, 2


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, "gelu", 1e-5, True, norm_first=True)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 256, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, window: Tensor) -> Tensor:
        hidden = self.tokens(window[:, :-1]) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, window.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = self.head(self.norm(hidden))
        return nn.functional.cross_entropy(logits.flatten(0, 1), window[:, 1:].flatten())


def sample(text: Tensor, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(text) - CONTEXT, (BATCH,), generator=generator)
    return torch.stack([text[start : start + CONTEXT + 1] for start in starts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engine", choices=["fastdp", "ddp"], default="fastdp")
    parser.add_argument("--text", type=Path, help="by default, Python's own help topics")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--stop-at", type=int, help="stop early, to try --resume")
    parser.add_argument("--every", type=int, default=20, help="steps between checkpoints")
    parser.add_argument("--checkpoint", type=Path, default=Path("language_model.pt"))
    parser.add_argument("--resume", action="store_true")
    args = parser.parse_args()

    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)

    raw = args.text.read_bytes() if args.text else "".join(topics.values()).encode()
    text = torch.tensor(list(raw), device=device)
    training, validation = text.tensor_split([len(text) * 9 // 10])

    net = Model().to(device)
    groups = [
        {"params": [p for p in net.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in net.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    first_step = 0
    if args.resume:
        checkpoint = torch.load(args.checkpoint, map_location=device)
        net.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        first_step = checkpoint["step"]

    model = fastdp.fuse(net, optimizer) if args.engine == "fastdp" else DistributedDataParallel(net)

    for step in range(first_step, args.stop_at or args.steps):
        for group in optimizer.param_groups:
            group["lr"] = 1.5e-3 * (1 + math.cos(math.pi * step / args.steps))
        for micro in range(MICRO_BATCHES):
            model.require_backward_grad_sync = micro == MICRO_BATCHES - 1
            loss = model(sample(training, (step * MICRO_BATCHES + micro) * world_size + rank))
            (loss / MICRO_BATCHES).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        if rank == 0 and (step + 1) % args.every == 0:
            with torch.no_grad():
                held_out = model(sample(validation, 0))
            print(f"step {step + 1}: loss {loss:.4f}, norm {norm:.4f}, validation {held_out:.4f}")
            state = {"model": net.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"step": step + 1}, args.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
