"""Checkpoints: what is written, by whom, and where it loads."""

import copy
import gc
import io
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import AdamW

from fastdp.parallel.peers.gloo import GlooCommunicator
from tests.twins import (
    assert_close,
    compare,
    run_fused,
    saved_state,
    settings,
    weights,
)


def stored(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def loaded(data):
    return torch.load(io.BytesIO(data), weights_only=True)


def same_batches(model, optimizer, steps):
    """Every rank gets the same data, so the result does not depend on how many there are."""
    first = next(model.parameters())
    for step in steps:
        optimizer.zero_grad()
        inputs = torch.randn(5, 8, generator=torch.Generator().manual_seed(step)).to(first)
        model(inputs).square().mean().backward()
        optimizer.step()


def continue_from(job, checkpoint, steps, load_first=False, dtype=torch.float32):
    net = job.mlp().to(dtype)
    optimizer = AdamW(net.parameters(), lr=0.01, amsgrad=True)
    model = job.wrap(net, optimizer) if not load_first else net
    if checkpoint:
        net.load_state_dict(loaded(checkpoint)["model"])
        optimizer.load_state_dict(loaded(checkpoint)["optimizer"])
    model = job.wrap(net, optimizer) if load_first else model
    same_batches(model, optimizer, steps)
    optimizer.consolidate_state_dict()
    return stored({"model": net.state_dict(), "optimizer": optimizer.state_dict()})


def plain_run(checkpoint, steps):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 17), nn.Tanh(), nn.Linear(17, 3))
    optimizer = AdamW(net.parameters(), lr=0.01, amsgrad=True)
    if checkpoint:
        parts = torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)
        net.load_state_dict(parts["model"])
        optimizer.load_state_dict(parts["optimizer"])
    same_batches(net, optimizer, steps)
    return stored({"model": net.state_dict(), "optimizer": optimizer.state_dict()})


@settings()
def test_state_moves_between_torch_and_any_world_size(setting):
    checkpoint = plain_run(None, range(3))
    checkpoint = run_fused(continue_from, setting, checkpoint, range(3, 6), world_size=3)[2]
    checkpoint = run_fused(continue_from, setting, checkpoint, range(6, 9), True, world_size=2)[0]
    actual, expected = (
        loaded(plain_run(checkpoint, range(9, 12))),
        loaded(plain_run(None, range(12))),
    )
    assert actual["optimizer"].pop("param_groups") == expected["optimizer"].pop("param_groups")
    assert_close(actual, expected)


def resumes_in_bf16(job):
    job.options["master_weights"] = True

    def go(checkpoint, steps, load_first=False):
        torch.manual_seed(0)
        return continue_from(job, checkpoint, steps, load_first, torch.bfloat16)

    half_way = go(None, range(4))
    resumed, straight = loaded(go(half_way, range(4, 8))), loaded(go(None, range(8)))
    assert resumed["optimizer"]["state"][0]["master"].dtype == torch.float32
    assert_close(resumed["optimizer"]["state"], straight["optimizer"]["state"], tolerance=0)
    gc.collect()  # while any model is open, a load keeps the masters
    with pytest.warns(UserWarning, match=r"load_state_dict\(\) after fuse"):
        go(half_way, range(4, 5), load_first=True)


@settings()
def test_masters_survive_a_checkpoint(setting):
    run_fused(resumes_in_bf16, setting)


def loads_the_stored_format(job):
    checkpoint = (Path(__file__).parent / "data" / "optimizer_state_v1.pt").read_bytes()
    net = nn.Linear(8, 3).to(job.device, torch.bfloat16)
    optimizer = AdamW(net.parameters())
    model = job.wrap(net, optimizer)
    net.load_state_dict(loaded(checkpoint)["model"])
    optimizer.load_state_dict(loaded(checkpoint)["optimizer"])
    optimizer.param_groups[0] |= {"lr": 0, "betas": (0.5, 0.5)}
    (model(job.randn(8).bfloat16()) * 0).sum().backward()
    optimizer.step()
    expected = loaded(checkpoint)["optimizer"]["state"]
    for entry in expected.values():
        entry["step"] += 1
        entry["exp_avg"] /= 2
        entry["exp_avg_sq"] /= 2
    assert_close(saved_state(optimizer), expected, tolerance=0)


