"""A sharded model that is closed or dropped leaves no memory, thread or descriptor."""

import gc
import os
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.optim import AdamW, NAdam

from fastdp.parallel.wrapper import coordinator_of
from tests.parallel.peers.test_peers import eventually
from tests.parallel.sharding.helpers import fused_only
from tests.twins import compare_each, settings


def threads_and_descriptors():
    gc.collect()
    return [len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd")]


def leaves_nothing(job, closes):
    job.options = {"shard": "all", "overlap": "forward"}
    eventually(lambda: "fastdp-peers" not in [thread.name for thread in threading.enumerate()])
    before, hooks = threads_and_descriptors(), len(nn.modules.module._global_forward_pre_hooks)
    references, kept = [], []
    for kind in (AdamW, NAdam, AdamW):
        model, optimizer = job.start(kind)
        job.train(model, optimizer, 2)
        weight, state = next(model.parameters()), coordinator_of(model).state
        references += map(weakref.ref, [weight, coordinator_of(model), *state.pieces.values()])
        if closes:
            kept += weight.grad, optimizer.state[weight]["exp_avg"]
            model.close()
        del model, optimizer, weight, state

    def has_all_gone():
        is_small = all(
            now <= then for now, then in zip(threads_and_descriptors(), before, strict=True)
        )
        return is_small and not any(reference() is not None for reference in references)

    eventually(has_all_gone)
    assert len(nn.modules.module._global_forward_pre_hooks) == hooks
    assert all(torch.isfinite(tensor).all() for tensor in kept)


@fused_only
def dropped_with_its_weights_on_their_way(job):
    leaves_nothing(job, closes=False)


@fused_only
def closed_while_the_script_keeps_a_gradient_and_state(job):
    leaves_nothing(job, closes=True)


SCRIPTS = [
    dropped_with_its_weights_on_their_way,
    closed_while_the_script_keeps_a_gradient_and_state,
]


@settings(lambda setting: setting.shard and setting.device == "cpu")
@pytest.mark.parametrize("script", SCRIPTS)
def test_nothing_is_left(setting, script):
    compare_each(SCRIPTS, setting, script)
