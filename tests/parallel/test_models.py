"""What scripts do with their models."""

import copy
import gc
import io
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, AdamW
from torch.utils.checkpoint import checkpoint

import fastdp
from tests.ranks import run
from tests.twins import (
    SETTINGS,
    Job,
    assert_close,
    compare,
    compare_each,
    run_fused,
    saved_state,
    settings,
    weights,
)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(8, 20)
        self.heads = nn.ModuleList(nn.Linear(20, 3) for _ in range(4))

    def forward(self, inputs, head):
        return self.heads[head](self.trunk(inputs).tanh())


def unused_parameters(job):
    model, optimizer = job.start(AdamW, Branches(), find_unused_parameters=True)
    for step in range(6):  # head 3 is never used, the others by no rank, one rank or both
        job.train(model, optimizer, 1, head=(step * (job.rank + 1)) % 3)
    state = saved_state(optimizer)
    assert model.module.heads[3].weight.grad is None
    return {"weights": weights(model), "state": state}


def unused_while_accumulating(job):
    model, optimizer = job.start(SGD, Branches(), find_unused_parameters=True)
    for step in range(3):
        optimizer.zero_grad()
        with model.no_sync():
            job.loss(model, head=job.rank).backward()
        job.loss(model, head=2).backward()
        job.loss(model, head=(step + job.rank) % 4).backward()
        optimizer.step()
    return {"weights": weights(model)}


class Checkpointed(nn.Module):
    def __init__(self, reentrant, repeats=1):
        super().__init__()
        self.first, self.block, self.last = nn.Linear(8, 20), nn.Linear(20, 20), nn.Linear(20, 3)
        self.reentrant, self.repeats = reentrant, repeats

    def forward(self, inputs):
        hidden = self.first(inputs)
        for layer in [self.block] * self.repeats + [self.last]:
            if self.reentrant is None:
                hidden = layer(hidden.tanh())
            else:
                hidden = checkpoint(layer, hidden.tanh(), use_reentrant=self.reentrant)
        return hidden


def checkpointing(job, cases=((True, 1), (False, 2))):
    results = []
    for reentrant, repeats in cases:
        model, optimizer = job.start(SGD, Checkpointed(reentrant if job.fused else None, repeats))
        job.train(model, optimizer, 3)
        results.append(weights(model))
        if job.fused:
            model.close()
    return {"weights": results}


def two_forwards(job):
    model, optimizer = job.start()
    for _ in range(3):
        optimizer.zero_grad()
        (job.loss(model) + job.loss(model)).backward()
        optimizer.step()
    return {"weights": weights(model)}


def gan(job):
    generator, generator_optimizer = job.start(AdamW, nn.Linear(4, 8))
    critic, critic_optimizer = job.start(find_unused_parameters=True)
    for step in range(4):
        fake = generator(job.randn(5, 4))
        critic_optimizer.zero_grad()
        critic(job.randn(5, 8)).square().mean().backward()
        (critic(fake.detach()) - 1).square().mean().backward()
        critic_optimizer.step()
        critic.requires_grad_(step % 2 == 0)  # both styles
        generator_optimizer.zero_grad()
        scorer = critic if job.fused else critic.module  # DDP cannot take a frozen pass
        scorer(fake).square().mean().backward()
        generator_optimizer.step()
        critic.requires_grad_(True)
    return {"weights": [weights(generator), weights(critic)]}


def batch_norm(job):
    net = nn.Sequential(nn.Linear(8, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 3))
    net.register_buffer("mask", torch.rand(300_001) > 0.5)  # several exchanges, and an odd size
    model, optimizer = job.start(SGD, net)
    job.train(model, optimizer, 4)
    with torch.no_grad():
        output = model.eval()(job.randn(5, 8))
    return {"weights": model.state_dict(), "output": output}


def rank_0_evaluates(job):
    model, optimizer = job.start(SGD, nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3)))
    scores = []
    for _ in range(3):
        job.train(model, optimizer, 1)
        if job.rank == 0:
            with torch.inference_mode():
                scorer = model if job.fused else model.module  # DDP would hang
                scores.append(job.loss(scorer.eval()).item())
            model.train()
    return {"weights": weights(model), "scores": scores}


