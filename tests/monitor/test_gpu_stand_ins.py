"""The timing and the samplers of a GPU, against stand-ins."""

import pytest
import torch

from fastdp.monitor import diagnosis, recorder, records
from fastdp.monitor.nvml import GpuSampler
from fastdp.monitor.run import runs_in
from fastdp.monitor.timeline import GpuTimeline
from fastdp.parallel.wrapper import coordinator_of
from tests.gpu_mocks import Cuda, mock_nvml
from tests.monitor import loops


def queue_step(gpu, timeline, **seconds):
    for part, work in seconds.items():
        timeline.switch(part)
        gpu.queued += work
    timeline.switch("other")
    timeline.end_step()


def test_an_interval_is_read_only_after_the_gpu_has_passed_it(monkeypatch):
    gpu, splits = Cuda(monkeypatch), []
    timeline = GpuTimeline(torch.device("cuda", 0))
    for waiting in (1, 1, 5):
        queue_step(gpu, timeline, forward=2, backward=4, waiting=waiting, update=0.5)
    timeline.cut(splits.append)
    gpu.done = gpu.queued - 0.1
    queue_step(gpu, timeline, forward=2)
    assert not splits
    gpu.done = gpu.queued
    queue_step(gpu, timeline, forward=2)
    spent = {part: seconds for part, seconds in splits[0].parts.items() if seconds}
    assert spent == {"forward": 6, "backward": 12, "communication": 3, "waiting": 4, "update": 1.5}
    assert splits[0].launch_bound == 0


def test_events_are_reused_and_a_hung_gpu_does_not_hang_close(monkeypatch):
    gpu, splits = Cuda(monkeypatch), []
    timeline = GpuTimeline(torch.device("cuda", 0))
    for _ in range(100):
        gpu.done = gpu.queued
        queue_step(gpu, timeline, forward=1, backward=1)
    assert gpu.events < 10
    timeline.cut(splits.append)
    timeline.close(0.01)
    assert not splits


def test_sampler(monkeypatch):
    sessions = mock_nvml(monkeypatch)
    whole, partial, unknown = samplers = [GpuSampler(f"GPU-{name}") for name in "abc"]
    for sampler in (whole, whole, partial, unknown):
        sampler.sample()
    assert whole.take() == {"utilization": pytest.approx(0.4), "power_watts": 250}
    assert partial.take() == {"utilization": 0.9, "power_watts": None}
    assert whole.take() == unknown.take() == {"utilization": None, "power_watts": None}
    for sampler in samplers:
        sampler.close()
    assert not sessions


@pytest.mark.parametrize(
    "keeps_up, utilization, bottleneck",
    [(True, 0.2, "host"), (True, None, "host"), (True, 0.95, "compute"), (False, 0.2, "compute")],
)
def test_a_gpu_that_waits_for_launches_is_host_bound(
    monkeypatch, tmp_path, keeps_up, utilization, bottleneck
):
    gpu = Cuda(monkeypatch)

    class Reading:
        def take(self):
            return {"utilization": utilization, "power_watts": 80.0}

    def launch(part):
        gpu.queued += 0.005
        gpu.done = gpu.queued - (0 if keeps_up else 0.001)
        return 0

    loops.train(0, 1, tmp_path, steps=1)
    start = records.read(tmp_path)[0] | {"device": "cuda:0", "seq": -1}
    memory = {"allocated_bytes": {"all": {"peak": 123}}}
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda device: memory)
    monkeypatch.setattr(recorder, "Timeline", lambda engine: GpuTimeline(torch.device("cuda", 0)))
    model, optimizer = loops.fused(loops.Model(launch))
    seen, head = [start], {"run": start["run"], "rank": 0}
    watching = recorder.Recorder(coordinator_of(model), model.module, head, seen.append, Reading())
    for _ in range(20):
        loops.step(model, optimizer)
    gpu.done = gpu.queued
    watching.close(1)

    assert seen[-1]["gpu"]["peak_memory_bytes"] == 123
    found = diagnosis.diagnose(runs_in(seen)[0])
    assert found["bottleneck"] == bottleneck
    assert found["step_seconds"] == pytest.approx(0.01)
    if bottleneck == "host":
        assert "GPU waits for Python" in found["summary"]
    if bottleneck == "host" and utilization:
        assert found["max_speedup"] == pytest.approx(5)
        assert "GPU utilisation is 20%, drawing 80 W." in found["evidence"]
