"""Sharded optimizer state: real dicts of tensors that are always current."""

import copy
import dataclasses
import os
import signal
import sys
import time
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import AdamW, NAdam
from torch.utils._pytree import tree_leaves, tree_map_only

from fastdp import FastdpError
from fastdp.parallel.sharding import state as sharded_state
from tests.parallel.sharding.helpers import fetches, fused_only, sharded
from tests.parallel.update.exact import cloned_state
from tests.parallel.update.test_saving import loaded, stored
from tests.twins import assert_close, compare_each, settings, weights


def start(job, model=None):
    """Under shard="all", with an optimizer that is split by tensor."""
    kind = NAdam if job.setting.shard == "all" else AdamW
    return job.start(kind, model)


def arrays_of(optimizer):
    entries = optimizer.state_dict()["state"].items()
    return {f"{i}.{key}": tensor for i, entry in entries for key, tensor in entry.items()}


def a_kept_state_dict_follows_training(job):
    model, optimizer = start(job)
    job.train(model, optimizer, 1)
    kept = optimizer.state_dict()
    row = kept["state"][0]["exp_avg"].detach()[2]
    job.train(model, optimizer, 2)
    return {"weights": weights(model), "kept": loaded(stored(kept))["state"], "row": row.clone()}


def walking_it_resets_it(job):
    def reset(item):
        if isinstance(item, dict):
            for each in item.values():
                reset(each)
        elif isinstance(item, torch.Tensor) and item.dim():
            item.zero_()

    model, optimizer = start(job)
    job.train(model, optimizer, 2)
    assert {type(entry) for entry in optimizer.state.values()} == {dict}
    reset(optimizer.state)
    job.train(model, optimizer, 2)
    torch._foreach_mul_([t for t in tree_leaves(optimizer.state_dict()["state"]) if t.dim()], 0.5)
    job.train(model, optimizer, 1)
    for entry in optimizer.state.values():
        entry.update(tree_map_only(torch.Tensor, lambda t: t * 2 if t.dim() else t, entry))
    job.train(model, optimizer, 1)
    return {"weights": weights(model), "state": cloned_state(optimizer)}


def one_rank_saves_with_every_saver(job):
    model, optimizer = start(job)
    saved = []
    for _ in range(2):
        job.train(model, optimizer, 1)
        if job.rank == 1:
            arrays = arrays_of(optimizer)
            saved += [
                loaded(stored(arrays)),
                copy.deepcopy(arrays),
                safetensors.torch.load(safetensors.torch.save(arrays)),
            ]
    assert {type(tensor) for tensor in tree_leaves(saved)} <= {torch.Tensor}
    return {"weights": weights(model), "saved": saved}


def what_was_loaded_follows_training(job):
    """As under torch, so a checkpoint that the script keeps costs no memory."""
    model, optimizer = start(job)
    job.train(model, optimizer, 1)
    checkpoint = copy.deepcopy(optimizer.state_dict())
    optimizer.load_state_dict(checkpoint)
    job.train(model, optimizer, 1)
    checkpoint["state"][0]["exp_avg"].mul_(3)
    job.train(model, optimizer, 1)
    return {"weights": weights(model), "kept": copy.deepcopy(checkpoint["state"])}


def a_kept_tensor_follows_through_join(job):
    model, optimizer = start(job)
    job.train(model, optimizer, 1)
    kept = optimizer.state_dict()["state"][0]["exp_avg"]
    with model.join():
        job.train(model, optimizer, 1 + (job.rank == 2))
    if not job.fused:  # DDP leaves the state of the ranks that ran out behind
        for tensor in arrays_of(optimizer).values():
            dist.broadcast(tensor, 2)
    job.train(model, optimizer, 2)
    return {"weights": weights(model), "kept": kept.clone() if job.rank == 2 else 0}


def loaded_and_closed_before_a_step(job):
    model, optimizer = start(job)
    job.train(model, optimizer, 1)
    in_a_file = tree_map_only(torch.Tensor, lambda t: t.cpu().double(), optimizer.state_dict())
    for entry in in_a_file["state"].values():
        entry["step"] = entry["step"].float()
    optimizer = type(optimizer)(model.parameters())
    optimizer.load_state_dict(in_a_file)
    if job.fused:
        model.close()
    optimizer.step()
    return {"weights": weights(model), "state": cloned_state(optimizer)}


