"""Measures time on the device that does the work."""

import time

import torch

Mark = float | torch.cuda.Event


def mark(device: torch.device) -> Mark:
    """Now; on a GPU, the moment when the work queued so far is done."""
    if device.type != "cuda":
        return time.perf_counter()
    return gpu_mark(torch.cuda.current_stream(device))


def gpu_mark(stream: torch.cuda.Stream, spare: torch.cuda.Event | None = None) -> torch.cuda.Event:
    """Records a timing event on the stream. `spare` is an earlier one to use again."""
    event = torch.cuda.Event(enable_timing=True) if spare is None else spare
    event.record(stream)
    return event


def milliseconds(start: Mark, end: Mark) -> float:
    """On a GPU, this waits for `end`."""
    if isinstance(start, float) and isinstance(end, float):
        return (end - start) * 1000
    assert not isinstance(start, float) and not isinstance(end, float), "marks of one device"
    end.synchronize()
    return float(start.elapsed_time(end))
