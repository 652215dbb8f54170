"""fp32 masters for optimizers that run their own step, and subclasses that are fused."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import optim

import fastdp
from tests.parallel.update.exact import cloned_state, exact_mlp
from tests.twins import (
    Job,
    Setting,
    assert_close,
    compare,
    compare_each,
    run_fused,
    settings,
    weights,
)


class ByHand:
    """The reference: torch's optimizer on fp32 copies of the weights."""

    def __init__(self, parameters, kind, **options):
        self.weights = list(parameters)
        self.masters = [p.detach().float().requires_grad_() for p in self.weights]
        self.inner = kind(self.masters, **options)

    def zero_grad(self):
        for weight in self.weights:
            weight.grad = None

    def _round(self):
        for weight, master in zip(self.weights, self.masters, strict=True):
            weight.data.copy_(master)

    def _widen(self):
        for weight, master in zip(self.weights, self.masters, strict=True):
            master.grad = weight.grad.float()

    def step(self, closure=None):
        def on_masters():
            self._round()
            loss = closure() if closure else None
            self._widen()
            return loss

        self.inner.step(on_masters)
        self._round()

    def state_dict(self):
        saved = self.inner.state_dict()
        entries = enumerate(self.masters)
        state = {i: saved["state"].get(i, {}) | {"master": m.detach()} for i, m in entries}
        return saved | {"state": state}


def start(job, kind, dtype=torch.bfloat16, **options):
    net = exact_mlp(job, dtype)
    trained = [p for p in net.parameters() if p.ndim == 2 or kind is not optim.Muon]
    if not job.fused:
        model = job.wrap(net, None)
        return model, ByHand(trained, kind, **options)
    optimizer = kind(trained, **options)
    return job.wrap(net, optimizer), optimizer


def through_a_resume(job):
    results = []
    for kind, dtype in [(optim.NAdam, torch.bfloat16), (optim.Muon, torch.float16)]:
        model, optimizer = start(job, kind, dtype, lr=1e-3)
        job.train(model, optimizer, 3)
        if job.fused:
            file = io.BytesIO()
            torch.save(optimizer.state_dict(), file)
            optimizer.state.clear()
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        job.train(model, optimizer, 3)
        assert {p.dtype for p in model.parameters()} == {dtype}
        results.append([weights(model), cloned_state(optimizer)])
    return {"weights": results}


