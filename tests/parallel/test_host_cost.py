"""What a steady step costs the host: lines of our Python, and launches of NCCL."""

import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fastdp
from tests.cuda.simulation import nccl_launches, needs_simulation
from tests.twins import run_fused, settings

PACKAGE = str(Path(fastdp.__file__).parent)


def stepper(job, model, optimizer, clips):
    def clip():
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    job.train(model, optimizer, 5, clip)
    return lambda: job.train(model, optimizer, 1, clip)


def lines_run_by(step):
    lines = []

    def trace(frame, event, _):
        if frame.f_code.co_filename.startswith(PACKAGE):
            lines.extend([frame.f_lineno] * (event == "line"))
            return trace
        return None

    threading.settrace(trace)
    sys.settrace(trace)
    step()
    sys.settrace(None)
    return len(lines)


def lines_for_each_tensor(job):
    job.options["bucket_cap_mb"] = 25
    found = {}
    for overlap, clips in [("reduce", False), ("reduce", True), ("update", False)]:
        job.options["overlap"], counts = overlap, []
        for depth in (2, 7):
            layers = [m for _ in range(depth) for m in (nn.Linear(8, 8), nn.BatchNorm1d(8))]
            model, optimizer = job.start(torch.optim.AdamW, nn.Sequential(*layers))
            counts.append(lines_run_by(stepper(job, model, optimizer, clips)))
            model.close()
        found[overlap, clips] = (counts[1] - counts[0]) / 20
    return found


@settings(lambda setting: setting.device == "cpu")
def test_no_python_of_ours_runs_for_each_tensor(setting):
    for found in run_fused(lines_for_each_tensor, setting):
        assert max(found.values()) < 1, found  # a longer wait for the other rank adds a few lines


def launches_in_a_step(job):
    def net(with_buffers):
        norm = nn.BatchNorm1d(64) if with_buffers else nn.Identity()
        return nn.Sequential(nn.Linear(8, 64), norm, nn.Linear(64, 64), nn.Linear(64, 3))

    def count(model, optimizer, clips):
        step = stepper(job, model, optimizer, clips)
        before = nccl_launches()
        step()
        step()
        return (nccl_launches() - before) / 2

    group = dist.new_group(backend="nccl")
    for cap_mb, overlap, clips, with_buffers in [
        (25, "reduce", False, False),
        (0.001, "reduce", True, False),
        (0.001, "reduce", False, True),
        (0.001, "update", False, False),
    ]:
        ddp = DistributedDataParallel(
            net(with_buffers).to(job.device), process_group=group, bucket_cap_mb=cap_mb
        )
        theirs = count(ddp, torch.optim.SGD(ddp.parameters()), clips)
        job.options |= {"bucket_cap_mb": cap_mb, "overlap": overlap}
        model, optimizer = job.start(model=net(with_buffers))
        ours, buckets = count(model, optimizer, clips), model.stats()["buckets"]
        # The step's header, a gather for each bucket, and the norms.
        sharding = 1 + buckets + clips if job.setting.shard else 0
        assert ours == buckets + with_buffers + sharding <= theirs + sharding, (
            (cap_mb, overlap, clips, with_buffers),
            (ours, theirs, buckets),
        )
        if not (job.setting.shard or with_buffers):  # DDP broadcasts each dtype by itself
            assert ours == theirs
        model.close()


@needs_simulation
@pytest.mark.cuda_core
@settings(lambda setting: setting.transport == "nccl")
def test_no_more_launches_than_ddp_unless_sharded(setting):
    run_fused(launches_in_a_step, setting)


def out_of_step_in_a_steady_run(job):
    """By now the header leaves in one launch with the first bucket."""
    model, optimizer = job.start()
    job.train(model, optimizer, 5)
    optimizer.step()  # unforeseen, on every rank
    job.train(model, optimizer, 5)
    with pytest.raises(fastdp.FastdpError, match=r"rank 0 is in optimizer.step\(\) while rank 1"):
        optimizer.step() if job.rank == 0 else job.loss(model).backward()
        job.notice_errors(model)


@settings(lambda setting: setting.shard)
def test_ranks_still_pair_up_when_one_breaks_the_pattern(setting):
    run_fused(out_of_step_in_a_steady_run, setting)
