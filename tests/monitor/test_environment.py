"""fastdp.environment() and `fastdp env`, on this machine and on imagined ones."""

import json
import platform

import pynvml
import pytest
import torch

import fastdp
from fastdp import _C
from fastdp.cli import main
from fastdp.monitor import environment
from tests.cuda.simulation import needs_hardware
from tests.cuda.toolkit import needs_gpu
from tests.gpu_mocks import mock_nvml


@pytest.fixture
def cuda_builds(monkeypatch):
    monkeypatch.setattr(_C, "cuda_build", lambda: "CUDA 13.0 for sm_80 sm_90 compute_100")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr("fastdp.torch_compat.nccl_version", lambda: (2, 27, 5))
    monkeypatch.setattr(environment, "_shared_memory", lambda: 8 << 30)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_this_machine(capsys, monkeypatch):
    monkeypatch.setenv("FASTDP_CPU_KERNELS", "portable")
    assert main(["env", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["host"], found["python"]) == (platform.node(), platform.python_version())
    assert found["cpu"]["vector_path"] == "portable" and found["memory_bytes"] > 1 << 28
    assert bool(found["build"]["cuda"]) == bool(_C.cuda_build())
    assert not [problem for problem in found["problems"] if "Cannot tell" in problem]
    assert main(["env"]) == 0
    assert f"torch          {torch.__version__}\n" in capsys.readouterr().out


def test_a_machine_with_gpus(monkeypatch, cuda_builds, tmp_path, capsys):
    sessions = mock_nvml(monkeypatch)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '| 0 NVIDIA H100 |'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    found = fastdp.environment()
    gpu = {"index": 1, "name": "NVIDIA H100", "memory_bytes": 80 << 30, "capability": "9.0"}
    assert found["gpus"][1] == gpu and found["nvidia_smi"] == "| 0 NVIDIA H100 |"
    assert (found["cuda"]["driver"], found["cuda"]["driver_cuda"]) == ("535.104.05", "13.0")
    assert found["problems"] == sessions == []
    main(["env"])
    assert "GPU 1          NVIDIA H100, 80.0 GiB" in capsys.readouterr().out


@pytest.mark.parametrize(
    "machine, problem",
    [
        ({"driver_cuda": 12020}, "too old: it runs CUDA 12.2, and fastdp was built with CUDA 13.0"),
        ({"capability": (7, 5)}, "TORCH_CUDA_ARCH_LIST=7.5"),
        ({"capability": (8, 9)}, None),
        ({"capability": (12, 0)}, None),
    ],
)
def test_driver_and_gpu_must_fit_the_build(monkeypatch, cuda_builds, machine, problem):
    mock_nvml(monkeypatch, **machine)
    problems = fastdp.environment()["problems"]
    assert [problem in found for found in problems] == [True] * bool(problem)


def test_builds_without_cuda_on_a_machine_with_gpus(monkeypatch, cuda_builds):
    mock_nvml(monkeypatch)
    monkeypatch.setattr(_C, "cuda_build", lambda: "")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(environment, "_shared_memory", lambda: 64 << 20)
    shared, without_torch, without_fastdp = fastdp.environment()["problems"]
    assert "--shm-size" in shared and "torch was built without CUDA" in without_torch
    assert "fastdp was built without CUDA" in without_fastdp


def test_a_broken_installation_is_described_and_not_raised(monkeypatch, cuda_builds):
    def mismatch():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    mock_nvml(monkeypatch, nvmlInit=mismatch)
    monkeypatch.setenv("FASTDP_CPU_KERNELS", "mmx")
    found = fastdp.environment()
    assert "reboot" in found["problems"][0] and "mmx" in found["problems"][1]
    assert "Problem" in environment.as_text(found)


@needs_gpu
@needs_hardware("NVML")
def test_a_real_gpu():
    found = fastdp.environment()
    assert torch.cuda.get_device_name() in [gpu["name"] for gpu in found["gpus"]]
    assert found["cuda"]["driver"] in found["nvidia_smi"]
