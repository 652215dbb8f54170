"""DDP's constructor and public members."""

import collections
import copy
import dataclasses
import inspect
import pickle
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.utils.checkpoint import checkpoint

import fastdp
from tests.twins import SETTINGS, compare, compare_each, run_fused, weights


def test_the_constructor_is_ddps():
    theirs, ours = (
        list(inspect.signature(cls).parameters)
        for cls in (TorchDDP, fastdp.DistributedDataParallel)
    )
    assert ours[: len(theirs)] == theirs
    own = list(inspect.signature(fastdp.fuse).parameters)
    assert set(ours[ours.index("optimizer") :]) < set(own)


def wrap(job, *args, **kwargs):
    class Mine(fastdp.DistributedDataParallel if job.fused else TorchDDP):
        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(self.module, name)

    net = nn.Sequential(nn.Linear(8, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 3))
    net[1].running_mean.fill_(job.rank)
    return Mine(net, *args, **kwargs)


def every_argument(job):
    results, own = [], []
    for args, kwargs in [
        ((None, None, 0, True, True, dist.group.WORLD, 1, True), {}),
        ((), {"gradient_as_bucket_view": True, "static_graph": True}),
        ((), {"broadcast_buffers": False}),
        ((), {"device_mesh": init_device_mesh("cpu", (job.world_size,))}),
    ]:
        model = wrap(job, *args, **kwargs)
        job.train(model, torch.optim.SGD(model.parameters(), lr=0.1), 3)
        results.append(weights(model))
        own.append(model.module[1].running_mean)
    own.append(weights(wrap(job, init_sync=False)))
    return {"weights": results, "own": own}


class Repeats(nn.Sequential):
    def forward(self, inputs):
        hidden = self[0](inputs)
        for _ in range(2):
            hidden = checkpoint(self[1], hidden, use_reentrant=True)
        return self[2](hidden)


def a_static_graph_may_repeat_a_weight(job):
    results = []
    for kind in (Repeats, nn.Sequential):
        net = kind(nn.Linear(8, 33), nn.Linear(33, 33), nn.Linear(33, 3))
        ddp = fastdp.DistributedDataParallel if job.fused else TorchDDP
        options = {"transport": "gloo"} if job.fused else {}
        model = ddp(net, static_graph=True, bucket_cap_mb=0.001, **options)
        job.train(model, torch.optim.SGD(model.parameters(), lr=0.1), 3)
        assert not job.fused or model.stats()["overlap"] == (
            "none" if kind is Repeats else "reduce"
        )
        results.append(weights(model.close() if job.fused else model))
    return {"weights": results}


def public_members(job):
    model = wrap(job, broadcast_buffers=True, gradient_as_bucket_view=True)
    plain = ("broadcast_buffers", "gradient_as_bucket_view", "dim", "require_forward_param_sync")
    seen = [getattr(model, name) for name in plain] + [model.will_sync_module_buffers()]
    with model.no_sync():
        job.loss(model).backward()
    seen += [model.will_sync_module_buffers(), model.modules_buffers, model.named_module_buffers]
    assert (model.device_type, model.device_ids, model.parameters_to_ignore) == ("cpu", None, set())
    assert model.join_process_group is dist.group.WORLD and model.join_device == model.device
    assert model.scatter((1,), {}, [0]) == (((1,),), ({},))
    model.broadcast_buffers = False
    job.train(model, torch.optim.SGD(model.parameters(), lr=0.1), 3)
    return {"weights": weights(model), "seen": seen}


@dataclasses.dataclass
class Outputs:
    scores: torch.Tensor
    constant: torch.Tensor


class OddOutputs(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.empty, self.kind = nn.Linear(8, 3), nn.Parameter(torch.ones(0)), kind

    def forward(self, inputs):
        scores = self.layer(inputs) + self.empty.sum()
        return self.kind(scores=scores, constant=torch.ones(1))


def odd_outputs_and_calls(job):
    results = []
    for kind in (Outputs, types.SimpleNamespace, collections.namedtuple("Pair", "scores constant")):
        model, optimizer = job.start(model=OddOutputs(kind))
        for _ in range(2):
            model(job.randn(5, 8))  # whose outputs are dropped
            loss = model(inputs=job.randn(5, 8)).scores.square().mean()
            loss.backward()
            optimizer.step()
        results.append(weights(model))
    return {"weights": results}


def buffers_synchronised_by_hand(job):
    model = wrap(job)
    model.module[1].running_var.fill_(2 + job.rank)
    model._sync_buffers()
    return {"weights": model.module[1].running_var}


SCRIPTS = [
    every_argument,
    a_static_graph_may_repeat_a_weight,
    public_members,
    odd_outputs_and_calls,
    buffers_synchronised_by_hand,
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_as_under_ddp(script):
    compare_each(SCRIPTS, SETTINGS[1], script)


def nothing_public_is_missing(job):
    theirs, ours = TorchDDP(job.mlp()), job.start()[0]
    missing = {name for name in dir(theirs) if name[0] != "_" and not hasattr(ours, name)}
    assert not missing, missing
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(twin(torch.ones(8)), ours(torch.ones(8)))


def test_every_public_member_of_ddp_is_there():
    run_fused(nothing_public_is_missing, SETTINGS[0])


def test_an_output_device_needs_device_ids():
    with pytest.raises(fastdp.FastdpError, match="output_device"):
        fastdp.DistributedDataParallel(nn.Linear(2, 2), output_device=1)


def trains_what_was_pickled(job, name):
    if job.fused:
        model = torch.load(Path(__file__).with_name("data") / name, weights_only=False)
        assert type(model) is fastdp.DistributedDataParallel
    else:
        net = nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3))
        for parameter in net.parameters():
            parameter.data = torch.linspace(-1, 1, parameter.numel()).view_as(parameter)
        model = TorchDDP(net)
    job.train(model, torch.optim.SGD(model.parameters(), lr=0.1), 3)
    return {"weights": weights(model), "buffers": list(model.buffers())}


@pytest.mark.parametrize("name", ["first_release", "version_1", "version_2"])
def test_a_wrapper_that_a_release_has_pickled_trains_as_ddp(name):
    compare(trains_what_was_pickled, SETTINGS[1], f"wrapper_{name}.pt")
