"""overlap="forward": no script sees a stale weight or loses a write."""

import copy
import functools
import io
import os
import signal
import types
import warnings
from collections import deque

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.dlpack import to_dlpack

import fastdp
from fastdp.parallel.peers import peers
from fastdp.parallel.sharding import pending
from fastdp.parallel.wrapper import coordinator_of
from fastdp.tensors import bytes_of
from tests.cuda import simulation
from tests.parallel import test_join, test_models
from tests.parallel.gradients import test_aliases, test_gradients
from tests.parallel.sharding.helpers import fused_only
from tests.parallel.update import test_adoption, test_optimizers
from tests.twins import SETTINGS, compare_each, run_fused, settings, weights

GLOO = SETTINGS[2]
deferring = settings(lambda s: s.shard and (s.device, s.transport) != ("cpu", "peer"))


class LateGathers:
    """A communicator whose all-gathers change nothing until they are waited for."""

    def __init__(self, inner):
        self.inner, self.deliveries = inner, deque()

    def __getattr__(self, name):
        def start(*args):
            self.deliveries.append(int)
            getattr(self.inner, name)(*args)

        started = name in (
            "all_reduce",
            "reduce_scatter",
            "all_to_all",
            "broadcast",
            "maximum",
            "total",
        )
        return start if started else getattr(self.inner, name)

    def all_gather(self, data):
        target = bytes_of(data)
        aside = target.clone()
        self.inner.all_gather(
            types.SimpleNamespace(bytes=data.bytes, to_dlpack=lambda: to_dlpack(aside))
        )
        self.deliveries.append(lambda: target.copy_(aside))

    def wait_for_oldest(self):
        self.inner.wait_for_oldest()
        self.deliveries.popleft()()


def delay_gathers():
    communicator = peers.GlooCommunicator
    peers.GlooCommunicator = lambda *args: LateGathers(communicator(*args))
    if simulation.SIMULATED:
        simulation.configure(lag_us=3000)


