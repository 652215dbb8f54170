"""shard="all": optimizers that run their own step, split by whole tensor."""

import contextlib
import copy
import functools
import io
import logging

import pytest
import torch
import torch.distributed as dist
from torch import optim

from fastdp import FastdpError
from tests.parallel.sharding.helpers import fused_only, sharded
from tests.parallel.update.exact import cloned_state, exact_mlp
from tests.twins import assert_close, compare_each, run_fused, settings, weights

DENSE = [
    kind
    for name, kind in sorted(vars(optim).items())
    if isinstance(kind, type) and name not in ("Optimizer", "SparseAdam")
]


def make(kind, net):
    matrices = [p for p in net.parameters() if p.ndim == 2]
    options = {"max_iter": 2} if kind is optim.LBFGS else {}
    return kind(matrices if kind is optim.Muon else net.parameters(), lr=0.01, **options)


def train(job, model, optimizer, steps):
    def closure():
        model.zero_grad()
        loss = job.loss(model)
        loss.backward()
        loss = loss.detach().cpu()
        dist.all_reduce(loss)  # L-BFGS decides by it
        return loss

    for _ in range(steps):
        optimizer.step(closure)


def through_a_resume(kind, job):
    """Rank 0 alone saves. Every rank then resumes from its file, in a new model."""
    net = exact_mlp(job)
    optimizer = make(kind, net)
    model = job.wrap(net, optimizer)
    train(job, model, optimizer, 3)
    file = [io.BytesIO()]
    if job.rank == 0:
        torch.save([net.state_dict(), optimizer.state_dict()], file[0])
    dist.broadcast_object_list(file)
    if job.fused:
        assert (model.stats()["shard"], model.stats()["gathers"]) == (kind is not optim.LBFGS, 0)
        model.close()
    net = exact_mlp(job)
    optimizer = make(kind, net)
    model = job.wrap(net, optimizer)
    saved = torch.load(io.BytesIO(file[0].getvalue()), map_location="cpu")
    for part, state in zip((net, optimizer), saved, strict=True):
        part.load_state_dict(state)
    train(job, model, optimizer, 3)
    return {"weights": weights(model), "state": cloned_state(optimizer)}


RESUMES = [functools.partial(through_a_resume, kind) for kind in DENSE]


@sharded
@pytest.mark.parametrize("script", RESUMES, ids=[kind.__name__ for kind in DENSE])
def test_every_optimizer_of_torch_matches_ddp_through_a_resume(setting, script):
    assert {optim.Muon, optim.Adafactor, optim.LBFGS, optim.SGD} <= set(DENSE)
    compare_each(RESUMES, setting, script, world_size=3, shard="all")


def muon_with_adamw_and_clipping(job):
    net = exact_mlp(job)
    muon = make(optim.Muon, net)
    adamw = optim.AdamW([p for p in net.parameters() if p.ndim == 1], lr=0.01)
    schedule = optim.lr_scheduler.StepLR(muon, 2, 0.5)
    model = job.wrap(net, adamw)  # Muon is adopted when it steps
    norms = []
    for step in range(5):
        model.zero_grad(set_to_none=step != 3)
        job.loss(model).backward()
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in net.parameters()]))
        torch._foreach_mul_([p.grad for p in net.parameters()], 0.5)
        muon.step()
        adamw.step()
        schedule.step()
    return {"weights": weights(model), "norms": norms, "grad": net[0].weight.grad.clone()}


def hooks_see_the_whole_model(job):
    net = job.mlp()
    optimizer = optim.RMSprop(net.named_parameters(), eps=1e-2, momentum=0.5)
    model, seen = job.wrap(net, optimizer), []

    def clip(*_):
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)

    optimizer.register_step_pre_hook(clip)
    optimizer.register_step_post_hook(lambda *_: seen.append(weights(model)))
    job.train(model, optimizer, 3)
    assert len(optimizer.param_groups[0]["param_names"]) == 6
    return {"weights": weights(model), "seen": seen}


