"""Measures time on the device that does the work."""

import time

import torch

Mark = float | torch.cuda.Event


def mark(device: torch.device) -> Mark:
    """Now; on a GPU, the moment when the work queued so far is done."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def milliseconds(start: Mark, end: Mark) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return (end - start) * 1000
    assert not isinstance(start, float) and not isinstance(end, float), "marks of one device"
    end.synchronize()
    return float(start.elapsed_time(end))
