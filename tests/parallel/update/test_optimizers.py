"""What scripts do with their optimizers."""

import warnings

import pytest
import torch
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import fastdp
from tests.twins import compare, compare_each, run_fused, saved_state, settings, weights


def schedulers(job):
    net = job.mlp()
    optimizer = AdamW(net.parameters(), lr=0.01)
    before = lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=12)  # changes betas too
    model = job.wrap(net, optimizer)
    after = lr_scheduler.StepLR(optimizer, 2, 0.5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(10):
            job.train(model, optimizer, 1)
            before.step()
            after.step()
            if step == 4:  # replaces the group dictionaries
                saved_state(optimizer)
                optimizer.load_state_dict(optimizer.state_dict())
    assert not job.fused or model.stats()["gathers"] == 0
    return {"weights": weights(model)}


def closures_and_hooks(job):
    model, optimizer = job.start()
    seen = []
    optimizer.register_step_pre_hook(lambda *_: seen.append(weights(model)))
    optimizer.register_step_post_hook(lambda *_: seen.append(weights(model)))

    def closure():
        optimizer.zero_grad()
        loss = job.loss(model)
        loss.backward()
        return loss.detach()

    with torch.no_grad():
        seen += [optimizer.step(closure), optimizer.step(closure=closure)]
    return {"weights": weights(model), "seen": seen}


def odd_groups(job):
    net = job.mlp()
    groups = [{"params": []}, {"params": list(net.named_parameters())[:4], "lr_scale": 3}]
    optimizer = SGD(groups[1:], lr=0.05)
    optimizer.param_groups.insert(0, optimizer.defaults | groups[0])
    model = job.wrap(net, optimizer)  # the last layer is in no optimizer
    for momentum in (0, 0.9, 0, 0.5):
        optimizer.param_groups[1] |= {"momentum": momentum, "dampening": 0.2}
        job.train(model, optimizer, 2)
    state = saved_state(optimizer)
    assert optimizer.state_dict()["param_groups"][1]["lr_scale"] == 3
    return {"weights": weights(model), "state": state, "averaged": net[4].weight.grad}


def existing_and_reset_state(job):
    torch.manual_seed(0)
    net = job.mlp()
    optimizer = Adam(net.parameters(), lr=0.01)
    net(torch.ones(8, device=job.device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    optimizer.state[net[0].weight]["note"] = torch.ones(2)
    model = job.wrap(net, optimizer)
    job.train(model, optimizer, 2)
    optimizer.state[net[2].weight] = {}
    del optimizer.state[net[2].bias]
    job.train(model, optimizer, 2)
    state = {i: {k: v.clone() for k, v in e.items()} for i, e in saved_state(optimizer).items()}
    optimizer.state.clear()
    job.train(model, optimizer, 2)
    return {"weights": weights(model), "state": state}


class Doubling(SGD):
    def step(self, closure=None):
        super().step(closure)
        super().step()


def without_a_rule(job):
    results = []
    for optimizer_class in (torch.optim.RMSprop, Doubling):
        model, optimizer = job.start(optimizer_class)
        job.train(model, optimizer, 3)
        results.append(weights(model))
    net = job.mlp()
    optimizer = SGD(net.parameters(), lr=0.05)
    own_step = optimizer.step
    optimizer.step = lambda: (own_step(), own_step())
    model = job.wrap(net, optimizer)
    job.train(model, optimizer, 3)
    return {"weights": [*results, weights(model)]}


def several_optimizers(job):
    net = job.mlp()
    optimizers = [
        AdamW(net[0].parameters(), lr=0.01),
        SGD(net[2:].parameters(), lr=0.05, momentum=0.9),
        torch.optim.Adagrad([net[4].weight], lr=0.01),  # which the SGD has too
    ]
    model = job.wrap(net, optimizers)
    for _ in range(4):
        model.zero_grad()
        job.loss(model).backward()
        for optimizer in optimizers:
            optimizer.step()
    return {"weights": weights(model)}


def not_given_to_fuse(job):
    model, first = job.start()
    second = Adam(model.parameters(), lr=0.01)
    job.train(model, first, 2)
    job.train(model, second, 2)
    return {"weights": weights(model)}


IDIOMS = [
    schedulers,
    closures_and_hooks,
    odd_groups,
    existing_and_reset_state,
    without_a_rule,
    several_optimizers,
    not_given_to_fuse,
]


@settings()
@pytest.mark.parametrize("script", IDIOMS)
def test_as_under_ddp(setting, script):
    compare_each(IDIOMS, setting, script)


def state_is_edited_in_place(job):
    model, optimizer = job.start(AdamW)
    job.train(model, optimizer, 2)
    for entry in optimizer.state.values():
        entry["exp_avg"].mul_(0.5)
        entry["exp_avg_sq"].data = entry["exp_avg_sq"].data * 2
        entry["step"] = entry["step"] + 5
    job.train(model, optimizer, 2)
    return {"weights": weights(model)}


@settings()
def test_state_can_be_edited(setting):
    compare(state_is_edited_in_place, setting)


def decays_what_got_no_gradient(job):
    model = torch.nn.Linear(2, 1).to(job.device)
    model.unused = torch.nn.Parameter(torch.ones(1, device=job.device))
    net = fastdp.Net(model, lambda m, x: m(x).square().mean(), [torch.ones(2, 2)])
    text = 'base_lr: 0.1 weight_decay: 0.5 lr_policy: "fixed" max_iter: 3'
    options = {"transport": job.setting.transport, "shard": job.setting.shard}
    solver = fastdp.Solver(fastdp.SolverConfig.from_text(text), net, overlap="update", **options)
    solver.step(3)
    solver.close()
    return model.unused.item()


@settings()
@pytest.mark.parametrize("world_size", [1, 2])
def test_the_solver_decays_an_unused_weight_while_updating_in_backward(setting, world_size):
    results = run_fused(decays_what_got_no_gradient, setting, world_size=world_size)
    assert results == pytest.approx([0.95**3] * world_size)
