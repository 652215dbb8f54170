"""Importing and building."""

import os
import shutil
import subprocess
import sysconfig

import pytest

import fastdp
from tests.programs import ROOT, python

IMPORT = """
import os, sys, torch
before = len(os.listdir("/proc/self/task"))
maps = lambda: open("/proc/self/maps").read()
had_driver = "libcuda.so" in maps()
import fastdp
of_caffe = ("fastdp.formats.block", "fastdp.netfile", "fastdp.solver", "fastdp.caffe")
assert not sys.modules.keys() & of_caffe
assert fastdp.netfile.load and fastdp.Solver and set(fastdp.__all__) <= set(dir(fastdp))
import fastdp.caffe
assert not {"cv2", "h5py", "lmdb", "plyvel", "skimage"} & sys.modules.keys()
fastdp._C.cuda_build()
assert not {"google.protobuf", "torch._dynamo"} & sys.modules.keys()  # which are slow to import
assert len(os.listdir("/proc/self/task")) == before
assert ("libcuda.so" in maps()) == had_driver and not torch.cuda.is_initialized()
assert len({line.split()[-1] for line in maps().splitlines() if "libgomp" in line}) <= 1
"""


def test_importing_starts_no_thread_and_no_cuda_and_shares_torchs_openmp():
    python("-c", IMPORT)


def test_the_extension_needs_no_torch_or_cuda_library():
    needed = subprocess.run(["ldd", fastdp._C.__file__], capture_output=True, text=True, check=True)
    names = [line.split()[0] for line in needed.stdout.splitlines()]
    assert "libc.so.6" in names
    assert not [
        name for name in names if name.startswith(("libtorch", "libc10", "libcu", "libnccl"))
    ]


@pytest.mark.parametrize(
    ("cuda", "builds", "message"),
    [("ON", False, "CUDA was asked for"), ("AUTO", True, "without CUDA")],
)
def test_building_without_a_working_nvcc(tmp_path, cuda, builds, message):
    cmake = shutil.which("cmake", path=f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}")
    command = [cmake, "-S", ROOT, "-B", tmp_path, "-DFASTDP_PYTHON=OFF", f"-DFASTDP_CUDA={cuda}"]
    environment = os.environ | {"CUDACXX": shutil.which("false")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert (result.returncode == 0) == builds and message in result.stdout + result.stderr
