"""DDP's constructor and public members."""

import collections
import copy
import dataclasses
import inspect
import pickle
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.utils.checkpoint import checkpoint

import fastdp
from tests.twins import SETTINGS, compare_all, run_fused, weights


def test_the_constructor_is_ddps():
    theirs, ours = (
        list(inspect.signature(cls).parameters)
        for cls in (TorchDDP, fastdp.DistributedDataParallel)
    )
    assert ours[: len(theirs)] == theirs
    assert fastdp.FusedDataParallel is fastdp.DistributedDataParallel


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
        model = ddp(net, static_graph=True, bucket_cap_mb=0.001)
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


def test_as_under_ddp():
    scripts = [
        every_argument,
        a_static_graph_may_repeat_a_weight,
        public_members,
        odd_outputs_and_calls,
        buffers_synchronised_by_hand,
    ]
    compare_all(scripts, SETTINGS[0])


def nothing_public_is_missing(job):
    theirs, ours = TorchDDP(job.mlp()), job.start()[0]
    missing = {name for name in dir(theirs) if name[0] != "_" and not hasattr(ours, name)}
    assert not missing, missing
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(twin(torch.ones(8)), ours(torch.ones(8)))


def test_every_public_member_of_ddp_is_there():
    run_fused(nothing_public_is_missing, SETTINGS[0])


@pytest.mark.parametrize(
    "name", ["mixed_precision", "delay_all_reduce_named_params", "output_device"]
)
def test_what_cannot_work_is_refused_by_name(name):
    with pytest.raises(fastdp.FastdpError, match=name):
        fastdp.DistributedDataParallel(nn.Linear(2, 2), **{name: [1]})


def test_private_features_are_refused_by_name():
    from torch.distributed.optim import _apply_optimizer_in_backward

    model = fastdp.fuse(nn.Linear(2, 2))
    for name in ("_register_buffer_comm_hook", "_register_fused_optim", "_remove_autograd_hooks"):
        with pytest.raises(fastdp.FastdpError, match=name):
            getattr(model, name)()
    net = nn.Linear(2, 2)
    _apply_optimizer_in_backward(torch.optim.SGD, net.parameters(), {"lr": 0.1})
    with pytest.raises(fastdp.FastdpError, match="'weight' has an optimizer in backward"):
        fastdp.fuse(net)