@fused_only
def only_a_rank_that_writes_gathers_and_in_few_round_trips(job):
    model, optimizer = start(job, nn.Sequential(*(nn.Linear(8, 8) for _ in range(30))))
    job.train(model, optimizer, 1)
    for order in (list, reversed):
        with fetches() as sizes:
            arrays = arrays_of(optimizer)
            if job.rank == 0:
                stored(list(order(arrays.values())))
        assert len(sizes) == (job.rank == 0)
        assert sum(sizes) <= sum(tensor.nbytes for tensor in arrays.values())


@fused_only
def a_new_plan_moves_shards_a_few_at_a_time(job):
    net = nn.Sequential(nn.Linear(8, 64), *(nn.Linear(64, 64) for _ in range(8)))
    net[-1].requires_grad_(False)
    job.options = job.options | {"bucket_cap_mb": 25}
    model, optimizer = start(job, net)
    job.train(model, optimizer, 2)
    kept, before = arrays_of(optimizer), copy.deepcopy(arrays_of(optimizer))
    whole = sum(tensor.nbytes for tensor in before.values())
    optimizer.zero_grad()
    net[-1].requires_grad_(True)
    with fetches() as sizes, mock.patch.object(sharded_state, "_BATCH_BYTES", whole // 8):
        job.loss(model)
    assert sum(sizes) <= model.stats()["sharded_state_bytes"] < whole / 2
    assert max(sizes, default=0) <= whole // 8
    dist.all_reduce(moved := torch.tensor(sum(sizes)))
    assert moved > 0
    assert_close(copy.deepcopy(kept), before, 0)


@fused_only
def a_write_that_differs_by_rank_is_refused(job):
    model, optimizer = start(job)
    job.train(model, optimizer, 1)
    with pytest.raises(FastdpError, match="rank 1"):
        arrays_of(optimizer)["0.exp_avg"].fill_(job.rank)


@fused_only
def ranks_that_load_different_files_are_refused(job):
    model, optimizer = start(job)
    job.train(model, optimizer, 1)
    checkpoint = copy.deepcopy(optimizer.state_dict())
    checkpoint["state"][2]["exp_avg"] += job.rank
    optimizer.load_state_dict(checkpoint)
    with pytest.raises(FastdpError, match="loaded or edited differs"):
        job.train(model, optimizer, 1)
        job.notice_errors(model)


@fused_only
def what_is_loaded_never_goes_to_the_device_whole(job):
    model, optimizer = start(job)
    job.train(model, optimizer, 1)
    checkpoint = loaded(stored(optimizer.state_dict()))
    optimizer = type(optimizer)(model.parameters())
    optimizer.load_state_dict(checkpoint)
    assert arrays_of(optimizer)["0.exp_avg"] is checkpoint["state"][0]["exp_avg"]
    assert checkpoint["state"][0]["exp_avg"].is_cpu
    job.train(model, optimizer, 1)
    assert arrays_of(optimizer)["0.exp_avg"].device == job.device


@fused_only
def a_write_through_its_address_is_refused(job):
    model, optimizer = start(job)
    job.train(model, optimizer, 1)
    torch.from_dlpack(arrays_of(optimizer)["0.exp_avg"]).zero_()
    with pytest.raises(FastdpError, match="written to that copy"):
        job.train(model, optimizer, 1)


@fused_only
def a_forked_child_has_a_snapshot_and_no_state(job):
    if job.device.type == "cuda":  # which a child cannot use at all
        return
    model, optimizer = start(job)
    job.train(model, optimizer, 1)
    before, kept, (reader, writer) = weights(model), arrays_of(optimizer), os.pipe()
    if not (child := os.fork()):
        status = 1
        try:
            os.read(reader, 1)
            assert_close(dict(model.module.state_dict()), before, 0)
            for use in (optimizer.state_dict, kept["0.exp_avg"].sum, kept["0.exp_avg"].zero_):
                with pytest.raises(FastdpError, match="forked process"):
                    use()
            with pytest.raises(FastdpError, match="forked process"):
                next(model.parameters()).grad.clamp_(0, 0)
            for parameter in model.parameters():
                parameter.data.zero_()
            status = 0
        finally:
            os._exit(status)
    job.train(model, optimizer, 1)
    after = weights(model), cloned_state(optimizer)
    os.write(writer, b"1")
    assert os.waitpid(child, 0)[1] == 0
    assert_close((weights(model), cloned_state(optimizer)), after, 0)
    job.train(model, optimizer, 1)


class Summed(nn.Module):
    """Every element of every gradient is 1."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(300) for _ in range(3))

    def forward(self):
        return sum(part.sum() for part in self.parts)


@fused_only
def a_save_at_any_moment_of_a_step_is_whole_or_refused(job):
    net = Summed().to(job.device)
    optimizer = (NAdam if job.setting.shard == "all" else AdamW)(net.parameters(), betas=(0.5, 0.5))
    model, outcomes, visited = job.wrap(net, optimizer), [], set()

    def save(*_):
        try:
            state = copy.deepcopy(optimizer.state_dict()["state"])
        except FastdpError as error:
            assert "step" in str(error)
            return outcomes.append("refused")
        (steps,) = {int(entry["step"]) for entry in state.values()}
        assert all((entry["exp_avg"] == 1 - 0.5**steps).all() for entry in state.values())
        outcomes.append(steps)

    def at_each_call(frame, event, _):
        is_ours = event in ("call", "return") and "/sharding/" in frame.f_code.co_filename
        if is_ours and (frame.f_code, event) not in visited:
            visited.add((frame.f_code, event))
            save()

    def step(around=int):
        optimizer.zero_grad()
        model().backward()
        around()
        optimizer.step()
        sys.setprofile(None)

    step()
    step(lambda: job.rank == 0 and sys.setprofile(at_each_call))
    assert job.rank or {1, "refused", 2} == set(outcomes)
    earlier = signal.signal(signal.SIGALRM, save)  # while rank 0 waits for the others
    step(lambda: time.sleep(0.2) if job.rank else signal.setitimer(signal.ITIMER_REAL, 0.1))
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, earlier)
    step()
    save()
    assert outcomes[-1] == 4


@fused_only
def nothing_is_saved_after_an_interrupted_update(job):
    job.options = job.options | {"overlap": "update"}
    model, optimizer = job.start(AdamW, nn.Sequential(*(nn.Linear(8, 8) for _ in range(16))))
    job.train(model, optimizer, 3)
    model.module[0].weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job.train(model, optimizer, 1)
    for owner in (model, model.module, optimizer):
        with pytest.raises(FastdpError, match="interrupted"):
            owner.state_dict()
    dist.barrier()


SCRIPTS = [
    a_kept_state_dict_follows_training,
    walking_it_resets_it,
    one_rank_saves_with_every_saver,
    what_was_loaded_follows_training,
    a_kept_tensor_follows_through_join,
    loaded_and_closed_before_a_step,
    only_a_rank_that_writes_gathers_and_in_few_round_trips,
    a_new_plan_moves_shards_a_few_at_a_time,
    a_forked_child_has_a_snapshot_and_no_state,
    a_save_at_any_moment_of_a_step_is_whole_or_refused,
    what_is_loaded_never_goes_to_the_device_whole,
    ranks_that_load_different_files_are_refused,
    a_write_through_its_address_is_refused,
    a_write_that_differs_by_rank_is_refused,
]
OF_THE_KERNEL = [*SCRIPTS, nothing_is_saved_after_an_interrupted_update]


@sharded
@pytest.mark.parametrize("script", OF_THE_KERNEL)
def test_state_that_is_sharded_by_element(setting, script):
    compare_each(OF_THE_KERNEL, setting, script, world_size=3)


@settings(lambda setting: setting.shard and setting.transport != "gloo")
@pytest.mark.parametrize("script", SCRIPTS)
def test_state_that_is_split_by_tensor(setting, script):
    compare_each(SCRIPTS, dataclasses.replace(setting, shard="all"), script, world_size=3)
