"""DDP's constructor and public members."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as TorchDDP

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


def test_as_under_ddp():
    compare_all([every_argument, public_members], SETTINGS[0])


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
