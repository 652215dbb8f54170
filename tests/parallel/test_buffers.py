"""Buffers whose size changes, and differs between the ranks."""

import pytest
import torch
from torch import nn

import fastdp
from tests.twins import compare, run_fused, settings, weights


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.BatchNorm1d(8), nn.Linear(8, 3)
        self.register_buffer("positions", torch.zeros(0))

    def forward(self, inputs, length):
        if length > len(self.positions):
            self.positions = torch.arange(float(length), device=inputs.device)
        return self.layer(self.norm(inputs)) * self.positions[length - 1] / 4


def cache_is_dropped_or_grows_alike(job):
    model, optimizer = job.start(model=Caching())
    for step in range(3):
        job.train(model, optimizer, 1, length=2 + step + job.rank)
        model.module.positions = model.module.positions[:1]
    for step in range(3):
        job.train(model, optimizer, 1, length=4 + step)
    with torch.no_grad():
        return {"weights": weights(model), "output": job.loss(model.eval(), length=3)}


@settings()
def test_they_may_differ_between_broadcasts(setting):
    compare(cache_is_dropped_or_grows_alike, setting)


def cache_stays_unlike(job):
    for lengths in ((3, 4), (2, 4)):  # both ranks resize it; then only rank 1 does
        model, optimizer = job.start(model=Caching())
        job.train(model, optimizer, 4, length=2)
        with pytest.raises(fastdp.FastdpError, match="buffer 'positions' has another shape"):
            job.train(model, optimizer, 2, length=lengths[job.rank])
            job.notice_errors(model)


@settings()
def test_one_that_cannot_be_broadcast_is_named(setting):
    run_fused(cache_stays_unlike, setting)
