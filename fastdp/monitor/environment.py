"""The machine, the software and this build, and whether they fit together."""

import contextlib
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from fastdp import _C, torch_compat
from fastdp.messages import printable, size_of
from fastdp.monitor import nvml

T = TypeVar("T")

VERSION = 1

_SMI_SECONDS = 10
# What Docker gives a container unless told otherwise.
_SMALL_SHARED_MEMORY = 64 << 20


def environment() -> dict[str, Any]:
    """Describes this machine and this build.

    What is absent is None, and "problems" lists whatever does not fit together. It does not raise
    for want of a GPU, and does not start CUDA.

    version: That of this format, 1.
    host, os, python, torch: Names and versions.
    cpu: `name`, `cores`, `torch_threads`, and the `vector_path` in use.
    memory_bytes, shared_memory_bytes: The machine's memory, and the size of /dev/shm.
    cuda: `driver`, `driver_cuda` (the newest that it runs), `torch_cuda`, `cudnn`, `nccl` and
        `visible_devices`.
    gpus: Each one's `index`, `name`, `memory_bytes` and `capability`.
    nvidia_smi: That program's output.
    build: `fastdp`, `cpu_kernels` (those that this CPU runs), `cuda` and `cuda_architectures`.
    """
    return describe() | {"nvidia_smi": _nvidia_smi()}


def describe() -> dict[str, Any]:
    """All but nvidia-smi's output, which takes seconds on a machine with many GPUs."""
    problems: list[str] = []

    def attempt(what: str, probe: Callable[[], T]) -> T | None:
        try:
            return probe()
        except Exception as error:  # a broken installation is what this is meant to describe
            problems.append(f"Cannot tell {what}: {error}")
            return None

    gpus = attempt("which GPUs there are", nvml.query_gpus) or {}
    if gpus.get("error"):
        problems.append(
            f"The NVIDIA driver does not answer: {gpus['error']}. If it was just upgraded, reboot."
        )
    found = {
        "version": VERSION,
        "host": platform.node(),
        "os": _operating_system(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cpu": {
            "name": _field("/proc/cpuinfo", "model name") or platform.machine(),
            "cores": len(os.sched_getaffinity(0)),
            "torch_threads": torch.get_num_threads(),
            "vector_path": attempt("the vector path", lambda: _C.CpuDevice().kernels),
        },
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "shared_memory_bytes": attempt("the size of /dev/shm", _shared_memory),
        "cuda": {
            "driver": gpus.get("driver"),
            "driver_cuda": gpus.get("driver_cuda"),
            "torch_cuda": torch.version.cuda,
            "cudnn": attempt("cuDNN's version", lambda: _dotted(torch_compat.cudnn_version())),
            "nccl": attempt("NCCL's version", lambda: _dotted(torch_compat.nccl_version())),
            "visible_devices": os.getenv("CUDA_VISIBLE_DEVICES"),
        },
        "gpus": gpus.get("gpus", []),
        "build": _build(),
    }
    return found | {"problems": [*problems, *_mismatches(found)]}


def _field(path: str, name: str) -> str | None:
    with contextlib.suppress(OSError), open(path, errors="replace") as lines:
        for line in lines:
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return None


def _operating_system() -> str:
    kernel = f"{platform.system()} {platform.release()} {platform.machine()}"
    try:
        return f"{platform.freedesktop_os_release()['PRETTY_NAME']}, {kernel}"
    except OSError:
        return kernel


def _shared_memory() -> int:
    return shutil.disk_usage("/dev/shm").total


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _dotted(version: tuple[int | str, ...] | None) -> str | None:
    return ".".join(map(str, version)) if version else None


def _build() -> dict[str, Any]:
    description = _C.cuda_build()  # "CUDA 13.0 for sm_80 compute_90", or ""
    try:
        version = importlib.metadata.version("fastdp")
    except importlib.metadata.PackageNotFoundError:  # run from its source tree
        version = None
    return {
        "fastdp": version,
        "cpu_kernels": _C.supported_cpu_kernels(),
        "cuda": description.split()[1] if description else None,
        "cuda_architectures": re.findall(r"(?:sm|compute)_\w+", description),
    }


