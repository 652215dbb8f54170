"""A CPU rank keeps freed memory for the next step, unless the user has tuned glibc."""

import ctypes
import os
import platform

import pytest
import torch

import fastdp
from tests.ranks import run


def kept_mib(rank, world_size, variables):
    os.environ.update(variables)
    model = torch.nn.Linear(2, 2)
    wrapper = fastdp.fuse(model, torch.optim.SGD(model.parameters()))
    while_open = after_freeing()
    wrapper.close()
    return while_open, after_freeing()


def after_freeing():
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    blocks, before = (ctypes.c_void_p * 8)(), libc.sbrk(0)
    for i in range(8):
        blocks[i] = libc.malloc(16 << 20)
    for block in blocks:
        libc.free(ctypes.c_void_p(block))
    return (libc.sbrk(0) - before) >> 20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize("variables", [{}, {"MALLOC_TRIM_THRESHOLD_": "131072"}])
def test_freed_memory_stays_in_the_heap_while_a_model_is_open(variables):
    for while_open, after_close in run(kept_mib, 2, variables):
        assert (while_open > 64, after_close > 64) == (not variables, False)
