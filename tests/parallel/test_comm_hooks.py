"""torch's stock comm hooks, against DDP with the same hook."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import fastdp
from tests.twins import SETTINGS, assert_close, compare, run_fused, saved_state, settings, weights

HOOKS = {
    torch.float32: default_hooks.allreduce_hook,
    torch.bfloat16: default_hooks.bf16_compress_hook,
    torch.float16: default_hooks.fp16_compress_hook,
}


class Weighted(nn.Module):
    """Its gradients are its inputs, so rounding is all that can differ."""

    def __init__(self):
        super().__init__()
        sizes = 1, 77, 1000, 70_001
        self.weights = nn.ParameterList(torch.randn(size) for size in sizes)

    def forward(self, inputs):
        return sum((w * x).sum() for w, x in zip(self.weights, inputs, strict=True))


def exact_in(dtype, job, model):
    """Gradients that round to small multiples of 1/8, whose sums need no rounding in any order."""
    whole = [(4 * job.randn(len(w))).round().clamp(-8, 8) for w in model.module.weights]
    return [x / 8 * (1 + torch.finfo(dtype).eps / 8) for x in whole]


def trains_with_each_hook(job, clips):
    results = {"weights": {}}
    for dtype, hook in HOOKS.items():
        model, optimizer = job.start(model=Weighted())
        if job.fused and dtype == torch.float16:
            model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        else:
            model.register_comm_hook(None, hook)
        for step in range(4):
            optimizer.zero_grad()
            model(exact_in(dtype, job, model)).backward()
            if step == 2 and clips:
                # This adds to a compressed average. Where the two cancel, no rounding would remove
                # the excess of `exact_in`, so it has none.
                model([x.to(dtype).float() for x in exact_in(dtype, job, model)]).backward()
            if step == 1 and clips:
                results[f"grads {dtype}"] = [p.grad.clone() for p in model.parameters()]
            if step == 3 and clips:
                results[f"norm {dtype}"] = nn.utils.clip_grad_norm_(model.parameters(), 50) / 1e3
            optimizer.step()
        results["weights"][str(dtype)] = weights(model)
        results[f"state {dtype}"] = saved_state(optimizer)
    return results


@settings()
def test_each_hook_gives_what_it_gives_under_ddp(setting):
    compare(trains_with_each_hook, setting, True)


@settings(lambda setting: setting.shard)
@pytest.mark.parametrize("overlap", ["update", "forward"])
def test_hooks_work_with_the_other_schedules(setting, overlap):
    compare(trains_with_each_hook, setting, False, world_size=4, overlap=overlap)


def compresses_only_fp32(job):
    net = Weighted().to(job.device)
    net.weights[1] = nn.Parameter(net.weights[1].detach().half())
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    model = job.wrap(net, optimizer)
    inputs = [torch.full_like(w, 1 + 2**-9) for w in net.weights]  # exact in fp16, not in bf16
    model(inputs).backward()
    optimizer.step()
    before = copy.deepcopy(saved_state(optimizer))
    bytes_before = model.stats()["bucket_bytes"]
    model.register_comm_hook(dist.group.WORLD, default_hooks.bf16_compress_hook)
    if job.setting.transport != "peer" and not job.setting.shard:  # the rest only stage chunks
        assert model.stats()["bucket_bytes"] < 0.55 * bytes_before
    assert_close(saved_state(optimizer), before, tolerance=0)
    optimizer.zero_grad()
    model(inputs).backward()
    assert [w.grad.unique().item() for w in net.weights] == [1, 1 + 2**-9, 1, 1]

    optimizer.zero_grad()
    model([x * float("inf" if job.rank else 1) for x in inputs]).backward()
    assert all(w.grad.isinf().all() for w in net.weights)  # as a GradScaler must find it


@settings()
def test_a_hook_may_come_late_and_leaves_16_bit_gradients_alone(setting):
    run_fused(compresses_only_fp32, setting)


def assigns_after_unscaling(job):
    """Unscaled, these gradients are too small for fp16."""
    model = job.wrap(Weighted().to(job.device), None)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0**26)
    scaler = torch.amp.GradScaler(job.device.type, init_scale=2.0**30)
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(model(exact_in(torch.float16, job, model)) * 2.0**-30).backward()
        scaler.unscale_(optimizer)
        edited = model.module.weights[1]
        edited.grad = edited.grad.clamp(min=0)
        scaler.step(optimizer)
        scaler.update()
    return {"weights": weights(model)}


@settings()
def test_an_assigned_gradient_rounds_nothing_again(setting):
    compare(assigns_after_unscaling, setting)


def is_refused(job):
    alone = [dist.new_group([rank]) for rank in range(2)][job.rank]
    model, optimizer = job.start()
    wrapped = default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook)
    for state, hook, problem in [
        (None, powerSGD_hook.powerSGD_hook, "the comm hook powerSGD_hook"),
        (None, wrapped, "the comm hook fp16_compress_wrapper"),
        (alone, default_hooks.bf16_compress_hook, "the comm hook bf16_compress_hook"),
    ]:
        with pytest.raises(fastdp.FastdpError, match=problem):
            model.register_comm_hook(state, hook)
    job.train(model, optimizer, 1)
    with pytest.raises(fastdp.FastdpError, match="cast to bf16"):
        averaged = fastdp.fuse(job.mlp(), averaging=fastdp.Averaging())
        averaged.register_comm_hook(None, default_hooks.bf16_compress_hook)
    with pytest.raises(fastdp.FastdpError, match="rank 0 has compress='fp16' where rank 1"):
        model.register_comm_hook(None, HOOKS[[torch.float16, torch.bfloat16][job.rank]])


def test_other_hooks_and_groups_are_refused_under_sharding():
    run_fused(is_refused, SETTINGS[0])
