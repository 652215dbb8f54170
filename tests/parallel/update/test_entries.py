"""An entry of `optimizer.state` that the script keeps, moves or puts back is one dict."""

import copy
import functools

import pytest
from torch.optim import SGD, AdamW, NAdam

from tests.twins import compare_each, saved_state, settings, weights


def put_back(job, kind=AdamW):
    model, optimizer = job.start(kind)
    job.train(model, optimizer, 2)
    for p in model.parameters():
        entry = optimizer.state[p]
        entry["exp_avg"].zero_()
        optimizer.state[p] = entry
    job.train(model, optimizer, 2)
    return {"weights": weights(model), "kept": entry["exp_avg"].clone()}


def set_aside(job, kind=AdamW):
    model, optimizer = job.start(kind)
    job.train(model, optimizer, 2)
    old = dict(optimizer.state)
    optimizer.state.clear()
    job.train(model, optimizer, 2)
    optimizer.state.update(old)
    job.train(model, optimizer, 2)
    popped = [optimizer.state.pop(p)["exp_avg"] for p in model.parameters()]
    job.train(model, optimizer, 1)
    return {"weights": weights(model), "popped": popped}


def kept_across_a_load(job, kind=AdamW):
    model, optimizer = job.start(kind)
    job.train(model, optimizer, 1)
    saved = copy.deepcopy(optimizer.state_dict())
    job.train(model, optimizer, 2)
    kept = optimizer.state[next(model.parameters())]
    optimizer.load_state_dict(saved)
    job.train(model, optimizer, 1)
    return {"weights": weights(model), "kept": kept["exp_avg"]}


def handed_to_another_optimizer(job, kind=AdamW):
    model, old = job.start(kind)
    job.train(model, old, 2)
    new = kind(model.parameters(), lr=0.005)
    new.state.update(old.state)
    del old
    job.train(model, new, 2)
    return {"weights": weights(model), "state": saved_state(new)}


def no_state_is_read_by_one_rank(job):
    net = job.mlp()
    optimizer = SGD(net.parameters(), lr=0.1)
    model = job.wrap(net, optimizer)
    for read in (optimizer.state_dict, lambda: [len(optimizer.state[p]) for p in net.parameters()]):
        job.train(model, optimizer, 2)
        if job.rank == 0:
            read()
    job.train(model, optimizer, 1)
    assert not any(optimizer.state_dict()["state"].values())
    return {"weights": weights(model)}


def owners_step_without_gradients(job):
    model, optimizer = job.start(NAdam)
    job.train(model, optimizer, 1)
    optimizer.zero_grad()
    optimizer.step()
    state = copy.deepcopy(optimizer.state_dict()["state"]) if job.rank == 0 else {}
    job.train(model, optimizer, 1)
    return {"weights": weights(model), "state": state}


KEPT = put_back, set_aside, kept_across_a_load, handed_to_another_optimizer
FUSED = [*KEPT, no_state_is_read_by_one_rank]
OWN = [functools.update_wrapper(functools.partial(f, kind=NAdam), f) for f in KEPT]
OWN.append(owners_step_without_gradients)


@settings()
@pytest.mark.parametrize("script", FUSED)
def test_with_the_fused_update(setting, script):
    compare_each(FUSED, setting, script)


@settings()
@pytest.mark.parametrize("script", OWN)
def test_with_an_optimizers_own_step(setting, script):
    compare_each(OWN, setting, script, shard=setting.shard and "all")
