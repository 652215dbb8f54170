"""Our declarations of NCCL against the header and the library that came with torch."""

import ctypes
import re
import subprocess

import pytest

from tests.cuda.toolkit import ROOT, in_wheels, program


def in_nccl_wheel(path):
    return in_wheels(f"nvidia/nccl/{path}") or pytest.skip("the NCCL wheel is not installed")


def test_declarations_match_the_header(tmp_path):
    include = in_nccl_wheel("include/nccl.h").parent
    command = [program("nvcc"), "-std=c++17", f"-I{ROOT / 'csrc'}", f"-I{include}", "-c"]
    source = ROOT / "tests/cuda/nccl_declarations.cpp"
    result = subprocess.run([*command, source], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_library_has_every_function():
    library = ctypes.CDLL(str(in_nccl_wheel("lib/libnccl.so.2")))
    names = re.findall(r"^  X\((\w+)\)", (ROOT / "csrc/cuda/nccl_api.h").read_text(), re.MULTILINE)
    assert "AllReduce" in names
    assert [name for name in names if not hasattr(library, f"nccl{name}")] == []
