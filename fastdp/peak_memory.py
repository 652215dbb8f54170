"""The most memory that this process has held."""

import re
from pathlib import Path

import torch


def peak_bytes(device: torch.device) -> int:
    """On a GPU, that of torch's tensors. On CPUs, the resident set, with Python and torch in it."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # getrusage would count the program that this process ran before exec.
    found = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
    assert found, "Linux reports it"
    return int(found[1]) << 10
