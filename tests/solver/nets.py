"""The nets that the solver's tests train."""

import json
import random
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import fastdp

DATA = Path(__file__).parent / "data"
_GOLDEN = {path.stem: json.loads(path.read_text()) for path in DATA.glob("golden/*.json")}
_INPUTS = _GOLDEN.pop("data")
CASES = dict(sorted(_GOLDEN.items()))


def tensors(lists):
    return {name: torch.tensor(values) for name, values in lists.items()}


def weights(solver):
    return {name: value.cpu().clone() for name, value in solver.net.model.state_dict().items()}


def squared_error(model, batch):
    return (model(batch["x"]) - batch["y"]).square().sum() / (2 * len(batch["x"]))


def golden(rank=0, world_size=1, case=None, **changes):
    """The net on which Caffe's runs were recorded. Each rank has its rows of every batch."""
    model = nn.Sequential(OrderedDict(ip1=nn.Linear(6, 5), tanh=nn.Tanh(), ip2=nn.Linear(5, 3)))
    model.load_state_dict(tensors(_INPUTS["initial_weights"]))
    train = [
        {name: rows[rank::world_size] for name, rows in tensors(batch).items()}
        for batch in _INPUTS["batches"]
    ]
    factors = {name: CASES[case][name] for name in ("lr_mult", "decay_mult") if case}
    return fastdp.Net(**{"model": model, "loss": squared_error, "train": train} | factors | changes)


def golden_solver(case, rank=0, world_size=1, extra="", device="cpu", **options):
    config = fastdp.SolverConfig.from_text(CASES[case]["solver"] + extra)
    net = golden(rank, world_size, case)
    net.model.to(device)
    return fastdp.Solver(config, net, **options)


def assert_as_in_caffe(found, case, iteration=20):
    expected = tensors(CASES[case]["weights"][str(iteration)])
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5, msg=lambda m: f"{case}: {m}")


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


class Jittered:
    """Data that draws from all three global generators."""

    def __init__(self, rank):
        self.rows = torch.randn(14, 4, generator=torch.Generator().manual_seed(rank))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + 0.1 * (torch.rand(4) + random.random() + np.random.rand())


def noisy(rank, dtype=torch.float32):
    """A net with all that makes resuming hard: shuffling, dropout, batch norm, tied weights."""
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 4))
    model[3].weight = model[0].weight
    loader = DataLoader(Jittered(rank), batch_size=4, shuffle=True)

    def loss(model, batch):
        return (model(batch.to(dtype)).float() - batch).square().mean()

    return fastdp.Net(model.to(dtype), loss, loader, tests=[loader], lr_mult={"*.bias": 2})
