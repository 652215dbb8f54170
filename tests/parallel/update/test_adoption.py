"""Optimizers that the wrapper was not given, that wrap others, or whose state is edited."""

import copy
import logging
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD, AdamW, NAdam, RMSprop, lr_scheduler

from tests.twins import SETTINGS, compare, compare_each, run_fused, saved_state, settings, weights


def assert_fused(job, model, steps):
    if job.fused:
        stats = model.stats()
        assert (stats["fused_steps"], stats["shard"]) == (steps, job.setting.shard)


def built_after_the_wrap(job):
    model = job.wrap(job.mlp(), None)
    optimizer = AdamW(model.parameters(), lr=0.01)
    scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)
    kept_step = optimizer.step  # as Accelerate keeps it
    for _ in range(3):
        optimizer.zero_grad()
        job.loss(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        kept_step()
        scheduler.step()
    assert_fused(job, model, 3)
    return {"weights": weights(model), "state": saved_state(optimizer)}


def replaced_in_mid_run(job):
    model, first = job.start(AdamW)
    job.train(model, first, 2)
    saved_state(first)
    second = AdamW(model.parameters())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    job.train(model, second, 2)
    assert_fused(job, model, 4)
    for optimizer in (first, second, first):  # and then they take turns
        job.train(model, optimizer, 1)
    return {"weights": weights(model), "states": [saved_state(first), saved_state(second)]}


def several_and_a_stranger(job):
    net, other = job.mlp(), nn.Linear(2, 2).to(job.device)
    model, stranger = job.wrap(net, None), SGD(other.parameters(), lr=0.1)
    optimizers = [SGD(net[0].parameters(), 0.1, 0.9), AdamW(net[2:].parameters(), 0.01)]
    for _ in range(3):
        model.zero_grad()
        job.loss(model).backward()
        for optimizer in optimizers + [stranger] * job.rank:
            optimizer.step()
    assert_fused(job, model, 6)
    assert not hasattr(stranger, "consolidate_state_dict")
    return {"weights": weights(model)}


def first_step_under_a_scaler(job):
    results = []
    for first_overflows in (False, True):
        model = job.wrap(job.mlp(), None)
        optimizer = SGD(model.parameters(), lr=0.05, fused=True)
        scaler = torch.amp.GradScaler(job.device.type, init_scale=1024)
        for step in range(3):
            optimizer.zero_grad()
            poison = math.inf if first_overflows and step == job.rank == 0 else 1
            scaler.scale(job.loss(model) * poison).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append(weights(model))
    return {"weights": results}


def one_optimizer_for_two_models(job):
    encoder, decoder = job.wrap(nn.Linear(8, 8).to(job.device), None), job.wrap(job.mlp(), None)
    model = nn.Sequential(encoder, decoder)
    job.train(model, SGD(model.parameters(), 0.05, 0.9), 3)
    return {"weights": weights(model)}


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):  # which skips the base's, as many wrappers do
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        before = [p.detach().clone() for p in self.param_groups[0]["params"]]
        self.inner.step()
        for p, old in zip(self.param_groups[0]["params"], before, strict=True):
            p.data.lerp_(old, 0.5)


def wrappers(job):
    net = job.mlp()
    optimizer = Lookahead(AdamW(net.parameters(), lr=0.01))
    model = job.wrap(net, optimizer)
    job.train(model, optimizer, 3)
    assert_fused(job, model, 3)
    other = job.mlp()
    zero = ZeroRedundancyOptimizer(other.parameters(), AdamW, lr=0.01)
    job.train(job.wrap(other, zero), zero, 3)
    zero.consolidate_state_dict()
    state = zero.state_dict()["state"] if job.rank == 0 else {}
    return {"weights": [weights(net), weights(other)], "state": state}


