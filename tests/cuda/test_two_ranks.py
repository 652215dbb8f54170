"""What only a GPU has: a host that runs ahead, and NCCL. The other tests take the device as well.

The `cuda_core` tests here are a short tour of the whole CUDA path.
"""

import copy
import io
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fastdp
from tests.cuda.simulation import (
    SIMULATED,
    blocking_calls,
    claiming_to_capture,
    configure,
    needs_hardware,
    needs_simulation,
)
from tests.cuda.toolkit import needs_gpu
from tests.programs import python
from tests.twins import Job, Setting, assert_close, compare, run_fused, saved_state, settings
from tests.twins import weights as weights_of

on_gpus = settings(lambda setting: setting.device == "cuda")


def trains_saves_and_resumes(job):
    """With BatchNorm, clipping, the Prefetcher and each `overlap`."""
    results = {}
    for overlap in ("none", "reduce", "update"):
        job.options["overlap"] = overlap
        layers = nn.Linear(8, 33), nn.BatchNorm1d(33), nn.Tanh(), nn.Linear(33, 3)
        plain = nn.Sequential(*layers)
        spare = copy.deepcopy(plain)

        def train(model, optimizer, clip=overlap != "update"):
            for inputs in fastdp.Prefetcher([job.randn(5, 8).cpu() for _ in range(2)], "cuda"):
                optimizer.zero_grad()
                (model(inputs) - 1).square().mean().backward()
                if clip:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()

        model, optimizer = job.start(model=plain)
        train(model, optimizer)
        results[overlap, "state"] = copy.deepcopy(saved_state(optimizer))
        torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
        file.seek(0)
        model, optimizer = job.start(model=spare)
        for target, saved in zip((model, optimizer), torch.load(file), strict=True):
            target.load_state_dict(saved)
        train(model, optimizer)
        results[overlap] = results["weights"] = weights_of(model)
    return results


@pytest.mark.cuda_core
@on_gpus
def test_each_overlap_trains_saves_and_resumes_as_ddp_does(setting):
    compare(trains_saves_and_resumes, setting)


def steps_behind_a_busy_gpu(job):
    model, optimizer = job.start()
    inputs = job.randn(5, 8)

    def step():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        if job.options["overlap"] != "update":
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    for _ in range(3):
        step()
    torch.cuda.synchronize()
    if SIMULATED:  # where torch's own operators wait for their stream, so count the other waits
        before = blocking_calls()
        step()
        return blocking_calls() > before
    torch.cuda._sleep(4_000_000_000)  # cycles: seconds, where queuing a step takes milliseconds
    asleep = torch.cuda.Event()
    asleep.record()
    torch.cuda.set_sync_debug_mode("error")
    step()
    torch.cuda.set_sync_debug_mode("default")
    waited = asleep.query()
    job.notice_errors(model)
    return waited


@pytest.mark.cuda_core
@on_gpus
@pytest.mark.parametrize("overlap", [None, "update"])
def test_a_steady_step_never_waits_for_the_gpu(setting, overlap):
    assert run_fused(steps_behind_a_busy_gpu, setting, overlap=overlap) == [False, False]


def beside_the_scripts_own_nccl_group(job):
    """As under torchrun, where the set-up also goes through torch's NCCL."""
    nccl = dist.new_group(backend="nccl")
    job.options["process_group"] = nccl
    model, optimizer = job.start(process_group=nccl)
    totals = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = job.loss(model)
        totals.append(loss.detach().clone())
        dist.all_reduce(totals[-1], group=nccl, async_op=True).wait()
        loss.backward()
        optimizer.step()
    return {"weights": weights_of(model), "losses": torch.stack(totals)}


@pytest.mark.cuda_core
@settings(lambda s: s.device == "cuda" and s.shard == (s.transport == "peer"))
def test_a_script_with_its_own_nccl_group(setting):
    compare(beside_the_scripts_own_nccl_group, setting)


def with_sync_batch_norm(job):
    """Its collectives run inside backward. One rank with both batches is the reference."""
    torch.manual_seed(0)
    layers = nn.Linear(8, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.RMSNorm(6)
    whole, batches = nn.Sequential(*layers), torch.randn(3, 2, 5, 8)
    nccl = dist.new_group(backend="nccl")
    ours = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole), nccl).cuda()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (whole, ours)]
    fused = job.wrap(ours, optimizers[1])
    for batch in batches:
        for outputs in (whole(batch.flatten(0, 1)), fused(batch[job.rank].cuda())):
            (outputs - 1).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(ours.state_dict(), whole.state_dict())


@on_gpus
def test_sync_batch_norm_equals_batch_norm_over_all_ranks_data(setting):
    run_fused(with_sync_batch_norm, setting)


