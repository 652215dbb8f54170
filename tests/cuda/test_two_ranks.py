"""What only a GPU has: a host that runs ahead. The rest of the suite takes the device as well."""

import pytest
import torch

from tests.twins import run_fused, settings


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
    torch.cuda._sleep(4_000_000_000)  # cycles: seconds, where queuing a step takes milliseconds
    asleep = torch.cuda.Event()
    asleep.record()
    torch.cuda.set_sync_debug_mode("error")
    step()
    torch.cuda.set_sync_debug_mode("default")
    waited = asleep.query()
    job.notice_errors(model)
    return waited


@settings(lambda setting: setting.device == "cuda")
@pytest.mark.parametrize("overlap", ["reduce", "update"])
def test_a_steady_step_never_waits_for_the_gpu(setting, overlap):
    assert run_fused(steps_behind_a_busy_gpu, setting, overlap=overlap) == [False, False]