def moving_average(job):
    model, optimizer = job.start()
    job.train(model, optimizer, 1)
    average = torch.optim.swa_utils.AveragedModel(model if job.fused else model.module)
    for _ in range(3):
        job.train(model, optimizer, 1)
        average.update_parameters(model)
    with torch.no_grad():
        output = average(torch.ones(8, device=job.device))
    return {"weights": [p.detach().cpu() for p in average.parameters()], "output": output}


def weights_loaded_and_edited(job):
    model, optimizer = job.start()
    start = copy.deepcopy(model.state_dict())
    job.train(model, optimizer, 2)
    model.load_state_dict(start)
    job.train(model, optimizer, 2)
    for p in model.parameters():
        p.data.clamp_(-0.1, 0.1)
    job.train(model, optimizer, 2)
    vector = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(vector * 2, model.parameters())
    job.train(model, optimizer, 2)
    if job.rank == 0:  # swapped out and back, as for evaluating an average
        for p in model.parameters():
            backup, p.data = p.data.clone(), torch.zeros_like(p)
            p.data = backup
    job.train(model, optimizer, 2)
    return {"weights": weights(model)}


def swapped_data(job):
    model, optimizer = job.start()
    seen = []
    for step in range(4):
        job.train(model, optimizer, 1)
        backups = [p.data for p in model.parameters()]
        for p in model.parameters():
            p.data = p.data * 0.9
        seen.append(job.loss(model).detach())
        if step % 2:
            job.train(model, optimizer, 1)
        for p, backup in zip(model.parameters(), backups, strict=True):
            p.data = backup
    return {"weights": weights(model), "seen": seen}


def aliases_follow_the_weights(job):
    net = job.mlp()
    optimizer = SGD(net[0].parameters(), lr=0.05)
    early = net.state_dict()
    model = job.wrap(net, optimizer)
    job.train(model, optimizer, 2)
    seen = [copy.deepcopy(early)]
    del early
    job.train(model, optimizer, 1)
    late = net.state_dict()
    optimizer.add_param_group({"params": net[2].parameters()})
    job.train(model, optimizer, 2)
    seen.append(copy.deepcopy(late))
    model.zero_grad()
    if job.rank == 0:  # as putting it on a multiprocessing queue does
        net.share_memory()
    job.train(model, optimizer, 2)
    return {"weights": weights(model), "seen": [*seen, late]}


