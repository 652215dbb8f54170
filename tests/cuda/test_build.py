"""The rules for building with and without CUDA, and the errors where CUDA cannot start."""

import os
import shutil
import subprocess
import sysconfig

import pytest
import torch

import fastdp
from fastdp import _C
from tests.cuda.simulation import SIMULATED
from tests.cuda.toolkit import ROOT, needs_cuda_build, program


def configure(folder, switch, **environment):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    cmake = shutil.which("cmake", path=path) or pytest.skip("cmake was not found")
    options = ["-GNinja", "-DFASTDP_PYTHON=OFF", f"-DFASTDP_CUDA={switch}"]
    result = subprocess.run(
        [cmake, "-S", ROOT, "-B", folder, *options],
        env=os.environ | {"PATH": path} | environment,
        capture_output=True,
        text=True,
    )
    return result.returncode == 0, " ".join((result.stdout + result.stderr).split())


def test_cuda_is_left_out_only_if_nobody_asked_for_it(tmp_path):
    missing = str(tmp_path / "nvcc")
    configured, output = configure(tmp_path, "AUTO", CUDACXX=missing)
    assert configured and "without CUDA" in output
    assert "absent.cpp" in (tmp_path / "build.ninja").read_text()
    configured, output = configure(tmp_path, "ON", CUDACXX=missing)
    assert not configured and "FASTDP_CUDA=0" in output


@pytest.mark.slow
def test_architectures(tmp_path):
    def targets(wanted):
        return configure(tmp_path, "ON", CUDACXX=program("nvcc"), TORCH_CUDA_ARCH_LIST=wanted)[1]

    assert " for sm_80 sm_90 compute_90 --" in targets("7.0 8.0;9.0+PTX")
    everything = targets("")
    assert " for sm_75 sm_80 sm_90 " in everything and " compute_" in everything
    assert "holds 'Hopper'" in targets("Hopper")


def one_rank():
    return _C.Group(0, 1, 10, lambda data: [data], print)


@needs_cuda_build
def test_an_error_from_cuda_names_the_call_and_the_versions():
    nccl = ".".join(map(str, torch.cuda.nccl.version()[:3])) if torch.version.cuda else "not loaded"
    nccl = "2.99.1" if SIMULATED else nccl  # torch reports the one that it was built with
    versions = rf"CUDA driver .+, CUDA runtime \d+\.\d+, NCCL {nccl}\)"
    with pytest.raises(fastdp.FastdpError, match=rf"cuda[GS]etDevice failed .*{versions}"):
        _C.cuda_device(torch.cuda.device_count(), one_rank())


@pytest.mark.skipif(bool(_C.cuda_build()), reason="fastdp was built with CUDA")
def test_a_build_without_cuda_says_how_to_rebuild():
    with pytest.raises(fastdp.FastdpError, match="FASTDP_CUDA=1 pip install"):
        _C.cuda_device(0, one_rank())
