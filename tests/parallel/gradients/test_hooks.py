"""When buckets leave, and backward passes that are out of the ordinary."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastdp
from fastdp.parallel.wrapper import coordinator_of
from tests.twins import SETTINGS, assert_close, compare_each, run_fused, settings, weights


class Detector(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs), 2 * inputs


def one_rank_reaches_no_parameter(job):
    model, optimizer = job.start(model=Detector(8, 3), find_unused_parameters=True)
    for step in range(4):
        optimizer.zero_grad()
        boxes, features = model(job.randn(5, 8).requires_grad_())
        (features if step == job.rank else boxes).square().mean().backward()
        optimizer.step()
    return {"weights": weights(model)}


class Extra(nn.Module):
    """`extra` is defined last, and so lies in the bucket that would leave first."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(*(nn.Linear(8, 8) for _ in range(16)))
        self.extra = nn.Linear(8, 8)

    def forward(self, inputs, use="never", reentrant=False):
        hidden = self.body(self.extra(inputs) if use == "first" else inputs)
        if use == "last" and reentrant:
            return checkpoint(self.extra, hidden, use_reentrant=True)
        return self.extra(hidden) if use == "last" else hidden


def used_at_last_inside_a_checkpoint(job):
    model, optimizer = job.start(model=Extra(), find_unused_parameters=True)
    for use in ("last", "last", "never", "never", "last"):
        job.train(model, optimizer, 1, use=use, reentrant=job.fused)
    return {"weights": weights(model)}


SCRIPTS = [one_rank_reaches_no_parameter, used_at_last_inside_a_checkpoint]


@settings()
@pytest.mark.parametrize("script", SCRIPTS)
def test_an_unusual_backward_pass_trains_as_under_ddp(setting, script):
    compare_each(SCRIPTS, setting, script)


def buckets_sent_before_the_first_layer(job, uses):
    model, optimizer = job.start(model=Extra())
    sent, engine = [], coordinator_of(model).plan.engine
    model.module.body[0].weight.register_hook(lambda _: sent.append(engine.buckets_sent))
    for use in uses:
        job.train(model, optimizer, 1, use=use)
    buckets = model.stats()["buckets"]
    model.close()
    return sent[-1], buckets


def overlap_survives(job):
    job.options["overlap"] = "reduce"
    for uses in (["never"] * 2, ["first"] * 2, ["last"] * 3 + ["never"] * 2):
        sent, buckets = buckets_sent_before_the_first_layer(job, uses)
        assert buckets >= 4 and sent >= buckets - 2, (uses, sent, buckets)


@settings()
def test_an_unused_or_late_parameter_holds_back_no_other_bucket(setting):
    run_fused(overlap_survives, setting)


def resumes_with_the_same_bits(job):
    batches = job.randn(4, 5, 8)

    def train(net, steps):
        model = job.wrap(net, optimizer := torch.optim.SGD(net.parameters(), lr=0.1))
        for inputs in steps:
            optimizer.zero_grad()
            model(inputs, "first").square().mean().backward()
            optimizer.step()
        return model.close()

    net = Extra().to(job.device)
    resumed = train(train(copy.deepcopy(net), batches[:3]), batches[3:])
    assert_close(weights(resumed), weights(train(net, batches)), tolerance=0)


@settings(lambda setting: setting.transport != "peer")
def test_the_learnt_order_changes_no_bit(setting):
    run_fused(resumes_with_the_same_bits, setting, world_size=3)


def under_compiled_autograd(job):
    model, _ = job.start()
    loss = job.loss(model)
    compiled = torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"))
    with pytest.raises(fastdp.FastdpError, match="compiled autograd"), compiled:
        loss.backward()
    other = nn.Linear(4, 1)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda x: other(x).sum().backward(), backend="eager")(torch.ones(4))
    assert torch.equal(other.weight.grad, torch.ones(1, 4))


def test_compiled_autograd_is_refused_for_fused_models_only():
    run_fused(under_compiled_autograd, SETTINGS[0])
