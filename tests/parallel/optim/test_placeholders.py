"""An entry of `optimizer.state` that the script keeps, moves or puts back is one dict."""

import copy
import functools

import pytest
from torch.optim import SGD, AdamW, NAdam

from tests.twins import compare_all, saved_state, settings, weights


def put_back(kind, job):
    model, optimizer = job.start(kind)
    job.train(model, optimizer, 2)
    for p in model.parameters():
        entry = optimizer.state[p]
        entry["exp_avg"].zero_()
        optimizer.state[p] = entry
    job.train(model, optimizer, 2)
    return {"weights": weights(model), "kept": entry["exp_avg"].clone()}


def set_aside(kind, job):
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


def kept_across_a_load(kind, job):
    model, optimizer = job.start(kind)
    job.train(model, optimizer, 1)
    saved = copy.deepcopy(optimizer.state_dict())
    job.train(model, optimizer, 2)
    kept = optimizer.state[next(model.parameters())]
    optimizer.load_state_dict(saved)
    job.train(model, optimizer, 1)
    return {"weights": weights(model), "kept": kept["exp_avg"]}


def handed_to_another_optimizer(kind, job):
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


@settings()
@pytest.mark.parametrize("kind", [AdamW, NAdam])
def test_as_under_ddp(setting, kind):
    kept = put_back, set_aside, kept_across_a_load, handed_to_another_optimizer
    scripts = [functools.partial(script, kind) for script in kept]
    if kind is AdamW:
        compare_all([*scripts, no_state_is_read_by_one_rank], setting)
    else:
        compare_all(
            [*scripts, owners_step_without_gradients], setting, shard=setting.shard and "all"
        )
