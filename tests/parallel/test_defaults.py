"""With no option given, scripts that lean on DDP's and torch's details get what they get there."""

import contextlib
import copy
import gc
import io
import os
import signal
import time
import warnings
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.optim import SGD, AdamW, NAdam

import fastdp
from fastdp.parallel.wrapper import coordinator_of
from tests.parallel.test_wrapper import Repeats
from tests.twins import SETTINGS, assert_close, compare_each, run_fused, settings, weights

unsharded = settings(lambda setting: not setting.shard)
ON_CPU = SETTINGS[1]


def assert_fused(job, model, steps):
    assert not job.fused or model.stats()["fused_steps"] == steps


def wrap(job, net, **ddp_options):
    """Unlike Job.wrap, it gives DDP's arguments to both."""
    if not job.fused:
        return TorchDDP(net, **ddp_options)
    return fastdp.fuse(net, transport=job.setting.transport, timeout=60, **ddp_options)


def local_sgd(job):
    model, optimizer = job.start()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with model.no_sync():
            job.train(model, optimizer, 2 + job.rank)
    assert_fused(job, model, 2 + job.rank)
    return {"weights": [], "own": weights(model)}


def steps_after_the_wrapper_is_gone(job):
    model, optimizer = job.start(AdamW)
    job.train(model, optimizer, 2)
    net = model.module
    del model
    job.train(net, optimizer, 1 + job.rank)
    return {"weights": [], "own": weights(net)}


def weights_stay_where_they_are(job):
    net = job.mlp()
    net[2].weight.data = torch.randn(17, 66, device=job.device)[:, ::2]
    net.twin = nn.Parameter(net[0].weight.data[1], requires_grad=False)
    addresses = [p.data_ptr() for p in net.parameters()]
    model, optimizer = job.start(AdamW, net)
    job.train(model, optimizer, 3)
    assert [p.data_ptr() for p in net.parameters()] == addresses
    entries = optimizer.state.values()
    assert {type(entry) for entry in entries} == {dict}
    assert {type(t) for entry in entries for t in entry.values()} == {torch.Tensor}
    return {"weights": weights(model)}


def gradients_as_bucket_views(job):
    kept = []
    for as_view in (True, False):
        model = wrap(job, job.mlp(), gradient_as_bucket_view=as_view)
        optimizer, first = SGD(model.parameters(), lr=0.05), model.module[0].weight
        job.train(model, optimizer, 2)  # DDP makes new buckets after its first pass
        job.train(model, optimizer, 3, lambda first=first: kept.append(first.grad))
        assert first.grad._is_view() == as_view
    return {"weights": weights(model), "kept": kept}


def two_wrappers(job):
    first, optimizer = job.start()
    second = job.wrap(first.module, None)
    for model in (first, second, first):
        job.train(model, optimizer, 2)
    return {"weights": weights(first)}


def nested_wrappers(job):
    inner = job.wrap(nn.Linear(8, 8).to(job.device), None)
    model, optimizer = job.start(model=nn.Sequential(inner, job.mlp()))
    job.train(model, optimizer, 3)
    return {"weights": weights(model)}


def copies_train(job):
    model, optimizer = job.start()
    job.train(model, optimizer, 1)
    torch.save(model, file := io.BytesIO())
    results = []
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        job.train(twin, SGD(twin.parameters(), lr=0.05), 3)
        assert_fused(job, twin, 3)
        results.append(weights(twin))
    return {"weights": results}


def torchs_forward_is_called_by_name(job):
    model, optimizer = job.start()
    for _ in range(2):
        TorchDDP.forward(model, job.randn(5, 8)).square().mean().backward()
        inputs, kwargs = TorchDDP._pre_forward(model, job.randn(5, 8))
        TorchDDP._post_forward(model, model.module(*inputs, **kwargs)).square().mean().backward()
        optimizer.step()
    assert not job.fused or model.stats()["transport"] == job.setting.transport
    return {"weights": weights(model)}


def functional_call(job):
    model, optimizer = job.start()
    for _ in range(3):
        optimizer.zero_grad()
        noisy = {name: p * 1.01 for name, p in model.named_parameters()}
        torch.func.functional_call(model, noisy, job.randn(5, 8)).square().mean().backward()
        optimizer.step()
    return {"weights": weights(model)}


def static_graph_set_later(job):
    net = Repeats(nn.Linear(8, 33), nn.Linear(33, 33), nn.Linear(33, 3))
    model, optimizer = job.start(model=net)
    model._set_static_graph()
    job.train(model, optimizer, 3)
    return {"weights": weights(model)}


