"""The ranges that profilers see."""

import collections
import contextlib

import pytest
import torch

from fastdp.parallel import tracing
from tests.twins import run_fused, settings


def ranges_in_two_steps(job):
    job.options["bucket_cap_mb"] = 0.0001
    model, optimizer = job.start()
    job.train(model, optimizer, 2)
    buckets = [f"bucket {number}" for number in range(model.stats()["buckets"])]
    names = ["forward", *buckets, "reduce", "update", *["gather"] * job.setting.shard]
    expected = {f"fastdp.{name}": 2 for name in names}
    assert len(buckets) > 1

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        job.train(model, optimizer, 2)
    assert {e.key: e.count for e in profile.key_averages() if "fastdp" in e.key} == expected

    pushed = collections.Counter()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.cuda.nvtx.range", lambda n: contextlib.nullcontext(pushed.update([n])))
        patch.setattr(tracing, "_UNDER_NSIGHT", True)
        job.train(model, optimizer, 2)
    assert pushed == expected

    with pytest.MonkeyPatch.context() as patch:  # nothing is left of it
        for name in ("_recorded", "_begin_bucket"):
            patch.setattr(tracing, name, None)
        patch.setattr(tracing, "span", lambda name: pushed.update([name]) or tracing._NOTHING)
        job.train(model, optimizer, 1)
    assert all(pushed[f"fastdp.{name}"] == 2 for name in ("forward", *buckets))


@settings(lambda setting: setting.transport != "gloo")
def test_each_part_of_a_step_has_a_range_while_something_records(setting):
    run_fused(ranges_in_two_steps, setting)
