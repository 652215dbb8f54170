"""What an unchanged script is told: the closing line, and the optimizers that were vouched for."""

import os

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fastdp
from fastdp.parallel import tally
from tests.ranks import run


class Signs(torch.optim.Optimizer):
    def __init__(self, parameters, max_grad_norm=None):
        super().__init__(parameters, {"max_grad_norm": max_grad_norm})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            total = self.state[p].setdefault("total", torch.zeros_like(p)).add_(p.grad)
            p.sub_(total.sign(), alpha=0.01)


def train(make_optimizer=torch.optim.AdamW, models=1, compiles=False):
    torch.manual_seed(torch.distributed.get_rank())
    nets = [nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(models)]
    model = nn.Sequential(*map(DistributedDataParallel, nets))
    optimizer = make_optimizer(model.parameters())
    step = optimizer.step
    if compiles:
        step = torch.compile(lambda: optimizer.step(), backend="eager")
    for _ in range(3):
        model(torch.randn(4, 8)).square().mean().backward()
        step()
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def _line(rank, world_size, options, arguments):
    os.environ[tally.CLOSING_LINE] = ""
    with fastdp.install(**options):
        train(**arguments)
    return tally.closing_line()


@pytest.mark.parametrize(
    ("options", "arguments", "expected"),
    [
        (
            {"shard": True, "compress": "bf16"},
            {},
            ["3 of 3 steps fused; 2 ranks on peer; gradients and", "compressed to bf16"],
        ),
        ({}, {"compiles": True}, ["0 of 0 steps fused", "inside torch.compile is left to torch"]),
        ({}, {"models": 2}, ["each of 2 models: 3 of 3 steps fused"]),
        ({"shard": True}, {"models": 2}, ["model 2:", "It is sharded with another model"]),
        (
            {"shard": True},
            {"make_optimizer": Signs},
            ["0 of 3 steps fused (there is no kernel for Signs)", "not sharded", "is not split"],
        ),
        ({"averaging": fastdp.Averaging(2)}, {}, ["every 2 steps, but not after the last 1"]),
    ],
)
def test_the_closing_line_outlives_the_model_and_says_why(options, arguments, expected):
    line = run(_line, 2, options, arguments)[0]
    assert "\n" not in line and all(words in line for words in expected), line


def _vouches(rank, world_size):
    os.environ[tally.CLOSING_LINE] = ""
    expected = train(Signs)
    with fastdp.install(per_tensor=[f"{__name__}.Signs"]):
        assert train(Signs).equal(expected) and tally.kept[-1].engine["shard"]
        with pytest.warns(UserWarning, match="has max_grad_norm"):
            train(lambda parameters: Signs(parameters, max_grad_norm=1.0))
    for name, message in [("torch.optim.Absent", "cannot find"), ("torch.nn.Linear", "no optim")]:
        with fastdp.install(per_tensor=name), pytest.raises(fastdp.FastdpError, match=message):
            train(Signs)


def test_an_optimizer_is_split_once_its_class_is_named():
    run(_vouches, 2)
