"""Finds NVIDIA's programs and files, and skips a test that lacks them."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from fastdp import _C

ROOT = Path(__file__).resolve().parents[2]

needs_cuda_build = pytest.mark.skipif(not _C.cuda_build(), reason="fastdp was built without CUDA")
needs_gpu = pytest.mark.skipif(
    not (_C.cuda_build() and torch.cuda.is_available()),
    reason="needs a GPU and a CUDA build, or `make test-cuda`, which simulates them",
)


def in_wheels(pattern):
    """The first match among the installed packages, or None."""
    return next((path for folder in sys.path for path in Path(folder).glob(pattern)), None)


def program(name):
    found = shutil.which(name) or in_wheels(f"nvidia/*/bin/{name}")
    found = found or shutil.which(name, path=f"{os.getenv('CUDA_HOME', '/usr/local/cuda')}/bin")
    return str(found or pytest.skip(f"{name} was not found"))
