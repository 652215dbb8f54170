"""Three small training jobs on real data, at real learning rates, each with a held-out loss."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from examples.lenet.net import read_idx
from fastdp.bench.models import Batch, Block, Classification, Embeddings

CONTEXT = 64
PRETRAINED = "distilbert/distilgpt2"


@dataclass(frozen=True)
class Task:
    build: Callable[[], nn.Module]  # takes a batch, and returns its loss
    data: Callable[[], tuple[Batch, Batch]]  # to train on, and held out
    batch_size: int  # on each rank
    rate: float
    steps: int


def _windows(tokens: Tensor, most_held_out: int) -> tuple[Batch, Batch]:
    """Every tenth stretch of 8 windows is held out."""
    windows = tokens.unfold(0, CONTEXT + 1, CONTEXT + 1)
    is_held_out = torch.arange(len(windows)) // 8 % 10 == 0
    train, held_out = windows[~is_held_out], windows[is_held_out]
    held_out = held_out[:: math.ceil(len(held_out) / most_held_out)]
    return (train[:, :-1], train[:, 1:]), (held_out[:, :-1], held_out[:, 1:])


def _text() -> str:
    """Python's own help topics, less those that it lists under two names."""
    return "".join(dict.fromkeys(topics.values()))


def _bytes(most_held_out: int) -> tuple[Batch, Batch]:
    return _windows(torch.tensor(list(_text().encode())), most_held_out)


def _tokens() -> tuple[Batch, Batch]:
    from transformers import AutoTokenizer  # only this task needs it

    tokens = AutoTokenizer.from_pretrained(PRETRAINED)(_text(), verbose=False)["input_ids"]
    return _windows(torch.tensor(tokens), 64)


def _fashion() -> tuple[Batch, Batch]:
    train, held_out = (
        (read_idx(f"{s}-images-idx3-ubyte").unsqueeze(1), read_idx(f"{s}-labels-idx1-ubyte").long())
        for s in ("train", "t10k")
    )
    return train, held_out


def _language_model(layers: int, width: int) -> nn.Module:
    blocks = (Block(width) for _ in range(layers))
    head = nn.LayerNorm(width), nn.Linear(width, 256)
    return Classification(Embeddings(256, CONTEXT, width), *blocks, *head)


class _Pixels(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images / 128 - 0.5


def _convolutional_net() -> nn.Module:
    return Classification(
        _Pixels(),
        *(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)),
    )


class _Pretrained(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.net = AutoModelForCausalLM.from_pretrained(PRETRAINED)

    def forward(self, batch: Batch) -> Tensor:
        logits = self.net(batch[0], use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())


TASKS = {
    "language-model": Task(partial(_language_model, 2, 128), partial(_bytes, 1024), 4, 3e-3, 600),
    "fashion-mnist": Task(_convolutional_net, _fashion, 32, 2e-3, 600),
    "distilgpt2": Task(_Pretrained, _tokens, 1, 1e-4, 30),
}
# Large enough, for its batch, that a link of 1 Gbit/s is its limit.
LINK_BOUND = Task(partial(_language_model, 4, 256), partial(_bytes, 128), 2, 1e-3, 500)


def train(task: Task, model: nn.Module, data: Batch, steps: int, seed: int) -> Iterator[int]:
    """AdamW with clipping, a warm-up and a cosine. Yields the number of each step after it."""
    optimizer = torch.optim.AdamW(model.parameters(), task.rate, fused=True)
    torch.manual_seed(seed * dist.get_world_size() + dist.get_rank())
    model.train()
    for step in range(1, steps + 1):
        share = min(20 * step / steps, 1) * (1 + math.cos(math.pi * (step - 1) / steps)) / 2
        optimizer.param_groups[0]["lr"] = task.rate * share
        rows = torch.randint(len(data[0]), [task.batch_size])
        model((data[0][rows], data[1][rows])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield step


@torch.no_grad()
def held_out_loss(module: nn.Module, data: Batch, batch_size: int) -> float:
    """Collective: each rank takes some of the batches."""
    batches = list(zip(*(part.split(batch_size) for part in data), strict=True))
    total = torch.zeros((), dtype=torch.float64)
    module.eval()
    for batch in batches[dist.get_rank() :: dist.get_world_size()]:
        total += module(batch) * len(batch[0])
    module.train()
    dist.all_reduce(total)
    return float(total) / len(data[0])
