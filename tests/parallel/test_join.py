"""Uneven inputs."""

import functools
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.optim import ZeroRedundancyOptimizer

from tests.twins import (
    SETTINGS,
    assert_close,
    compare,
    compare_each,
    run_fused,
    saved_state,
    settings,
    weights,
)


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


def gradients_outlast_it(job):
    model, optimizer = job.start()
    with model.join():
        for _ in range(1 + (job.rank == 2)):
            job.loss(model).backward()
    if not job.fused:  # DDP leaves the early ranks with older gradients
        for parameter in model.parameters():
            dist.broadcast(parameter.grad, 2)
    optimizer.step()
    return {"weights": weights(model)}


def with_a_scheduler(job):
    model, optimizer = job.start()
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    with model.join():
        for _ in range(2 + job.rank):
            job.train(model, optimizer, 1)
            scheduler.step()
    return {"weights": weights(model), "rate": optimizer.param_groups[0]["lr"]}


SCRIPTS = {
    "uneven": functools.partial(uneven, (2, 5, 3)),
    "one_has_none": functools.partial(uneven, (4, 0, 4), divide_by_initial_world_size=False),
    "even": functools.partial(uneven, (2, 2, 2)),
    "disabled": functools.partial(uneven, (2, 2, 2), enable=False),
    "two_models": two_models_and_a_late_optimizer,
    "hook": a_hook_divides_by_all,
    "zero": with_zero_redundancy,
    "gradients": gradients_outlast_it,
    "scheduler": with_a_scheduler,
}
ALL_SCRIPTS = list(SCRIPTS.values())


@settings()
@pytest.mark.parametrize("script", ALL_SCRIPTS, ids=SCRIPTS)
def test_as_under_ddp(setting, script):
    compare_each(ALL_SCRIPTS, setting, script, world_size=3)


def waits_for_a_frozen_rank(job):
    model, _ = job.start()
    if job.rank == 1:
        return time.sleep(6)
    with pytest.raises(TimeoutError, match="rank 1"), model.join():
        pass


def test_a_rank_that_has_run_out_keeps_to_the_timeout():
    run_fused(waits_for_a_frozen_rank, SETTINGS[1], timeout=3)


def several_epochs(job):
    model, optimizer = job.start(torch.optim.AdamW)
    for epoch in range(3):
        with model.join():
            job.train(model, optimizer, 2 + (job.rank + epoch) % 2)
    job.train(model, optimizer, 2)
    assert saved_state(optimizer)[0]["step"] == 9 + 2
    alike = weights(model)
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        model.join(throw_on_early_termination=True),
    ):
        job.train(model, optimizer, 1 + job.rank)
    return alike


@settings()
@pytest.mark.parametrize("overlap", ["reduce", "update"])
def test_the_ranks_stay_alike_afterwards(setting, overlap):
    assert_close(*run_fused(several_epochs, setting, overlap=overlap), tolerance=0)


def runs_out_before_the_first_step(job):
    model = job.wrap(job.mlp(), None)
    first, *rest = model.parameters()
    optimizer = torch.optim.SGD([{"params": first, "momentum": 0}, {"params": rest}], 0.1, 0.9)
    for batches in (2 * job.rank, 2 + job.rank):
        with model.join():
            job.train(model, optimizer, batches)
        job.train(model, optimizer, 2)
    assert model.stats()["shard"] == job.setting.shard
    return weights(model)


@settings()
def test_a_rank_may_run_out_before_the_optimizer_is_adopted(setting):
    assert_close(*run_fused(runs_out_before_the_first_step, setting), tolerance=0)


def unfreezes_alone(job):
    net = job.mlp()
    net[0].requires_grad_(False)
    model, optimizer = job.start(model=net)
    with model.join():
        job.train(model, optimizer, 1)
        net[0].requires_grad_(job.rank == 1)
        job.train(model, optimizer, 2 * job.rank)
    return {"weights": weights(model)}


@settings(lambda setting: not setting.shard)
def test_a_layer_unfrozen_once_a_rank_has_run_out_trains_as_under_ddp(setting):
    compare(unfreezes_alone, setting)