def sync_is_triggered_between_backward_passes(job):
    """As Accelerate's trigger_sync_in_backward() does it."""
    model, optimizer = job.start()
    for _ in range(2):
        optimizer.zero_grad()
        with model.no_sync():
            first, second = job.loss(model), job.loss(model)
        first.backward()
        model.reducer.prepare_for_backward([])
        second.backward()
        optimizer.step()
    return {"weights": weights(model)}


def a_sparse_table_outside_the_wrapper(job):
    model, table = job.wrap(job.mlp(), None), nn.Embedding(9, 8, sparse=True).to(job.device)
    groups = [{"params": model.parameters()}, {"params": table.parameters(), "lr": job.rank + 0.1}]
    optimizer = SGD(groups, lr=0.05)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(3):
            optimizer.zero_grad()
            model(table(job.randn(5, 9).argmax(1))).square().mean().backward()
            optimizer.step()
    assert_fused(job, model, 3)
    return {"weights": weights(model), "own": table.weight}


def a_parameter_is_listed_twice(job):
    model = job.wrap(job.mlp(), None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        optimizer = SGD([*model.parameters(), model.module[0].bias], lr=0.05, foreach=False)
    job.train(model, optimizer, 3)
    return {"weights": weights(model)}


def normalised(job):
    net = nn.Sequential(nn.Linear(8, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 3))
    return job.start(model=net)


def rank_0_recalibrates_and_all_evaluate(job):
    model, optimizer = normalised(job)
    seen = []
    for without_gradients in (torch.no_grad, contextlib.nullcontext, torch.inference_mode):
        job.train(model.train(), optimizer, 2)
        for _ in range(2):
            if job.rank == 0:
                model.module[1].running_mean += 1
            with without_gradients():
                seen.append(job.loss(model.eval()).detach().clone())
    job.train(model.train(), optimizer, 1)
    return {"weights": weights(model), "seen": seen, "buffers": list(model.buffers())}


def a_teacher_pass_before_each_training_pass(job):
    model, optimizer = normalised(job)
    for _ in range(3):
        with torch.no_grad():
            job.loss(model)
        job.train(model, optimizer, 1)
    return {"weights": weights(model), "buffers": list(model.buffers())}


def trains_in_eval_mode(job):
    model, optimizer = normalised(job)
    for _ in range(3):
        model.module[1].running_var += 1 + job.rank
        job.train(model.eval(), optimizer, 1)
    return {"weights": weights(model), "buffers": list(model.buffers())}


def a_copy_is_evaluated(job):
    model, optimizer = normalised(job)
    job.train(model, optimizer, 2)
    with torch.no_grad():
        return {"weights": weights(model), "seen": job.loss(copy.deepcopy(model).eval())}


SCRIPTS = [
    local_sgd,
    steps_after_the_wrapper_is_gone,
    weights_stay_where_they_are,
    gradients_as_bucket_views,
    two_wrappers,
    nested_wrappers,
    copies_train,
    torchs_forward_is_called_by_name,
    functional_call,
    static_graph_set_later,
    sync_is_triggered_between_backward_passes,
    a_sparse_table_outside_the_wrapper,
    a_parameter_is_listed_twice,
    rank_0_recalibrates_and_all_evaluate,
    a_teacher_pass_before_each_training_pass,
    trains_in_eval_mode,
    a_copy_is_evaluated,
]


@unsharded
@pytest.mark.parametrize("script", SCRIPTS)
def test_as_under_ddp(setting, script):
    compare_each(SCRIPTS, setting, script)


def saves_at_any_moment(job):
    model, optimizer = job.start(AdamW)
    job.train(model, optimizer, 1)
    saved = []

    def save(*_):
        state = optimizer.state_dict()
        steps = {float(entry["step"]) for entry in state["state"].values()}
        saved.append((len(state["param_groups"][0]["params"]), len(steps)))

    signal.signal(signal.SIGALRM, save)
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002 if job.rank == 0 else 0)
    job.train(model, optimizer, 200)
    signal.setitimer(signal.ITIMER_REAL, 0)
    optimizer.consolidate_state_dict(to=0)
    assert set(saved) == {(6, 1)}


def test_a_signal_handler_can_save():
    run_fused(saves_at_any_moment, ON_CPU)