def with_loss_scaling(job):
    model, optimizer = job.start()
    scaler = torch.amp.GradScaler(init_scale=2.0**19)  # so the first steps overflow
    for _ in range(7):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            logits = model(job.randn(5, 8))
            loss = -logits.log_softmax(1)[:, 0].mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert 2**12 < scaler.get_scale() < 2**19
    return {"weights": weights_of(model), "scale": scaler.get_scale()}


@on_gpus
def test_fp16_autocast_skips_the_steps_that_ddp_skips(setting):
    compare(with_loss_scaling, setting)


def graphed(job, model):
    return torch.cuda.make_graphed_callables(model, (job.randn(5, 8),))


def with_a_graphed_model(job):
    model, optimizer = job.start(model=graphed(job, job.mlp()))
    job.train(model, optimizer, 4)
    return {"weights": weights_of(model)}


@needs_gpu
@needs_hardware("CUDA graphs")
@pytest.mark.cuda_core
def test_a_model_that_was_graphed_before_fuse_trains_as_under_ddp():
    compare(with_a_graphed_model, Setting("cuda", "nccl", False))


def captures_its_step(job):
    job.options["process_group"] = nccl = dist.new_group(backend="nccl")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        model, optimizer = job.start(process_group=nccl)
        job.train(model, optimizer, 11)  # as many as DDP needs
        inputs, graph = job.randn(5, 8), None if SIMULATED else torch.cuda.CUDAGraph()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream) if graph else claiming_to_capture():
            model(inputs).square().mean().backward()
            optimizer.step()
        for _ in range(3 if graph else 0):
            graph.replay()
        if job.fused:
            stats = model.stats()
            assert (stats["transport"], stats["steps"], stats["fused_steps"]) == ("torch", 12, 11)
        return {"weights": weights_of(model)}


@pytest.mark.cuda_core
@settings(lambda setting: setting.transport == "nccl" and not setting.shard)
def test_a_captured_step_is_left_to_torchs_reducer_and_update(setting):
    compare(captures_its_step, setting)


def keeps_old_gradients(job):
    model, optimizer = job.start()
    kept = []
    job.train(model, optimizer, 3, lambda: kept.append([p.grad for p in model.parameters()]))
    return {"weights": weights_of(model), "kept": kept}


@needs_gpu
def test_gradients_that_a_script_keeps_stay_whole():
    compare(keeps_old_gradients, Setting("cuda", "nccl", False))


SPAWNED = """
import os, torch, fastdp

def train(rank, size):
    torch.manual_seed(rank)
    model = torch.nn.Linear(4, 2).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    start = torch.Generator().manual_seed(0)
    first = torch.nn.init.kaiming_uniform_(torch.empty(2, 4), a=5**0.5, generator=start)
    model = fastdp.fuse(model, optimizer)
    model(torch.full((4,), float(rank)).cuda()).sum().backward()
    optimizer.step()
    assert model.stats()["transport"] == "nccl"
    torch.testing.assert_close(model.module.weight.cpu(), first - 0.5)

shared = torch.cuda.device_count() == 1
if __name__ == "__main__":
    fastdp.spawn(train, devices=[0, 0 if shared else 1])
elif shared:
    os.environ["NCCL_HOSTID"] = str(os.getpid())  # NCCL allows one rank per host and GPU
"""


@needs_gpu
@pytest.mark.cuda_core
def test_spawned_ranks_start_from_rank_0s_weights_and_average(tmp_path):
    (script := tmp_path / "train.py").write_text(SPAWNED)
    python(script, NCCL_SOCKET_IFNAME="lo")


def with_broken_ipc(job):
    configure(gpu_with_dead_ipc=1)
    with pytest.raises(AssertionError):  # a test that asks for "peer" does not pass on "nccl"
        job.start()
    model = job.mlp()
    fused = fastdp.fuse(model, torch.optim.SGD(model.parameters()), transport="peer")
    return fused.stats()["transport"]


@needs_simulation
def test_peer_falls_back_to_nccl_if_ipc_does_not_work():
    assert run_fused(with_broken_ipc, Setting("cuda", "peer", True)) == ["nccl", "nccl"]


def with_a_variable(job, name):
    os.environ[name] = "many"
    with pytest.raises(fastdp.FastdpError, match=f"{name} is 'many'. Set it to a whole number"):
        job.start()
    os.environ[name] = "1"
    results = []
    for fused in (False, True):
        twin = Job(job.rank, job.world_size, job.setting, fused)
        model, optimizer = twin.start()
        twin.train(model, optimizer, 2)
        results.append(weights_of(model))
    assert_close(*results)


@needs_gpu
def test_the_kind_of_communicator_changes_no_result_and_is_checked():
    run_fused(with_a_variable, Setting("cuda", "nccl", True), "FASTDP_NCCL_NONBLOCKING")
