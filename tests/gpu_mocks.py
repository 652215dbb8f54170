"""Stand-ins for torch.cuda's streams and for NVML, for the Python code that drives them."""

import contextlib
import threading
from types import SimpleNamespace

import pynvml
import torch


class Cuda:
    """One GPU whose work is done only when a test says so. It has no `synchronize` of any kind."""

    def __init__(self, monkeypatch):
        self.calls = []
        self.queued = self.done = 0.0  # seconds of work
        self.events = 0
        self._thread = threading.local()
        gpu = self

        class Event:
            def __init__(self, enable_timing=False):
                gpu.events += 1

            def record(self, stream):
                self.stream, self.at = stream, gpu.queued

            def query(self):
                return self.at <= gpu.done

            def elapsed_time(self, end):
                assert self.query() and end.query(), "CUDA refuses an event that has not passed"
                return 1000 * (end.at - self.at)

        class Stream:
            def __init__(self, device=None, name="copy"):
                self.name = name

            def query(self):
                return gpu.queued <= gpu.done

            def record_event(self):
                (event := Event()).record(self)
                gpu.calls.append(f"record on {self.name}")
                return event

            def wait_event(self, event):
                gpu.calls.append(f"{self.name} waits for {event.stream.name}")

            def wait_stream(self, other):
                gpu.calls.append(f"{self.name} follows {other.name}")

        self._default = Stream(name="main")
        replaced = {
            "Event": Event,
            "Stream": Stream,
            "stream": self._using,
            "current_stream": self.current,
            "device_count": lambda: 2,
            "current_device": lambda: 1,
            "set_device": lambda device: self.calls.append(f"use {device}"),
            "is_current_stream_capturing": lambda: False,
        }
        for name, value in replaced.items():
            monkeypatch.setattr(torch.cuda, name, value)

    def current(self, device=None):
        return getattr(self._thread, "stream", self._default)

    @contextlib.contextmanager
    def _using(self, stream):
        self._thread.stream = stream
        yield
        del self._thread.stream


def mock_nvml(monkeypatch, driver_cuda=13000, capability=(9, 0), **replaced):
    """Two GPUs, of which the second has no power sensor. Returns the list of open sessions."""
    sessions = []

    def by_uuid(uuid):
        if uuid not in ("GPU-a", "GPU-b"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    def power(handle):
        if handle == "GPU-b":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return 250_000

    busy = iter([30, 50, 90])
    functions = {
        "nvmlInit": lambda: sessions.append(1),
        "nvmlShutdown": sessions.pop,
        "nvmlSystemGetDriverVersion": lambda: "535.104.05",
        "nvmlSystemGetCudaDriverVersion": lambda: driver_cuda,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": ["GPU-a", "GPU-b"].__getitem__,
        "nvmlDeviceGetHandleByUUID": by_uuid,
        "nvmlDeviceGetName": lambda handle: "NVIDIA H100",
        "nvmlDeviceGetMemoryInfo": lambda handle: pynvml.c_nvmlMemory_t(total=80 << 30),
        "nvmlDeviceGetCudaComputeCapability": lambda handle: capability,
        "nvmlDeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=next(busy)),
        "nvmlDeviceGetPowerUsage": power,
    }
    for name, function in (functions | replaced).items():
        monkeypatch.setattr(pynvml, name, function)
    return sessions