def forks_and_trains_on(job):
    model, optimizer = job.start(AdamW)
    job.train(model, optimizer, 2)
    expected = copy.deepcopy([model.module.state_dict(), optimizer.state_dict()["state"]])
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        status = 1
        try:
            os.read(reader, 1)
            assert_close([model.module.state_dict(), optimizer.state_dict()["state"]], expected, 0)
            status = 0
        finally:
            os._exit(status)
    job.train(model, optimizer, 3)
    os.write(writer, b"!")
    assert os.waitpid(child, 0)[1] == 0


@settings(lambda setting: setting.device == "cpu" and not setting.shard)
def test_a_forked_child_has_a_snapshot(setting):
    run_fused(forks_and_trains_on, setting)


def leaves_nothing(job):
    def in_use():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    def train_and_drop():
        model, optimizer = normalised(job)
        job.train(model, optimizer, 2)
        return [weakref.ref(each) for each in (model, optimizer, model.module[0].weight)]

    def settled(limit):
        gc.collect()
        dist.barrier()
        deadline = time.monotonic() + 10  # the side channels end in the background
        while any(map(int.__gt__, in_use(), limit)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return in_use()

    before = in_use()
    references = [reference for _ in range(5) for reference in train_and_drop()]
    after = settled(before)
    assert not any(reference() is not None for reference in references)
    assert all(map(int.__le__, after, before)), (before, after)


@settings(lambda setting: setting.device == "cpu")
def test_a_dropped_model_leaves_no_memory_descriptor_or_thread(setting):
    run_fused(leaves_nothing, setting)


def timeouts(job):
    groups = [dist.new_group(timeout=timedelta(minutes=minutes)) for minutes in (1, 180)]
    return [coordinator_of(fastdp.fuse(job.mlp(), process_group=g)).peers.timeout for g in groups]


def test_the_default_timeout_is_the_groups_where_that_is_longer():
    assert run_fused(timeouts, ON_CPU) == [[30 * 60, 180 * 60]] * 2


def narrow(job, kind, **options):
    torch.manual_seed(0)
    net = job.mlp().bfloat16()
    optimizer = kind(net.parameters(), lr=1e-3)
    return fastdp.fuse(net, transport=job.setting.transport, **options), optimizer


def train_on_ones(job, model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        inputs = torch.full((8,), 1.0 + job.rank, device=job.device).bfloat16()
        model(inputs).square().sum().backward()
        optimizer.step()


def resumes_with_masters(job, kind, folder):
    model, optimizer = narrow(job, kind, master_weights=True)
    train_on_ones(job, model, optimizer, 3)
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    dcp.save(
        {"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder / "with"
    )
    train_on_ones(job, model, optimizer, 3)
    expected = weights(model), optimizer.state_dict()["state"]

    def load_with_dcp(model, optimizer, name):
        state = {"optimizer": get_optimizer_state_dict(model, optimizer)}
        dcp.load(state, checkpoint_id=folder / name)
        set_optimizer_state_dict(model, optimizer, state["optimizer"])

    for is_asked, through_dcp in [(False, False), (True, False), (False, True), (True, True)]:
        model, optimizer = narrow(job, kind, master_weights=is_asked)
        if through_dcp:
            load_with_dcp(model, optimizer, "with")
        else:
            optimizer.load_state_dict(copy.deepcopy(saved[1]))
        model.load_state_dict(saved[0])
        train_on_ones(job, model, optimizer, 3)
        assert_close((weights(model), optimizer.state_dict()["state"]), expected, tolerance=0)

    model, optimizer = narrow(job, kind)
    train_on_ones(job, model, optimizer, 2)
    plain = copy.deepcopy(optimizer.state_dict()["state"][0])
    assert "master" not in plain and plain["exp_avg"].dtype == torch.bfloat16
    dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder / "no")
    model, optimizer = narrow(job, kind, master_weights=True)
    load_with_dcp(model, optimizer, "no")
    assert torch.equal(optimizer.state_dict()["state"][0]["exp_avg"], plain["exp_avg"].float())
    train_on_ones(job, model, optimizer, 1)
    assert optimizer.state_dict()["state"][0]["master"].dtype == torch.float32


@settings(lambda setting: not setting.shard and setting.transport == "peer")
@pytest.mark.parametrize("kind", [AdamW, NAdam])
def test_a_checkpoint_decides_whether_there_are_masters(setting, kind, tmp_path):
    run_fused(resumes_with_masters, setting, kind, tmp_path)