@settings()
def test_state_saved_by_the_first_release_loads_whole(setting):
    run_fused(loads_the_stored_format, setting)


def rank_0_saves_alone(job):
    model, optimizer = job.start(AdamW)
    optimizer.load_state_dict(optimizer.state_dict())  # before any step
    states = []
    for step in range(4):
        job.train(model, optimizer, 1)
        if job.rank == 0:
            time.sleep(0.02)  # the others are in the barrier, or in their next backward pass
            states.append(loaded(stored(optimizer.state_dict()))["state"])
            states.append(copy.deepcopy(optimizer).state_dict()["state"])
        if job.rank == 2:
            states.append(optimizer.state[next(model.parameters())]["exp_avg"].clone())
        if step % 2:
            dist.barrier()
    return {"weights": weights(model), "states": states}


@settings()
def test_one_rank_may_save_alone(setting):
    compare(rank_0_saves_alone, setting, world_size=3)


def saves_while_an_owner_is_still_updating(job):
    if job.fused and job.rank == 1:
        gather = GlooCommunicator.all_gather

        def slowly(self, data):  # holds up the updates of the buckets that come after this one
            gather(self, data)
            time.sleep(0.05)

        GlooCommunicator.all_gather = slowly
    return rank_0_saves_alone(job)


@settings(lambda setting: not setting.lone_reads)
def test_a_save_waits_for_the_updates_that_step_left_pending(setting):
    compare(saves_while_an_owner_is_still_updating, setting, world_size=3, overlap="forward")


def through_distributed_checkpoint(job):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model, optimizer = job.start(AdamW)
    job.train(model, optimizer, 2)
    saved_state(optimizer)
    model_state, optimizer_state = copy.deepcopy(get_state_dict(model, optimizer))
    job.train(model, optimizer, 2)
    saved_state(optimizer)
    lent = copy.deepcopy(optimizer_state)  # torch goes on to update what it loads, in place
    set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=lent)
    job.train(model, optimizer, 2)
    return {"weights": weights(model), "saved": [model_state, optimizer_state["state"]]}


@settings(lambda setting: setting.shard)
def test_distributed_checkpoint_state_dicts(setting):
    compare(through_distributed_checkpoint, setting)


def closes(job):
    net = job.mlp()
    optimizer = AdamW(net.parameters(), lr=0.01, fused=True)
    model = job.wrap(net, optimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    job.train(model, optimizer, 3)
    if job.fused:
        assert model.close() is net and model.close() is net
        assert not hasattr(optimizer, "consolidate_state_dict")
        assert all(type(p.grad) is torch.Tensor for p in net.parameters())
        assert all(p.untyped_storage().resizable() for p in net.parameters())
    optimizer.step()  # torch's own, on the gradients that were left
    scheduler.step()
    same_batches(net, optimizer, range(2))
    if job.fused:
        model = job.wrap(net, optimizer)
        assert model.stats()["shard"] == job.setting.shard
    job.train(model, optimizer, 2)
    return {"weights": weights(net), "state": saved_state(optimizer)}


@settings()
def test_close_gives_back_plain_objects(setting):
    compare(closes, setting)


def writes_weights(job, folder):
    import accelerate.utils
    import safetensors.torch
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    net = GPT2LMHeadModel(config).to(job.device)
    plain_size = len(stored(net.transformer.ln_f.bias))
    optimizer = AdamW(net.parameters())
    model = job.wrap(net, optimizer)
    tokens = torch.arange(8, device=job.device)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    if job.rank != 0:
        return
    assert len(stored(net.transformer.ln_f.bias)) == plain_size
    net.save_pretrained(folder)
    assert_close(GPT2LMHeadModel.from_pretrained(folder).state_dict(), net.state_dict(), 0)
    body = net.transformer
    safetensors.torch.save_model(body, folder / "a.safetensors")
    accelerate.utils.save(body.state_dict(), folder / "b.safetensors", safe_serialization=True)
    for name in "ab":
        found = safetensors.torch.load_file(folder / f"{name}.safetensors")
        assert_close(found, dict(body.state_dict()), 0)


@settings(lambda setting: setting.shard and setting.transport != "gloo")
def test_savers_write_every_tensor_and_only_its_bytes(setting, tmp_path):
    run_fused(writes_weights, setting, tmp_path)
