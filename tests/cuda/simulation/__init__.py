"""Reads the simulation's counters and changes its settings, under tests/cuda/simulate.

Both belong to the calling process. simulation.h lists them.
"""

import contextlib
import ctypes
import os

import pytest
import torch

SIMULATED = "FASTDP_SIMULATION" in os.environ

needs_simulation = pytest.mark.skipif(not SIMULATED, reason="needs tests/cuda/simulate")


def needs_hardware(what):
    return pytest.mark.skipif(SIMULATED, reason=f"needs a real GPU: the simulation lacks {what}")


def _variable(name):
    find = ctypes.CDLL(None).simulation_variable
    find.restype = ctypes.POINTER(ctypes.c_int)
    if pointer := find(name.encode()):
        return pointer.contents
    raise KeyError(name)


def nccl_launches():
    """So far, by fastdp and by torch's "nccl" groups. A group of calls counts once."""
    return _variable("nccl_launches").value


def nccl_max_ctas():
    """That option of the latest communicator, if it had one."""
    return _variable("nccl_max_ctas").value


def kernel_launches():
    """So far, of fastdp's own kernels."""
    return _variable("kernel_launches").value


def blocking_calls():
    """So far, of the CUDA calls that can make the host wait: waits, allocations and frees."""
    return _variable("blocking_calls").value


def live_objects():
    """Allocations, streams, events and communicators, torch's included, that are not yet freed."""
    return _variable("live_objects").value


@contextlib.contextmanager
def claiming_to_capture():
    """The current stream says that it is capturing a graph, but runs its work, as one replay."""
    claim = ctypes.CDLL(None).simulation_capture
    claim(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
    try:
        yield
    finally:
        claim(None)


def configure(**settings):
    for name, value in settings.items():
        _variable(name).value = value