def lbfgs(job):
    model, optimizer = start(job, optim.LBFGS, lr=0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = job.loss(model)
        loss.backward()
        loss = loss.detach().cpu()
        dist.all_reduce(loss)
        return loss

    for _ in range(2):
        optimizer.step(closure)
        if job.fused:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return {"weights": weights(model)}


def an_edited_weight_wins(job):
    model, optimizer = start(job, optim.RMSprop, lr=1e-3)
    job.train(model, optimizer, 2)
    model.module[0].weight.data[0] = 2
    if not job.fused:
        optimizer.masters[0].data[0] = 2
    job.train(model, optimizer, 2)
    return {"weights": weights(model), "state": cloned_state(optimizer)}


SCRIPTS = [through_a_resume, lbfgs, an_edited_weight_wins]


@settings()
@pytest.mark.parametrize("script", SCRIPTS)
def test_steps_see_fp32(setting, script):
    compare_each(SCRIPTS, setting, script, shard=setting.shard and "all", master_weights=True)


@pytest.fixture
def job():
    return Job(0, 1, Setting("cpu", "auto", False))


def test_state_without_masters_loads_and_close_narrows_it(job):
    net = job.mlp().bfloat16()
    old = optim.NAdam(net.parameters())
    job.train(net, old, 2)
    saved, optimizer = copy.deepcopy(old.state_dict()), optim.NAdam(net.parameters())
    model = fastdp.fuse(net, optimizer, master_weights=True)
    optimizer.load_state_dict(saved)
    job.train(model, optimizer, 1)
    entry, weight = optimizer.state[net[0].weight], net[0].weight
    expected = saved["state"][0]["exp_avg"].float().lerp(weight.grad.float(), 0.1)
    assert_close(entry["exp_avg"], expected, 1e-7)
    assert entry["step"] == 3 and torch.equal(entry["master"].bfloat16(), weight)
    job.train(model.close(), optimizer, 1)
    assert (entry["exp_avg"].dtype, entry["mu_product"].dtype) == (torch.bfloat16, torch.float32)


class ThroughAliases(optim.Optimizer):
    def __init__(self, net):
        super().__init__(net.parameters(), {})
        self.pairs = [(p.data, p) for p in net.parameters()]

    def step(self):
        for data, p in self.pairs:
            data.sub_(p.grad.to(data.dtype), alpha=0.5)
            p.grad.zero_()


class Wraps(optim.Optimizer):
    def __init__(self, net):
        super().__init__(net.parameters(), {})
        self.inner = optim.SGD(net.parameters(), lr=0.5)

    def step(self):
        self.inner.step()
        self.zero_grad()


@pytest.mark.parametrize("kind", [ThroughAliases, Wraps])
def test_optimizers_that_cannot_use_masters_train_as_under_torch(job, kind, caplog):
    plain, inputs = job.mlp().bfloat16(), job.randn(5, 8).bfloat16()
    net = copy.deepcopy(plain)
    optimizer = kind(net)
    for model, stepped in (
        (plain, kind(plain)),
        (fastdp.fuse(net, optimizer, master_weights=True), optimizer),
    ):
        for _ in range(3):
            model(inputs).square().mean().backward()
            stepped.step()
    assert_close(weights(net), weights(plain), 0)
    assert ("Wraps gets no fp32 masters" in caplog.text) == (kind is Wraps)


def test_a_step_that_raises_gives_the_weights_back(job):
    net = job.mlp().bfloat16()
    optimizer = optim.RMSprop(net.parameters())
    model = fastdp.fuse(net, optimizer, master_weights=True)
    optimizer.param_groups[0]["alpha"] = "wrong"
    with pytest.raises((TypeError, RuntimeError)):
        job.train(model, optimizer, 1)
    optimizer.param_groups[0]["alpha"] = 0.9
    optimizer.zero_grad()
    model(job.randn(5, 8).bfloat16())
    assert all(p.dtype == torch.bfloat16 and p.grad is None for p in net.parameters())


def test_no_masters_by_default(job):
    net = job.mlp().bfloat16()
    optimizer = optim.RMSprop(net.parameters())
    job.train(fastdp.fuse(net, optimizer), optimizer, 1)
    entry = optimizer.state[net[0].weight]
    assert "master" not in entry and entry["square_avg"].dtype == torch.bfloat16


class Reports(optim.AdamW):
    def largest_moment(self):
        return max(entry["exp_avg"].abs().max() for entry in self.state.values())


class OwnGroups(optim.AdamW):
    def _init_group(self, group, *args, **kwargs):
        group["lr"] *= 0.5
        return super()._init_group(group, *args, **kwargs)


def subclasses(job):
    model, optimizer = job.start(Reports)
    moments = []
    for _ in range(3):
        job.train(model, optimizer, 1)
        moments.append(optimizer.largest_moment() if job.rank == 0 else 0)
    other, changes_the_maths = job.start(OwnGroups)
    job.train(other, changes_the_maths, 3)
    if job.fused:
        assert (model.stats()["fused_steps"], other.stats()["fused_steps"]) == (3, 0)
        assert model.stats()["shard"] == job.setting.shard
    return {"weights": [weights(model), weights(other)], "moments": moments}


@settings(lambda setting: setting.transport == "peer")
def test_a_subclass_is_fused_unless_it_changes_the_maths(setting):
    compare(subclasses, setting)


class ScheduleFree(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for p in self.param_groups[0]["params"]:
            z = self.state[p].setdefault("z", p.detach().clone())
            p.data.lerp_(z.sub_(p.grad, alpha=0.1), 0.5)

    def eval(self):
        for p in self.param_groups[0]["params"]:
            p.data.lerp_(self.state[p]["z"], -0.1)


def where_masters_would_do_harm(job):
    def narrow(features):
        return torch.nn.Linear(8, features).to(job.device, torch.bfloat16)

    model = job.wrap(narrow(3), None)
    job.train(model, optimizer := ScheduleFree(model.parameters()), 2)
    optimizer.eval()

    ddp = torch.nn.parallel.DistributedDataParallel(narrow(3))
    both = torch.nn.Sequential(job.wrap(narrow(8), None), ddp)
    job.train(both, optim.RMSprop(both.parameters()), 4)
    return weights(model), weights(both)


@settings(lambda setting: not setting.shard)
def test_masters_spare_another_wrappers_hooks_and_a_schedule_free_optimizer(setting):
    assert_close(*run_fused(where_masters_would_do_harm, setting, master_weights=True), tolerance=0)