class InExtension(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        with torch._C.DisableTorchFunctionSubclass():  # C++ asks no class
            return weight.clone()


class AsksNoOtherClass(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def read_in_every_way(job):
    model, optimizer = job.start()
    net, seen = model.module, {}
    ones = functools.partial(torch.ones, device=job.device)
    for name, read in {
        "a module, out of turn": lambda p: net[4](ones(17)),
        "data": lambda p: p.data.clone(),
        "cat": lambda p: torch.cat([p, p]),
        "keyword": lambda p: torch.ones_like(p.grad).add(other=p),
        "foreach": lambda p: torch._foreach_mul(list(net.parameters()), 2),
        "tolist": lambda p: p.tolist(),
        "numpy": lambda p: torch.tensor(p.numpy(force=True)),
        "a subclass as input": lambda p: model(ones(8).as_subclass(AsksNoOtherClass)),
        "state_dict": lambda p: copy.deepcopy(net.state_dict()),
        "deepcopy": lambda p: copy.deepcopy(p),
        "save": lambda p: saved(p),
        "save the module": lambda p: weights(saved(net)),
    }.items():
        job.train(model, optimizer, 1)
        with torch.no_grad():
            seen[name] = read(net[4].weight)
    assert type(seen["deepcopy"]) is type(seen["save"]) is nn.Parameter
    return {"weights": weights(model), "seen": seen}


def as_data_of_another(weight):
    other = torch.empty(0, device=weight.device)
    other.data = weight
    return other


def read_without_asking_the_class(job):
    """Each of these gets the new weight, or an error. Each can take its `.data`."""
    model, optimizer = job.start()
    weight, seen = model.module[4].weight, {}
    warnings.simplefilter("ignore")
    for name, read in {
        "tensor": torch.tensor,
        "as_tensor": lambda p: torch.as_tensor(p, dtype=torch.float64),
        "asarray": lambda p: torch.asarray(p, copy=True),
        "new_tensor": torch.empty(0, device=job.device).new_tensor,
        "Tensor": torch.Tensor,
        "Parameter": nn.Parameter,
        "Variable": torch.autograd.Variable,
        "as_subclass": lambda p: p.as_subclass(torch.Tensor),
        "data =": as_data_of_another,
        "set_": lambda p: torch.empty(0, device=job.device).set_(p),
        "to_dlpack": lambda p: torch.from_dlpack(to_dlpack(p)),
        "script": torch.jit.script(torch.nn.functional.normalize),
        "extension": InExtension.apply,
        "vmap": torch.vmap(torch.sum),
        "grad": torch.func.grad(lambda w: w.square().sum()),
    }.items():
        job.train(model, optimizer, 1)
        with torch.no_grad():
            try:
                seen[name] = read(weight).detach().clone()
            except RuntimeError as error:
                said = "Creating a" if name == "Parameter" else "'4.weight' is still on its way"
                assert said in str(error), (name, error)
                seen[name] = read(weight.data).detach().clone()
    return {"weights": weights(model), "seen": seen}


def written_or_aliased(job):
    model, optimizer = job.start()
    first, *_, last = model.parameters()
    job.train(model, optimizer, 1)
    last.data.zero_()
    job.train(model, optimizer, 1)
    last.data = torch.ones_like(last.grad)
    job.train(model, optimizer, 2)
    seen = []
    for make in (lambda: first.detach().clone, lambda: last.data.clone):
        read = make()
        job.train(model, optimizer, 1)
        seen.append(read())
    scripted = torch.jit.script(model.module)
    job.train(model, optimizer, 1)
    seen.append(scripted(torch.ones(8, device=job.device)).detach())
    return {"weights": weights(model), "seen": seen}


def modules_of_torch():
    owners = (
        torch,
        torch.Tensor,
        torch.autograd.Function,
        nn.Module,
        torch.nn.functional,
        torch.func,
    )
    return [dict(vars(owner)) for owner in owners]


@fused_only
def nothing_in_torch_is_replaced(job):
    before = modules_of_torch()
    model, optimizer = job.start()
    job.train(model, optimizer, 2)
    assert coordinator_of(model).plan.pending.is_waiting
    for then, now in zip(before, modules_of_torch(), strict=True):
        assert not [name for name, item in then.items() if now[name] is not item]


@fused_only
def the_first_use_waits_for_its_bucket_only(job):
    model, optimizer = job.start()
    engine, net = coordinator_of(model).plan.engine, model.module
    job.train(model, optimizer, 3)
    buckets = len(engine.gathering)
    optimizer.zero_grad()
    assert net[0].weight.shape == (33, 8) and len(engine.gathering) == buckets > 1
    net[0].weight.sum()
    assert len(engine.gathering) == buckets - 1 and type(net[0].bias) is nn.Parameter
    model.close()
    assert {type(p) for p in net.parameters()} == {nn.Parameter}


USES = [
    read_in_every_way,
    read_without_asking_the_class,
    written_or_aliased,
    nothing_in_torch_is_replaced,
    the_first_use_waits_for_its_bucket_only,
]


@deferring
@pytest.mark.cuda_core
@pytest.mark.parametrize("script", USES)
def test_no_use_gets_a_stale_weight(setting, script):
    compare_each(USES, setting, script, prepare=delay_gathers, overlap="forward")


IDIOMS = [
    *test_models.IDIOMS,
    *test_optimizers.IDIOMS,
    *test_aliases.SCRIPTS,
    *test_adoption.SCRIPTS,
    test_join.two_models_and_a_late_optimizer,
]


@deferring
@pytest.mark.parametrize("script", IDIOMS)
def test_an_idiom_trains_as_under_ddp(setting, script):
    compare_each(IDIOMS, setting, script, prepare=delay_gathers, overlap="forward")


@deferring
@pytest.mark.slow
@pytest.mark.parametrize("script", test_gradients.IDIOMS)
def test_an_idiom_with_gradients_does_too(setting, script):
    compare_each(test_gradients.IDIOMS, setting, script, prepare=delay_gathers, overlap="forward")


def plant_a_missing_wait():
    def never_waits(self, _):
        self.give_up()

    def waits_too_late(self):
        self._engine.wait_for_weights(len(self._engine.gathering), self._stream())
        self.give_up()

    delay_gathers()
    pending.PendingWeights.wait_for = never_waits
    pending.PendingWeights.wait_for_all = waits_too_late


@deferring
def test_a_missing_wait_is_noticed(setting):
    if setting.device == "cuda" and not simulation.SIMULATED:
        pytest.skip("only the simulation can delay a GPU's gathers")
    with pytest.raises(AssertionError, match="not close"):
        compare_each(USES[:1], setting, USES[0], prepare=plant_a_missing_wait, overlap="forward")


def rank_1_stops_before_its_gather(job, how):
    if job.rank == 1:
        communicator = peers.GlooCommunicator
        peers.GlooCommunicator = lambda *args: Stopping(communicator(*args), how)
    model, optimizer = job.start()
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    job.train(model, optimizer, 1)
    try:
        for _ in range(2):  # and the weight is never handed out half gathered
            with pytest.raises(fastdp.FastdpError, match="rank 1"):
                model.module[0].weight.sum()
    finally:
        if how == signal.SIGSTOP:
            os.kill(pids[1], signal.SIGKILL)


class Stopping(LateGathers):
    def __init__(self, inner, how):
        super().__init__(inner)
        self.how = how

    def all_gather(self, data):
        if data.bytes % 512 == 0 and data.bytes > 1024:  # a bucket, and not a report
            os.kill(os.getpid(), self.how)
        super().all_gather(data)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_that_is_lost_while_a_gather_is_pending_is_named(how):
    run_fused(rank_1_stops_before_its_gather, GLOO, how, may_die=[1], overlap="forward", timeout=3)


def test_it_implies_sharding():
    net = nn.Linear(2, 2)
    with pytest.raises(fastdp.FastdpError, match="cannot go with shard=False"):
        fastdp.fuse(net, overlap="forward", shard=False)
