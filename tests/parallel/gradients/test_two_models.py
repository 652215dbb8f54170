"""Models on one group keep their overlap, and send in one order whatever each rank has used."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastdp.parallel.wrapper import coordinator_of
from tests.parallel.gradients.test_hooks import Extra
from tests.twins import compare_each, settings, weights


def chain(job):
    nets = [Extra().to(job.device) for _ in range(2)]
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.05) for net in nets]
    pairs = zip(nets, optimizers, strict=True)
    return [job.wrap(*pair, find_unused_parameters=True) for pair in pairs], optimizers


def step(job, models, optimizers, uses):
    hidden = job.randn(5, 8)
    for model, optimizer, use in zip(models, optimizers, uses, strict=True):
        optimizer.zero_grad()
        hidden = model(hidden, use)
    hidden.square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()


def both_overlap(job):
    models, optimizers = chain(job)
    sent = {}
    for model in models if job.fused else ():
        engine = coordinator_of(model).plan.engine
        first = model.module.body[0].weight
        first.register_hook(lambda _, m=model, e=engine: sent.update({m: e.buckets_sent}))
    for _ in range(3):
        step(job, models, optimizers, ["last", "last"])
    for model, count in sent.items():
        stats = model.stats()
        assert count >= stats["buckets"] - 2 > 1 or stats["overlap"] == "none", (count, stats)
        is_in_shared_memory = str(job.setting) == "cpu-peer-whole"
        assert stats["overlap"] == ("none" if is_in_shared_memory else "reduce")
    return {"weights": [weights(model) for model in models]}


def one_rank_lacks_a_gradient(job):
    """So only the other can let the earlier model's buckets leave during the pass."""
    models, optimizers = chain(job)
    for lacking in (0, 1, None, 0):
        for which in (0, 1):
            uses = ["last", "last"]
            uses[which] = "never" if job.rank == lacking else "last"
            if job.fused:
                step(job, models, optimizers, uses)
            else:  # two DDPs would send in different orders
                by_hand(job, [model.module for model in models], optimizers, uses)
    return {"weights": [weights(model) for model in models]}


def the_first_is_checkpointed_whole(job):
    """Its passes are nested, and so end while one rank still holds buckets of the second's."""
    models, optimizers = chain(job)
    first, second = models if job.fused else (model.module for model in models)

    def checkpointed(hidden, use):
        for _ in range(2):
            hidden = checkpoint(first, hidden.requires_grad_(), use, use_reentrant=True)
        return hidden

    for lacking in (0, 1, None):
        uses = ["last", "never" if job.rank == lacking else "last"]
        (step if job.fused else by_hand)(job, [checkpointed, second], optimizers, uses)
    return {"weights": [weights(model) for model in models]}


def by_hand(job, nets, optimizers, uses):
    def average(optimizer, *_):
        for p in optimizer.param_groups[0]["params"]:
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad / job.world_size
            torch.distributed.all_reduce(p.grad)

    handles = [optimizer.register_step_pre_hook(average) for optimizer in optimizers]
    step(job, nets, optimizers, uses)
    for handle in handles:
        handle.remove()


def two_wrappers_with_views_share_a_layer(job):
    if job.setting.shard:  # which refuses it
        return {"weights": {}}
    job.options = job.options | {"gradient_as_bucket_view": True, "overlap": "reduce"}
    shared = job.mlp()
    optimizer = torch.optim.SGD(shared.parameters(), lr=0.05)
    first = job.wrap(nn.Sequential(shared), None)
    second = job.wrap(nn.Sequential(shared), None) if job.fused else shared
    for _ in range(3):
        optimizer.zero_grad()
        (job.loss(first) + job.loss(second)).backward()
        optimizer.step()
    return {"weights": weights(shared)}


SCRIPTS = [
    both_overlap,
    one_rank_lacks_a_gradient,
    the_first_is_checkpointed_whole,
    two_wrappers_with_views_share_a_layer,
]


@settings()
@pytest.mark.parametrize("script", SCRIPTS)
def test_two_models_in_one_backward_pass(setting, script):
    compare_each(SCRIPTS, setting, script)