def grad_scaler(job):
    net = exact_mlp(job)
    optimizer, scaler = make(optim.NAdam, net), torch.amp.GradScaler(job.device.type, 4.0)
    model = job.wrap(net, optimizer)
    for step in range(4):
        optimizer.zero_grad()
        overflow = float("nan") if step == 1 and job.rank == 1 else 1
        scaler.scale(job.loss(model) * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2
    return {"weights": weights(model), "state": cloned_state(optimizer)}


def edits_and_a_new_group(job):
    net = exact_mlp(job)
    optimizer = optim.Adamax(net[:3].parameters(), lr=0.01)
    model = job.wrap(net, optimizer)
    job.train(model, optimizer, 2)
    net[0].weight.data.mul_(0.5)
    net[2].weight.data = net[2].weight.data + 0.1
    optimizer.state[net[0].weight]["exp_avg"].mul_(3)
    del optimizer.state[net[0].bias]
    kept = optimizer.state[net[2].weight]["exp_inf"]
    job.train(model, optimizer, 2, lambda: net[2].weight.grad.clamp_(-0.05, 0.05))
    followed = kept.clone()
    net.zero_grad()
    optimizer.add_param_group({"params": net[4].parameters(), "lr": 0.02})
    job.train(model, optimizer, 2)
    job.train(model, optimizer, 1, lambda: setattr(net[0].weight, "grad", None))
    return {"weights": weights(model), "state": cloned_state(optimizer), "followed": followed}


class ClipsByGlobalNorm(optim.Adagrad):
    def step(self, closure=None):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.05)
        return super().step(closure)


class Signum(optim.Optimizer):
    """It has a counter for each group, a list in its state, and knows its parameters by name."""

    fastdp_per_tensor = True

    def __init__(self, net):
        super().__init__(net.parameters(), {"count": 0})
        self.rates = {p: 0.01 if "bias" in name else 0.02 for name, p in net.named_parameters()}

    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                last = self.state[p]["last"] = [*self.state[p].get("last", [])[-1:], p.grad]
                p.data = p.data - sum(last).sign() * self.rates[p] / group["count"]


class Centred(Signum):
    def step(self):
        mean = torch.stack([p.grad.mean() for p in self.rates]).mean()
        for p in self.rates:
            p.grad.sub_(mean)
        super().step()


@contextlib.contextmanager
def logged():
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("fastdp").addHandler(handler)
    yield messages
    logging.getLogger("fastdp").removeHandler(handler)


def only_what_is_vouched_for_is_split(job):
    results = []
    for build in (Signum, Centred, lambda net: ClipsByGlobalNorm(net.parameters(), eps=1e-2)):
        net = exact_mlp(job)
        optimizer = build(net)
        with logged() as messages:
            model = job.wrap(net, optimizer)
            job.train(model, optimizer, 4)
        results.append([weights(model), cloned_state(optimizer)])
        if job.fused:
            name = type(optimizer).__name__
            assert model.stats()["shard"] == (name == "Signum")
            told = [m for m in messages if name in m and "fastdp_per_tensor = True" in m]
            assert len(told) == (job.rank == 0 and name != "Signum")
            model.close()
    return {"weights": results}


def uneven_inputs(job):
    net = exact_mlp(job)
    optimizer = make(optim.RMSprop, net)
    model = job.wrap(net, optimizer)
    with model.join():
        job.train(model, optimizer, 2 + job.rank)
    if not job.fused:  # DDP leaves the state of the rank that ran out behind
        state = [copy.deepcopy(optimizer.state_dict())]
        dist.broadcast_object_list(state, job.world_size - 1)
        optimizer.load_state_dict(state[0])
    job.train(model, optimizer, 2)
    assert not job.fused or model.stats()["shard"]
    return {"weights": weights(model)}


def goes_on_after_close(job):
    net = exact_mlp(job)
    optimizer = make(optim.ASGD, net)
    model = job.wrap(net, optimizer)
    job.train(model, optimizer, 2)
    if job.fused:
        model = torch.nn.parallel.DistributedDataParallel(model.close())
    job.train(model, optimizer, 2)
    return {"weights": weights(model), "state": cloned_state(optimizer)}


