"""Fine-tunes a pretrained Hugging Face language model on a text file.

    fastdp compare --ranks 2 examples/fine_tune.py
    fastdp run --ranks 2 examples/fine_tune.py [--output DIR]

It needs `transformers`, and downloads distilgpt2 unless `--model` names another model or a folder.
It is a plain DDP script. Under torchrun, `--engine fastdp` shows the one line that would change.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import fastdp

CONTEXT, BATCH = 64, 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engine", choices=["fastdp", "ddp"], default="ddp")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="by default, Python's own help topics")
    parser.add_argument("--steps", type=int, default=20, help="at most one pass over the text")
    parser.add_argument("--output", type=Path, help="a folder for the tuned model")
    args = parser.parse_args()

    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    torch.manual_seed(dist.get_rank())

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = args.text.read_text(encoding="utf-8") if args.text else "".join(topics.values())
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    windows = tokens.unfold(0, CONTEXT, CONTEXT)
    loader = DataLoader(windows, batch_size=BATCH, sampler=DistributedSampler(windows))

    net = AutoModelForCausalLM.from_pretrained(args.model).to(device).train()
    net.gradient_checkpointing_enable({"use_reentrant": False})
    groups = [
        {"params": [p for p in net.parameters() if p.dim() > 1], "weight_decay": 0.01},
        {"params": [p for p in net.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-4)
    scheduler = get_linear_schedule_with_warmup(optimizer, 2, args.steps)

    model = fastdp.fuse(net, optimizer) if args.engine == "fastdp" else DistributedDataParallel(net)

    for step, batch in zip(range(args.steps), loader, strict=False):
        batch = batch.to(device)
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        model.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {loss:.4f}, norm {norm:.4f}", flush=True)

    if args.output and dist.get_rank() == 0:
        model.module.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
