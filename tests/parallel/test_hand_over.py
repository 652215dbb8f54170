"""What the engine cannot do, torch's reducer does, and the update stays fused."""

import contextlib
import logging

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook, powerSGD_hook
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.optim import SGD

import fastdp
from tests.cuda.simulation import SIMULATED
from tests.twins import compare_each, settings, weights


@contextlib.contextmanager
def handed_over(job, reason):
    records, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("fastdp").addHandler(handler)
    yield
    logging.getLogger("fastdp").removeHandler(handler)
    said = [reason in record for record in records if "torch's reducer" in record]
    assert said == [True] * (job.fused and job.rank == 0), records


def ended(job, model, fused_steps):
    if job.fused:
        assert (model.stats()["transport"], model.stats()["fused_steps"]) == ("torch", fused_steps)
    return {"weights": weights(model)}


def wrap(job, net, **ddp_options):
    return (fastdp.fuse if job.fused else TorchDDP)(net.to(job.device), **ddp_options)


def halve(_, bucket):
    future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return future.then(lambda done: done.value()[0] / 4)


def a_hook_of_ones_own_in_mid_run(job):
    model, optimizer = job.start()
    job.train(model, optimizer, 2)
    with handed_over(job, "the comm hook halve"):
        model.register_comm_hook(None, halve)
        job.train(model, optimizer, 2)
    return ended(job, model, 4)


def a_hook_between_forward_and_backward(job):
    model, optimizer = job.start()
    loss = job.loss(model)
    with handed_over(job, "the comm hook halve"):
        model.register_comm_hook(None, halve)
    loss.backward()
    optimizer.step()
    job.train(model, optimizer, 2)
    return ended(job, model, 3)


def power_sgd(job):
    model = wrap(job, job.mlp())
    state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2, min_compression_rate=1)
    with handed_over(job, "powerSGD_hook"):
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    job.train(model, SGD(model.parameters(), lr=0.05), 4)
    return ended(job, model, 4)


def post_local_sgd(job):
    model, optimizer = job.start()
    alone = [dist.new_group([rank]) for rank in range(job.world_size)][job.rank]
    state = post_localSGD_hook.PostLocalSGDState(None, alone, start_localSGD_iter=2)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    job.train(model, optimizer, 4)
    return {"weights": [], "own": ended(job, model, 4)}


class Mixed(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.layer, self.other = nn.Linear(8, 3), nn.Parameter(torch.randn(3, dtype=dtype))

    def forward(self, inputs):
        return (self.layer(inputs) * self.other).abs().float()


def wide_weights(job):
    results = []
    for dtype in (torch.float64, torch.complex64):
        with handed_over(job, str(dtype)):
            model = wrap(job, Mixed(dtype))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            model(job.randn(5, 8)).mean().backward()
            optimizer.step()
        results.append(ended(job, model, 3))
    return {"weights": results}


def sparse_gradients(job):
    with handed_over(job, "sparse gradients"):
        model = wrap(job, nn.Sequential(nn.Embedding(9, 8, sparse=True), nn.Linear(8, 3)))
    optimizer = SGD(model.parameters(), lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        model(job.randn(5, 9).argmax(1)).square().mean().backward()
        optimizer.step()
    return ended(job, model, 3)


def a_private_member_of_the_reducer(job):
    model, optimizer = job.start()
    job.train(model, optimizer, 1)
    with handed_over(job, "reducer._get_zeros_like_grad_buckets"):
        assert model.reducer._get_zeros_like_grad_buckets()
    job.train(model, optimizer, 2)
    return ended(job, model, 3)


def a_hook_for_the_buffers(job):
    def total(_, buffers):
        dist.all_reduce(buffers["1.running_mean"])

    model, optimizer = job.start(model=nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3)))
    with handed_over(job, "a hook for its buffers"):
        model._register_buffer_comm_hook(None, total)
        job.train(model, optimizer, 3)
    return ended(job, model, 3) | {"mean": model.module[1].running_mean}


def optimizers_in_backward(job):
    net = job.mlp()
    _apply_optimizer_in_backward(SGD, net.parameters(), {"lr": 0.1})
    with handed_over(job, "optimizers in backward"):
        model = wrap(job, net)
    for _ in range(3 if job.device.type == "cuda" else 0):  # torch's hook needs a stream
        job.loss(model).backward()
    return {"weights": weights(model)}


def a_delayed_allreduce(job):
    net = job.mlp()
    delayed = [(f"0.{name}", p) for name, p in net[0].named_parameters()]
    with handed_over(job, "delay_all_reduce_named_params"):
        model = wrap(
            job,
            net,
            device_ids=[job.device] if job.device.type == "cuda" else None,  # where torch sums them
            delay_all_reduce_named_params=delayed,
            param_to_hook_all_reduce=net[4].weight,
        )
    job.loss(model).backward()
    return {"weights": net[2].weight.grad}


def compiled_autograd(job):
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        with handed_over(job, "python_reducer"):
            model, optimizer = job.start()
        for _ in range(2):
            optimizer.zero_grad()
            loss = job.loss(model)
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                loss.backward()
            optimizer.step()
    return ended(job, model, 2)


def uneven_inputs_afterwards(job):
    model, optimizer = job.start()
    model.register_comm_hook(None, halve)
    with model.join():
        job.train(model, optimizer, 2 + job.rank)
    return ended(job, model, 2 + job.rank)


SCRIPTS = [
    a_hook_of_ones_own_in_mid_run,
    a_hook_between_forward_and_backward,
    power_sgd,
    post_local_sgd,
    wide_weights,
    sparse_gradients,
    a_private_member_of_the_reducer,
    a_hook_for_the_buffers,
    optimizers_in_backward,
    a_delayed_allreduce,
    uneven_inputs_afterwards,
    compiled_autograd,
]
DENSE_SCRIPTS = [script for script in SCRIPTS if script is not sparse_gradients]


@settings(lambda setting: not setting.shard and setting.transport in ("gloo", "nccl"))
@pytest.mark.parametrize("script", SCRIPTS)
def test_as_under_ddp(setting, script):
    scripts = DENSE_SCRIPTS if SIMULATED and setting.device == "cuda" else SCRIPTS
    if script not in scripts:
        pytest.skip("needs a real GPU: the simulation lacks sparse tensors")
    compare_each(scripts, setting, script)
