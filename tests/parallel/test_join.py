"""Uneven inputs."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.optim import ZeroRedundancyOptimizer

import fastdp
from tests.twins import SETTINGS, compare_all, run_fused, saved_state, settings, weights


def uneven(batches, job, **options):
    net = nn.Sequential(nn.Linear(8, 20, bias=False), nn.BatchNorm1d(20), nn.Linear(20, 3))
    model, optimizer = job.start(model=net)
    with model.join(**options):
        for _ in range(batches[job.rank]):
            optimizer.zero_grad()
            with model.no_sync():
                job.loss(model).backward()
            job.loss(model).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    assert not job.fused or model.stats()["shard"] == job.setting.shard
    return {"weights": weights(model), "buffers": list(model.buffers())}


def two_models_and_a_late_optimizer(job):
    first, second = job.wrap(nn.Linear(8, 8).to(job.device), None), job.wrap(job.mlp(), None)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.05) for model in (first, second)]
    with Join([first, second]):
        for _ in range(1 + job.rank):
            for model, optimizer in zip((first, second), optimizers, strict=True):
                job.train(model, optimizer, 1)
    return {"weights": [weights(first), weights(second)]}


def a_hook_divides_by_all(job):
    model, optimizer = job.start()
    model.register_comm_hook(None, allreduce_hook)
    with model.join(divide_by_initial_world_size=False):
        job.train(model, optimizer, 1 + job.rank)
    return {"weights": weights(model)}


def with_zero_redundancy(job):
    model = job.wrap(job.mlp(), None)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.05)
    with Join([model, optimizer]):
        job.train(model, optimizer, 1 + job.rank)
    return {"weights": weights(model)}


@settings()
def test_as_under_ddp(setting):
    scripts = [
        functools.partial(uneven, (2, 5, 3)),
        functools.partial(uneven, (4, 0, 4), divide_by_initial_world_size=False),
        functools.partial(uneven, (2, 2, 2)),
        functools.partial(uneven, (2, 2, 2), enable=False),
        two_models_and_a_late_optimizer,
        a_hook_divides_by_all,
        with_zero_redundancy,
    ]
    compare_all(scripts, setting, world_size=3)


def several_epochs(job):
    model, optimizer = job.start(torch.optim.AdamW)
    for epoch in range(3):
        with model.join():
            job.train(model, optimizer, 2 + (job.rank + epoch) % 2)
    job.train(model, optimizer, 17)  # past a comparison of all the weights
    assert saved_state(optimizer)[0]["step"] == 9 + 17
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        model.join(throw_on_early_termination=True),
    ):
        job.train(model, optimizer, 1 + job.rank)


@settings()
@pytest.mark.parametrize("overlap", ["reduce", "update"])
def test_the_ranks_stay_alike_afterwards(setting, overlap):
    run_fused(several_epochs, setting, overlap=overlap)


def runs_out_before_the_first_step(job):
    model = job.wrap(job.mlp(), None)
    first, *rest = model.parameters()
    optimizer = torch.optim.SGD([{"params": first, "momentum": 0}, {"params": rest}], 0.1, 0.9)
    for batches in (2 * job.rank, 2 + job.rank):
        with model.join():
            job.train(model, optimizer, batches)
        job.train(model, optimizer, 17)
    assert model.stats()["shard"] == job.setting.shard


@settings()
def test_a_rank_may_run_out_before_the_optimizer_is_adopted(setting):
    run_fused(runs_out_before_the_first_step, setting)


def adds_a_group_alone(job):
    net = job.mlp()
    optimizer = torch.optim.SGD(net[0].parameters(), lr=0.1)
    model = job.wrap(net, optimizer)
    with model.join():
        for _ in range(job.rank):
            job.loss(model).backward()
            optimizer.add_param_group({"params": net[2].parameters()})
            with pytest.raises(fastdp.FastdpError, match="changed inside join"):
                optimizer.step()
            del optimizer.param_groups[1]


def test_a_new_plan_is_refused_once_a_rank_has_run_out():
    run_fused(adds_a_group_alone, SETTINGS[0])
