"""Random programs that mix sharding with late adoption, join(), masters, compression and resuming.

The gradients do not depend on the weights, and their means are exact even in bf16. So the twin
under DDP needs neither compression nor a resume, and only the update's own rounding differs.
"""

import contextlib
import functools
import io
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

from tests.parallel.sharding.helpers import sharded
from tests.parallel.update.exact import cloned_state
from tests.parallel.update.test_saving import stored
from tests.twins import assert_close, compare_all, compare_each

OPTIMIZERS = [
    functools.partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.1),
    functools.partial(optim.AdamW, lr=0.01, amsgrad=True),
    functools.partial(optim.RMSprop, lr=0.001, momentum=0.5),
]


class Slopes(nn.Module):
    def __init__(self, job, dtype):
        super().__init__()
        shapes = (6, 5, 3, 3), (33, 17), (1,), (200,), (9, 40)
        self.parts = nn.ParameterList(torch.randn(shape) for shape in shapes)
        self.to(job.device, dtype, memory_format=torch.channels_last)

    def forward(self, slopes):
        return sum((self.parts[i] * slope).sum() for i, slope in slopes.items())


class Program:
    """Every rank, and both twins, make the same choices."""

    def __init__(self, seed, job):
        self.job, self.dice = job, random.Random(seed)
        self.dtype = self.dice.choice([torch.float32, torch.bfloat16])
        self.make_optimizer = self.dice.choice(OPTIMIZERS)
        self.in_use = 4  # the last part is frozen at first
        self.net = Slopes(job, self.dtype)
        self.start(None)
        if not job.fused:
            self.model = job.wrap(self.net, None, find_unused_parameters=True)
            self.masters = [p.detach().float().clone() for p in self.net.parameters()]
            self.optimizer = self.make_optimizer(self.masters)

    def start(self, checkpoint):
        choice, is_narrow = self.dice.choice, self.dtype != torch.float32
        options = {
            "shard": choice([True, "all", "all"]),
            "overlap": choice([None, "none", "forward"]),
            "compress": choice([None, "bf16", "fp16"]),
            "bucket_cap_mb": choice([0.001, 0.003, 1]),
            "master_weights": is_narrow,
        }
        is_late, closes = choice([False, True]), choice([False, True])
        loads_first = choice([False, True]) and not is_narrow  # torch would round the masters
        if not self.job.fused:
            return
        if checkpoint:
            if closes:
                self.model.close()
            self.net = Slopes(self.job, self.dtype)
            self.net.load_state_dict(checkpoint["net"])
        self.net.parts[-1].requires_grad_(self.in_use == 5)
        self.job.options, self.optimizer = options, self.make_optimizer(self.net.parameters())
        if checkpoint and loads_first:
            self.optimizer.load_state_dict(checkpoint["optimizer"])
        self.model = self.job.wrap(self.net, None if is_late else self.optimizer)
        if checkpoint and not loads_first:
            self.optimizer.load_state_dict(checkpoint["optimizer"])

    def backward(self, dice, is_uneven):
        unused = (dice.randrange(6) + self.job.rank * dice.randrange(2)) % 6
        if is_uneven:  # under DDP, a rank that has run out goes on claiming what it used last
            unused = None
        parts = list(enumerate(self.net.parts))[: self.in_use]
        slopes = {i: self.job.randn(*p.shape).round().clamp(-3, 3) * (9 / 256) for i, p in parts}
        self.model({i: s.to(self.dtype) for i, s in slopes.items() if i != unused}).backward()

    def step(self, dice=None, is_uneven=False):
        dice = dice or self.dice
        self.net.zero_grad(set_to_none=is_uneven or dice.random() < 0.5)
        if (accumulation := dice.randrange(3)) < 2:
            with self.model.no_sync() if accumulation else contextlib.nullcontext():
                self.backward(dice, is_uneven)
        self.backward(dice, is_uneven)
        if dice.random() < 0.5 and self.dtype == torch.float32:
            nn.utils.clip_grad_norm_(self.net.parameters(), 0.5)
        else:  # DDP would round a clipped bf16 gradient
            torch._foreach_mul_([p.grad for p in self.net.parameters() if p.grad is not None], 0.5)
        if self.job.fused:
            return self.optimizer.step()
        for master, p in zip(self.masters, self.net.parameters(), strict=True):
            master.grad = None if p.grad is None else p.grad.float()
        self.optimizer.step()

    def uneven(self):
        counts = [self.dice.randint(1, 3) for _ in range(self.job.world_size)]
        dice = random.Random(self.dice.random())
        with self.model.join():
            for _ in range(counts[self.job.rank]):
                self.step(dice, is_uneven=True)
        self.net.zero_grad()
        if not self.job.fused:  # DDP leaves the state of the ranks that ran out behind
            last = counts.index(max(counts))
            state = [stored(self.optimizer.state_dict())]
            dist.broadcast_object_list(state, last)
            self.optimizer.load_state_dict(loaded_on_cpu(state[0]))
            for master in self.masters:
                dist.broadcast(master, last)

    def resume(self):
        saver, file = self.dice.randrange(self.job.world_size), [None]
        if self.job.rank == saver:
            file = [
                stored({"net": self.net.state_dict(), "optimizer": self.optimizer.state_dict()})
            ]
        dist.broadcast_object_list(file, saver)
        self.net.zero_grad()
        self.start(loaded_on_cpu(file[0]))

    def unfreeze(self):
        self.in_use = 5
        self.net.parts[-1].requires_grad_(True)

    def halve_the_state(self):
        entries = self.optimizer.state_dict()["state"]
        for _, entry in sorted(entries.items()):
            for key in sorted(entry.keys() - {"step", "master"}):
                entry[key].mul_(0.5)

    def result(self):
        state = cloned_state(self.optimizer)
        if not self.job.fused:
            return {"weights": self.masters, "state": state}
        weights = [p.detach().cpu() for p in self.net.parameters()]
        masters = [state.get(i, {}).pop("master", w.float()) for i, w in enumerate(weights)]
        assert_close([master.to(self.dtype) for master in masters], weights, 0)
        return {"weights": masters, "state": state}


def loaded_on_cpu(data):
    return torch.load(io.BytesIO(data), "cpu", weights_only=True)


def random_program(seed, job):
    program = Program(seed, job)
    actions = [program.uneven, program.resume, program.unfreeze, program.halve_the_state]
    for action in program.dice.choices([*actions, program.step], [3, 3, 1, 1, 3], k=7):
        action()
    program.step()
    return program.result()


PROGRAMS = [functools.partial(random_program, seed) for seed in range(100)]
FEW, MORE = PROGRAMS[:5], PROGRAMS[5:]


@sharded
@pytest.mark.parametrize("script", FEW, ids=lambda script: script.args[0])
def test_a_random_program_matches_ddp(setting, script):
    compare_each(FEW, setting, script, world_size=3)


@pytest.mark.slow
@sharded
@pytest.mark.parametrize("first", range(0, len(MORE), 19))
def test_many_more_do(setting, first):
    compare_all(MORE[first : first + 19], setting, world_size=3)
