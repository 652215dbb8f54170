"""A hand-written loop whose every part can be made slow, on chosen ranks."""

import time

import torch
from torch import nn

import fastdp


class _Pause(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        time.sleep(forward)
        ctx.seconds = backward
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(ctx.seconds)
        return gradient, None, None


class Model(nn.Module):
    """Its backward pauses after the first bucket has left."""

    def __init__(self, pause=lambda part: 0.0):
        super().__init__()
        self.first, self.second = nn.Linear(8, 64), nn.Linear(64, 64)
        self.pause = pause

    def forward(self, x):
        return self.second(_Pause.apply(self.first(x), *map(self.pause, ("forward", "backward"))))


def fused(model=None, **options):
    model = model or Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return fastdp.fuse(model, optimizer, **{"bucket_cap_mb": 0.001} | options), optimizer


def step(model, optimizer, batch=None):
    optimizer.zero_grad()
    loss = model(torch.ones(4, 8) if batch is None else batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def train(rank, world_size, folder, steps=12, pauses=None, fuse=None, monitor=None):
    """`pauses` has seconds by part, or by (part, rank), or a list of them by step."""
    done = 0

    def pause(part):
        seconds = (pauses or {}).get((part, rank), (pauses or {}).get(part, 0.0))
        return seconds[done % len(seconds)] if isinstance(seconds, list) else seconds

    def loader():
        for _ in range(steps):
            time.sleep(pause("data"))
            yield torch.ones(4, 8)

    model, optimizer = fused(Model(pause), **fuse or {})
    with fastdp.Monitor(model, folder, **monitor or {}) as watching:
        for batch in watching.batches(loader()):
            watching.log(loss=step(model, optimizer, batch))
            done += 1
            time.sleep(pause("other"))
            for name in ("test", "snapshot"):
                if pause(name):
                    with watching.phase(name):
                        time.sleep(pause(name))