SCRIPTS = [
    muon_with_adamw_and_clipping,
    hooks_see_the_whole_model,
    grad_scaler,
    edits_and_a_new_group,
    only_what_is_vouched_for_is_split,
    uneven_inputs,
    goes_on_after_close,
]


@sharded
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_runs_as_under_ddp(setting, script):
    compare_each(SCRIPTS, setting, script, shard="all")


@settings(lambda setting: setting.shard and not setting.lone_reads)
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_runs_with_the_gather_under_the_forward_pass(setting, script):
    compare_each(SCRIPTS, setting, script, shard="all", overlap="forward")


def saves_while_the_others_go_on(job):
    net = exact_mlp(job)
    optimizer = make(optim.NAdam, net)
    model, states = job.wrap(net, optimizer), []

    def save():
        states.append(cloned_state(optimizer) if job.rank == 0 else {})

    job.train(model, optimizer, 3, save)
    held = model.stats()["sharded_state_bytes"]
    save()  # after the others have finished
    return held, states, weights(model)


@sharded
def test_one_rank_saves_what_plain_torch_loads(setting):
    results = run_fused(saves_while_the_others_go_on, setting, world_size=3, shard="all")
    _, states, last = results[0]
    steps = [{float(entry["step"]) for entry in state.values()} for state in states]
    assert steps == [set(), {1}, {2}, {3}]
    sizes = [sum(t.nbytes for t in entry.values()) for entry in states[-1].values()]
    held = [result[0] for result in results]
    assert sum(held) == sum(sizes) and max(held) <= sum(sizes) / 3 + max(sizes)
    plain = optim.NAdam([torch.nn.Parameter(weight) for weight in last.values()])
    plain.load_state_dict(plain.state_dict() | {"state": states[-1]})
    assert_close(plain.state_dict()["state"], states[-1], 0)


class Fails(Signum):
    fastdp_per_tensor = True
    fault = None

    def step(self, closure=None):
        if closure:
            closure(), closure()
        super().step()
        if self.fault:
            self.fault()


def started(job):
    net = job.mlp()
    optimizer = Fails(net)
    model = job.wrap(net, optimizer)
    job.train(model, optimizer, 1)
    return model, optimizer


@fused_only
def the_step_raises(job):
    model, optimizer = started(job)
    optimizer.fault = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        job.train(model, optimizer, 1)
    with pytest.raises(FastdpError, match="interrupted before the new weights"):
        job.loss(model)
    assert len(optimizer.param_groups[0]["params"]) == 6
    for owner in (optimizer, model.module):
        with pytest.raises(FastdpError, match="interrupted"):
            owner.state_dict()


@fused_only
def the_closure_is_called_twice(job):
    _, optimizer = started(job)
    with pytest.raises(FastdpError, match="closure twice"):
        optimizer.step(lambda: None)


@fused_only
def the_step_clears_the_gradients(job):
    model, optimizer = started(job)
    optimizer.fault = optimizer.zero_grad
    with pytest.raises(FastdpError, match=r"cleared the \.grad"):
        job.train(model, optimizer, 1)


@fused_only
def one_rank_loads_alone(job):
    model, optimizer = started(job)
    before = cloned_state(optimizer)
    if job.rank == 1:
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    with pytest.raises(FastdpError, match="loaded or edited differs"):
        job.train(model, optimizer, 1)
    if job.rank == 1:  # nothing has changed, so it can still be saved
        assert_close(cloned_state(optimizer), before, 0)


FAULTS = [
    the_step_raises,
    the_closure_is_called_twice,
    the_step_clears_the_gradients,
    one_rank_loads_alone,
]


@settings(lambda setting: str(setting) == "cpu-peer-sharded")
@pytest.mark.parametrize("script", FAULTS)
def test_a_fault_is_named(setting, script):
    compare_each(FAULTS, setting, script, shard="all")
