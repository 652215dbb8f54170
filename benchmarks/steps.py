"""The workloads and kinds of step that the CPU benchmarks share."""

import time
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastdp.bench import race, workload
from fastdp.bench.contenders import Contender
from fastdp.bench.workload import Workload

CPU = torch.device("cpu")


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = tuple(ctx.gradients)
        ctx.gradients.clear()  # autograd copies a gradient that anyone else still holds
        return None, *gradients


class ReadyGradients(nn.Module):
    """Its forward pass makes the gradients, so that backward only hands them over."""

    def __init__(self, tensors: int, elements: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(elements) for _ in range(tensors))

    def forward(self, value: float) -> Tensor:
        weights = list(self.parameters())
        return _HandOver.apply([torch.full_like(weight, value) for weight in weights], *weights)


def ready(tensors: int, elements: int, dtype: torch.dtype = torch.float32) -> Workload:
    model = ReadyGradients(tensors, elements).to(dtype)
    return Workload("", model, 1.0 + torch.distributed.get_rank(), 1)


def named(name: str) -> Workload:
    return workload.build(name, None, torch.float32, CPU)


def whole_steps(contender: Contender, batch: Any) -> race.Turn:
    return race.back_to_back(partial(contender.train, batch), CPU)


def clipped_steps(contender: Contender, batch: Any) -> race.Turn:
    def step() -> None:
        contender.model(batch).backward()
        nn.utils.clip_grad_norm_(contender.model.parameters(), 0.01)
        contender.optimizer.step()
        contender.optimizer.zero_grad()

    return race.back_to_back(step, CPU)


def without_forward(contender: Contender, batch: Any) -> race.Turn:
    def step() -> float:
        loss = contender.model(batch)
        start = time.perf_counter()
        loss.backward()
        contender.optimizer.step()
        seconds = time.perf_counter() - start
        contender.optimizer.zero_grad()
        return seconds

    return lambda steps: [step() for _ in range(steps)]