def _nvidia_smi() -> str | None:
    if not (program := shutil.which("nvidia-smi")):
        return None
    try:
        return subprocess.run(
            [program],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_SMI_SECONDS,
        ).stdout.rstrip()
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"nvidia-smi failed: {error}"


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _runs_on(architecture: str, capability: str) -> bool:
    """Machine code runs on its own major version, from its minor on. PTX runs on all later."""
    built, has = int(re.sub(r"\D", "", architecture)), int(capability.replace(".", ""))
    if architecture.endswith("a"):
        return built == has
    return built <= has and (architecture.startswith("compute") or built // 10 == has // 10)


def _mismatches(found: dict[str, Any]) -> Iterator[str]:
    cuda, build = found["cuda"], found["build"]
    if (found["shared_memory_bytes"] or float("inf")) <= _SMALL_SHARED_MEMORY:
        yield (
            f"/dev/shm holds only {_size(found['shared_memory_bytes'])}, too little for a loader's "
            "workers or for NCCL. In Docker, pass --shm-size=8g or --ipc=host."
        )
    if not found["gpus"]:
        return
    if not cuda["torch_cuda"]:
        yield "This machine has a GPU, but torch was built without CUDA. Install a CUDA build."
    elif not cuda["nccl"]:
        yield "torch was built without NCCL, which several GPUs need. Install a build with it."
    if not build["cuda"]:
        yield (
            "This machine has a GPU, but fastdp was built without CUDA. Put nvcc on PATH and "
            "install fastdp again."
        )
    # A driver runs every toolkit of its own major version.
    for name, needed in (("fastdp", build["cuda"]), ("torch", cuda["torch_cuda"])):
        if needed and cuda["driver_cuda"] and _major(cuda["driver_cuda"]) < _major(needed):
            yield (
                f"Driver {cuda['driver']} is too old: it runs CUDA {cuda['driver_cuda']}, and "
                f"{name} was built with CUDA {needed}. Upgrade the driver, or install a {name} "
                f"built with CUDA {_major(cuda['driver_cuda'])}."
            )
    for capability in sorted({gpu["capability"] for gpu in found["gpus"]} - {None}):
        if build["cuda"] and not any(_runs_on(a, capability) for a in build["cuda_architectures"]):
            yield (
                f"fastdp has no kernels for a GPU of compute capability {capability}. Install it "
                f"again with TORCH_CUDA_ARCH_LIST={capability}."
            )
    if cuda["visible_devices"] in ("", "-1"):
        yield "CUDA_VISIBLE_DEVICES hides every GPU. Unset it to use them."


def _size(size: int | None) -> str | None:
    return None if size is None else size_of(size)


def rows(found: dict[str, Any]) -> list[tuple[str, str]]:
    """Labels and values, for people."""
    cpu, cuda, build = found["cpu"], found["cuda"], found["build"]
    kernels = f"CPU kernels {', '.join(build['cpu_kernels'])}; " + (
        f"CUDA {build['cuda']} for {' '.join(build['cuda_architectures'])}"
        if build["cuda"]
        else "no CUDA"
    )
    gpus = [
        (f"GPU {g['index']}", f"{g['name']}, {_size(g['memory_bytes'])}, sm {g['capability']}")
        for g in found["gpus"]
    ]
    table = [
        ("Host", found["host"]),
        ("OS", found["os"]),
        ("Python", found["python"]),
        ("torch", found["torch"]),
        ("fastdp", f"{build['fastdp'] or 'not installed'}; {kernels}"),
        ("CPU", f"{cpu['name']}; cores: {cpu['cores']}, torch threads: {cpu['torch_threads']}"),
        ("Vector path", cpu["vector_path"]),
        ("Memory", _size(found["memory_bytes"])),
        ("Shared memory", _size(found["shared_memory_bytes"])),
        ("Driver", cuda["driver"] and f"{cuda['driver']}, for CUDA up to {cuda['driver_cuda']}"),
        ("torch's CUDA", cuda["torch_cuda"]),
        ("cuDNN", cuda["cudnn"]),
        ("NCCL", cuda["nccl"]),
        *(gpus or [("GPUs", "none")]),
        *(("Problem", problem) for problem in found["problems"]),
    ]
    return [(label, printable(value or "none")) for label, value in table]


def as_text(found: dict[str, Any]) -> str:
    lines = [f"{label:<15}{value}" for label, value in rows(found)]
    return "\n".join(lines + (["", found["nvidia_smi"]] if found["nvidia_smi"] else []))