class Delegating(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner

    def step(self, closure=None):
        return self.inner.step(closure)


def wrapped_in_mid_run(job):
    model, optimizer = job.start(AdamW)
    job.train(model, optimizer, 2)
    job.train(model, Delegating(optimizer), 2)
    assert_fused(job, model, 4)
    return {"weights": weights(model)}


def one_rank_fine_tunes_the_bare_module(job):
    model, optimizer = job.start(AdamW)
    job.train(model, optimizer, 2)
    optimizer.zero_grad()
    together = weights(model)
    if job.rank == 0:
        job.train(model.module, SGD(model.module[4].parameters(), lr=0.1), 2)
    return {"weights": together, "own": weights(model)}


def each_rank_trains_what_ddp_ignores(job):
    net = job.mlp()
    own = [*net[2].parameters()]
    net._ddp_params_and_buffers_to_ignore = ["2.weight", "2.bias"]
    model = job.wrap(net, None)
    shared = SGD([*net[0].parameters(), *net[4].parameters()], lr=0.1)
    local = SGD(own, lr=0.1 * (1 + job.rank))
    for step in range(3):
        model.zero_grad()
        job.loss(model).backward()
        for optimizer in [shared, local][: 2 if step or job.rank else 1]:
            optimizer.step()
    return {"weights": weights(net[0]), "own": own}


def state_is_kept_and_edited(job):
    model, optimizer = job.start(AdamW)
    first, second, *_ = model.parameters()
    job.train(model, optimizer, 1)
    moment, seen = optimizer.state[first]["exp_avg"], []
    for step in range(3):
        job.train(model, optimizer, 1)
        seen.append(moment.clone())
        if step == 1:
            moment.mul_(torch.arange(8, device=job.device) > 3)
            optimizer.state[second]["exp_avg_sq"].fill_(0.5)
            optimizer.state[second]["step"] = torch.tensor(7.0)
    return {"weights": weights(model), "seen": seen, "state": saved_state(optimizer)}


def compiled_step(job):
    model, optimizer = job.start()
    step = torch.compile(optimizer.step, backend="eager") if job.fused else optimizer.step
    for _ in range(3):
        optimizer.zero_grad()
        job.loss(model).backward()
        step()
    assert_fused(job, model, 3 if job.setting.shard else 0)  # by default it is compiled, as asked
    return {"weights": weights(model)}


SCRIPTS = [
    built_after_the_wrap,
    replaced_in_mid_run,
    several_and_a_stranger,
    first_step_under_a_scaler,
    one_optimizer_for_two_models,
    wrappers,
    wrapped_in_mid_run,
    each_rank_trains_what_ddp_ignores,
    state_is_kept_and_edited,
]


@settings()
@pytest.mark.parametrize("script", SCRIPTS)
def test_as_under_ddp(setting, script):
    compare_each(SCRIPTS, setting, script)


@settings(lambda setting: not setting.shard)
def test_one_rank_may_fine_tune_alone(setting):
    compare(one_rank_fine_tunes_the_bare_module, setting)


@settings(lambda setting: (setting.device, setting.transport) == ("cpu", "peer"))
def test_a_compiled_step(setting):
    compare(compiled_step, setting)


def masters_from_the_first_step(job):
    results = []
    for given in (True, False):
        torch.manual_seed(0)
        net = nn.Linear(8, 3).to(job.device, torch.bfloat16)
        optimizer = SGD(net.parameters(), lr=1e-4)
        model = job.wrap(net, optimizer if given else None)
        model(torch.ones(8).to(net.weight)).sum().backward()
        optimizer.step()
        results.append(saved_state(optimizer)[0]["master"].clone())
    assert torch.equal(*results) and not torch.equal(results[0], results[0].bfloat16().float())


@settings()
def test_the_first_step_has_masters(setting):
    run_fused(masters_from_the_first_step, setting, master_weights=True)


def rolls_back_in_place(job, folder):
    model, optimizer = job.start(AdamW)
    assert sorted(get_state_dict(model, optimizer)[1]["state"]["0.bias"])[0] == "exp_avg"
    for move in (dcp.save, dcp.load):
        job.train(model, optimizer, 2)
        parts = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        move(parts, checkpoint_id=folder / str(job.fused))
    job.train(model, optimizer, 2)
    return {"weights": weights(model), "state": saved_state(optimizer)}


@settings()
def test_distributed_checkpoint_loads_in_place(setting, tmp_path):
    compare(rolls_back_in_place, setting, tmp_path)


def unfused_settings_differ(job):
    for optimizer_class, name, value in [
        (NAdam, "betas", (0.5 + 0.4 * job.rank, 0.999)),
        (RMSprop, "alpha", 0.5 + 0.4 * job.rank),
        (NAdam, "lr", torch.tensor(0.1 + 0.1 * job.rank)),
    ]:
        net = job.mlp()
        optimizer = optimizer_class(net.parameters(), **{name: value})
        model = job.wrap(net, optimizer)
        with pytest.warns(UserWarning, match=f"{name} differs between rank 0 and rank 1"):
            job.train(model, optimizer, 3, job.wait)


@settings()
def test_every_setting_of_an_unfused_optimizer_is_compared(setting):
    run_fused(unfused_settings_differ, setting)


class OwnStep(AdamW):
    def step(self, closure=None):
        return super().step(closure)


def what_is_said(job):
    records, handler = [], logging.Handler(logging.WARNING)
    handler.emit = records.append
    logging.getLogger("fastdp").addHandler(handler)
    model, optimizer = job.start(OwnStep)
    job.train(model, optimizer, 3)
    stats = model.stats()
    assert (stats["shard"], stats["fused_steps"], stats["sharded_state_bytes"]) == (False, 0, 0)
    by_hand = job.wrap(job.mlp(), None)
    for _ in range(70):
        job.loss(by_hand).backward()
    return [record.getMessage() for record in records]


def test_an_unfused_run_says_why_once():
    (no_kernel, no_optimizer), others = run_fused(what_is_said, SETTINGS[1])
    assert "OwnStep" in no_kernel and "no torch.optim.Optimizer" in no_optimizer and not others
