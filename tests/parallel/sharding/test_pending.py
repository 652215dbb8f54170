"""overlap="forward": no script sees a stale weight or loses a write."""

import copy
import io
import os
import signal
import types
from collections import deque

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.dlpack import to_dlpack

import fastdp
from fastdp.parallel.sharding import pending
from fastdp.parallel.peers import peers
from fastdp.tensors import bytes_of
from tests.cuda import simulation
from tests.parallel import test_join, test_models
from tests.parallel.gradients import test_aliases, test_gradients
from tests.parallel.optim import test_adoption, test_optimizers
from tests.twins import SETTINGS, compare_all, run_fused, settings, weights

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

        started = name in ("all_reduce", "reduce_scatter", "broadcast")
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


def read_in_every_way(job):
    model, optimizer = job.start()
    net, seen = model.module, []
    scripted = torch.jit.script(torch.nn.functional.normalize)

    def saved(value):
        torch.save(value, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    for read in [
        lambda p: net[4](torch.ones(17, device=job.device)),  # out of the order of definition
        lambda p: p.data.clone(),
        lambda p: torch.tensor(p),
        lambda p: torch.as_tensor(p, dtype=torch.float64),
        lambda p: torch.cat([p, p]),
        lambda p: torch.ones_like(p.grad).add(other=p),
        lambda p: torch._foreach_mul(list(net.parameters()), 2),
        lambda p: p.tolist(),
        lambda p: scripted(p),
        lambda p: InExtension.apply(p),
        lambda p: nn.Parameter(p).clone(),
        lambda p: torch.vmap(torch.sum)(p),
        lambda p: torch.func.grad(lambda w: w.square().sum())(p),
        lambda p: model(torch.ones(8, device=job.device).as_subclass(AsksNoOtherClass)),
        lambda p: copy.deepcopy(net.state_dict()),
        lambda p: copy.deepcopy(p),
        lambda p: saved(p),
        lambda p: weights(saved(net)),
    ]:
        job.train(model, optimizer, 1)
        with torch.no_grad():
            seen.append(read(net[4].weight))
    assert all(type(value) is nn.Parameter for value in seen[-3:-1])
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


@deferring
@pytest.mark.cuda_core
def test_every_use_of_a_weight_waits(setting):
    compare_all(
        [read_in_every_way, written_or_aliased], setting, prepare=delay_gathers, overlap="forward"
    )


@deferring
@pytest.mark.parametrize(
    "module",
    [pytest.param(test_gradients, marks=pytest.mark.slow), test_models, test_optimizers],
    ids=["gradients", "models", "optimizers"],
)
def test_every_idiom(setting, module):
    scripts = module.IDIOMS
    compare_all(scripts, setting, prepare=delay_gathers, overlap="forward")


@deferring
def test_aliases_adoption_and_join(setting):
    scripts = [*test_aliases.SCRIPTS, *test_adoption.SCRIPTS]
    scripts.append(test_join.two_models_and_a_late_optimizer)
    compare_all(scripts, setting, prepare=delay_gathers, overlap="forward")


def plant_a_missing_wait():
    delay_gathers()
    pending._NO_WAIT.add(torch.nn.functional.linear)


@deferring
def test_a_missing_wait_is_noticed(setting):
    if setting.device == "cuda" and not simulation.SIMULATED:
        pytest.skip("only the simulation can delay a GPU's gathers")
    with pytest.raises(AssertionError, match="not close"):
        compare_all([read_in_every_way], setting, prepare=plant_a_missing_wait, overlap="forward")


def first_use_waits_for_its_bucket_only(job):
    model, optimizer = job.start()
    engine, net = model._coordinator.layout.engine, model.module
    job.train(model, optimizer, 3)
    buckets = len(engine.gathering)
    optimizer.zero_grad()
    assert net[0].weight.shape == (33, 8) and len(engine.gathering) == buckets > 1
    net[0].weight.sum()
    assert len(engine.gathering) == buckets - 1 and type(net[0].bias) is nn.Parameter
    model.close()
    assert {type(p) for p in net.parameters()} == {nn.Parameter}
    assert isinstance(torch.tensor, types.BuiltinFunctionType)


@deferring
def test_the_first_use_waits_for_its_bucket_only(setting):
    run_fused(first_use_waits_for_its_bucket_only, setting, overlap="forward")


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