class Counting(nn.Module):
    """Its buffers change what it computes, as a mixture of experts' load counts do."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 3)
        self.register_buffer("counts", torch.zeros(8))
        self.register_buffer("shift", torch.zeros(8))

    def forward(self, inputs):
        self.counts += (inputs > 0).sum(0)
        return self.layer(inputs + self.shift + self.counts / 100)


def buffers_that_the_script_changes(job):
    model, optimizer = job.start(SGD, Counting())
    for step in range(4):
        optimizer.zero_grad()
        (job.loss(model) + job.loss(model)).backward()
        dist.all_reduce(model.module.counts.div_(job.world_size))
        optimizer.step()
        if job.rank == 0 and step < 3:
            model.module.shift += 0.1
    with torch.no_grad():
        return {"weights": weights(model), "output": job.loss(model)}


def compiled(job):
    results = []
    for order in ("inside", "outside"):
        net = Checkpointed(None).to(job.device)
        optimizer = SGD(net.parameters(), lr=0.05, momentum=0.9)
        graphs = []

        def backend(graph, inputs, graphs=graphs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        if job.fused and order == "inside":
            net = torch.compile(net, backend=backend)
        model = job.wrap(net, optimizer)
        if job.fused and order == "outside":
            model = torch.compile(model, backend=backend)
        job.train(model, optimizer, 3)
        model(job.randn(2, 8)).sum().backward()  # compiles again, with gradients in place
        optimizer.step()
        assert bool(graphs) == job.fused
        results.append([p.detach().cpu().clone() for p in model.parameters()])
        torch._dynamo.reset()
    return {"weights": results}


IDIOMS = [
    unused_parameters,
    unused_while_accumulating,
    checkpointing,
    two_forwards,
    gan,
    batch_norm,
    rank_0_evaluates,
    moving_average,
    weights_loaded_and_edited,
    swapped_data,
    aliases_follow_the_weights,
    buffers_that_the_script_changes,
    compiled,
]


@settings()
@pytest.mark.parametrize("script", IDIOMS)
def test_as_under_ddp(setting, script):
    compare_each(IDIOMS, setting, script)


@settings()
def test_unused_parameters_while_updating_in_backward(setting):
    compare(unused_parameters, setting, world_size=3, overlap="update")


def second_gradient_is_refused(job):
    with pytest.raises(fastdp.FastdpError, match=r"'block\.(weight|bias)'.*overlap=\"none\""):
        checkpointing(job, [(True, 2)])


@settings()
def test_a_shared_weight_under_reentrant_checkpointing(setting):
    compare(checkpointing, setting, [(True, 2)], overlap="none")
    run_fused(second_gradient_is_refused, setting, bucket_cap_mb=1e-6, overlap="reduce")


def averaged_by_hand(job, net):
    """The reference for what DDP itself gets wrong."""
    if not job.fused:
        for p in net.parameters():
            if p.grad is not None:
                dist.all_reduce(p.grad.div_(job.world_size))


def wrap_or_broadcast(job, net, optimizer):
    if job.fused:
        return job.wrap(net, optimizer)
    for p in net.parameters():
        dist.broadcast(p.data, 0)
    return net


def freeze_unfreeze_and_grow(job):
    net = job.mlp()
    net[:3].requires_grad_(False)
    optimizer = AdamW([*net[2].parameters(), *net[4].parameters()], lr=0.01)
    model = wrap_or_broadcast(job, net, optimizer)

    def train(between=lambda: None):
        job.train(model, optimizer, 2, lambda: (averaged_by_hand(job, net), between()))

    def add_group():
        if len(optimizer.param_groups) == 1:
            optimizer.add_param_group({"params": net[0].parameters(), "amsgrad": True})

    train()
    net[2].requires_grad_(True)
    train()
    net[4].requires_grad_(False)
    train()
    net.requires_grad_(True)
    train(add_group)  # with gradients waiting
    train()
    return {"weights": weights(net), "state": saved_state(optimizer)}


def converted_after_wrapping(job):
    net = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 4, 2), nn.Flatten()).to(job.device)
    optimizer = SGD(net.parameters(), lr=0.05, momentum=0.9)
    model = wrap_or_broadcast(job, net, optimizer)
    for convert in (
        lambda: None,
        lambda: net.to(memory_format=torch.channels_last),
        lambda: net.double().float(),
        lambda: setattr(net[1].weight, "data", net[1].weight.data.transpose(2, 3)),
    ):
        convert()
        job.train(model, optimizer, 2, lambda: averaged_by_hand(job, net))
    return {"weights": weights(net)}


def replaced_after_wrapping(job):
    net = job.mlp()
    model = wrap_or_broadcast(job, net, None)
    for _ in range(2):
        optimizer = SGD(net.parameters(), lr=0.05, momentum=0.9)
        job.train(model, optimizer, 2, lambda: averaged_by_hand(job, net))
        del optimizer
        gc.collect()
        net.load_state_dict({k: v * 0.9 for k, v in net.state_dict().items()}, assign=True)
    return {"weights": weights(net)}


def two_backward_passes_through_one_graph(job):
    net = job.mlp()
    optimizer = SGD(net.parameters(), lr=0.05, momentum=0.9)
    model = wrap_or_broadcast(job, net, optimizer)
    loss = job.loss(model)
    loss.backward(retain_graph=True)
    loss.backward()
    averaged_by_hand(job, net)
    optimizer.step()
    return {"weights": weights(net)}


WRONG_UNDER_DDP = [
    freeze_unfreeze_and_grow,
    converted_after_wrapping,
    replaced_after_wrapping,
    two_backward_passes_through_one_graph,
]


@settings()
@pytest.mark.parametrize("script", WRONG_UNDER_DDP)
def test_trains_correctly_where_ddp_does_not(setting, script):
    compare_each(WRONG_UNDER_DDP, setting, script)


def unwrapped_module_is_refused(job):
    model, optimizer = job.start()
    before = weights(model)
    with pytest.raises(fastdp.FastdpError, match=r"not averaged.*Call the wrapper"):
        job.train(model.module, optimizer, 1)
    assert_close(weights(model), before, tolerance=0)


@settings(lambda setting: setting.shard)
@pytest.mark.parametrize("overlap", [None, "update"])
def test_shards_of_gradients_that_were_not_averaged_are_never_mixed(setting, overlap):
    run_fused(unwrapped_module_is_refused, setting, overlap=overlap)


def master_follows_an_edit(job):
    net = nn.Linear(8, 40, bias=False).to(job.device, torch.bfloat16)
    optimizer = SGD(net.parameters(), lr=1e-4)
    model = job.wrap(net, optimizer)
    job.train(model, optimizer, 3)
    before = saved_state(optimizer)[0]["master"].clone()
    assert not torch.equal(before.cpu(), net.weight.detach().float().cpu())
    net.weight.data[::2] = 0.5
    optimizer.param_groups[0]["lr"] = 0
    job.train(model, optimizer, 1)
    before[::2] = 0.5
    assert_close(saved_state(optimizer)[0]["master"], before, tolerance=0)


@settings()
def test_masters_follow_edited_weights_and_only_those(setting):
    run_fused(master_follows_an_edit, setting, master_weights=True)


def ignored_parameters(job):
    net = job.mlp()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["4.bias"])
    outside = nn.Parameter(torch.ones((), device=job.device))
    optimizer = AdamW([*net.parameters(), outside], lr=0.01)
    model = job.wrap(net, optimizer)
    for _ in range(3):
        optimizer.zero_grad()
        (job.loss(model) * outside).backward()
        optimizer.step()
    shared = weights(model)
    return {"own": [shared.pop("4.bias"), outside.detach()], "weights": shared}


@settings()
def test_parameters_that_ddp_leaves_local_stay_local(setting):
    compare(ignored_parameters, setting)


def wrapper_looks_like_ddp(job):
    model, optimizer = job.start()
    assert isinstance(model, DistributedDataParallel)
    assert list(model.state_dict()) == [f"module.{key}" for key in model.module.state_dict()]
    loss = job.loss(model)
    job.train(model, optimizer, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, list(model.parameters()))

    stored = io.BytesIO()
    torch.save(model, stored)
    loaded = torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    assert_close(weights(loaded), weights(model), tolerance=0)
    model.close()
    with pytest.raises(fastdp.FastdpError, match="wrapper is closed"):
        job.loss(model).backward()


@settings()
def test_the_wrapper_looks_like_ddp(setting):
    run_fused(wrapper_looks_like_ddp, setting)


def in_pairs(rank, world_size, setting):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    results = []
    for fused in (False, True):
        job = Job(rank, 2, setting, fused, {"process_group": groups[rank % 2]})
        model, optimizer = job.start(process_group=groups[rank % 2])
        job.train(model, optimizer, 3)
        results.append((weights(model), saved_state(optimizer)))
    assert_close(*results)


@settings(lambda setting: setting.shard)
def test_subgroups(setting):
    run(in_pairs, 4, setting, device=setting.device)


def replans(job):
    def arenas():
        return Path("/proc/self/maps").read_text().count("memfd:fastdp")

    gc.disable()
    net = job.mlp()
    first, *others = net.parameters()
    optimizer = AdamW([first])
    for parameter in others:
        parameter.requires_grad_(False)
    model, counts = job.wrap(net, optimizer), set()
    for parameter in others:
        optimizer.add_param_group({"params": [parameter.requires_grad_()]})
        job.train(model, optimizer, 2)
        counts.add(arenas())
    model.close()
    assert len(counts) == 1 and arenas() == 0


@settings(lambda setting: (setting.device, setting.transport) == ("cpu", "peer"))
def test_old_plans_free_their_memory_at_once(setting):
    run_fused(replans, setting)


def buffers_left_alone(job):
    model, optimizer = job.start(SGD, nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 3)))
    job.train(model, optimizer, 1)
    return model.module[0].running_mean


def test_buffer_sync_can_be_turned_off():
    assert not torch.equal(*run_fused(buffers_left_alone, SETTINGS[0], forward_sync_buffers=False))
