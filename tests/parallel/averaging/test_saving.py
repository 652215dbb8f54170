"""Under `install`, what a script saves within a period is the mean of the ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fastdp
from tests.twins import run_fused, settings


def trained(job, steps, after_step=lambda net: None):
    """Returns only the plain model, as many scripts do."""
    torch.manual_seed(job.rank)
    net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)).to(job.device)
    with fastdp.install(averaging=fastdp.Averaging(4), transport=job.setting.transport, timeout=60):
        model = DistributedDataParallel(net)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.1)
    for _ in range(steps):
        model(torch.randn(4, 8).to(job.device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(net)
    return net


def vector(tensors):
    return torch.cat([t.detach().flatten().cpu() for t in tensors if t.is_floating_point()])


def of_all_ranks(net):
    ours = vector(copy.deepcopy(net).state_dict().values())
    everyone = [torch.empty_like(ours) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, ours)
    return torch.stack(everyone)


def saves_the_mean(job):
    net = trained(job, 6)
    local = of_all_ranks(net)
    assert not local[0].equal(local[1])
    if job.rank == 0:
        torch.testing.assert_close(vector(net.state_dict().values()), local.mean(0))
    dist.barrier()
    net[2].state_dict()  # the others, later, and only of a part
    first, second = of_all_ranks(net)
    assert first.equal(second)


def saving_changes_no_training(job):
    def save(net):
        if job.rank == 0:
            net.state_dict()
        dist.barrier()

    assert of_all_ranks(trained(job, 8, save)).equal(of_all_ranks(trained(job, 8)))


def keeps_other_weights_and_says_so(job):
    net = trained(job, 2)
    if job.rank == 0:
        net[0].weight.data.fill_(1)  # as an EMA's are put in
    dist.barrier()
    own = vector(net.parameters())
    with pytest.warns(UserWarning, match=f"has rank {job.rank}'s own weights"):
        net.state_dict()
    assert vector(net.parameters()).equal(own)
    dist.barrier()


@settings(lambda setting: not setting.shard and setting.transport != "gloo")
@pytest.mark.parametrize(
    "script", [saves_the_mean, saving_changes_no_training, keeps_other_weights_and_says_so]
)
def test_state_dict_within_a_period(setting, script):
    run_fused(script, setting)
