"""Shows that the simulated tests can fail: plants one bug at a time in a copy of the source.

Run `python tests/cuda/plant_bugs.py [WORD ...]` after changing the simulation or its tests. Words
select bugs by name. It rebuilds for each bug, which is too slow for CI.
"""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COPY = ROOT / "build" / "planted"


@dataclass(frozen=True)
class Bug:
    name: str
    file: str  # from csrc/cuda
    old: str
    new: str
    part: str
    sanitizer: str = "thread"
    environment: tuple[tuple[str, str], ...] = ()


# fmt: off
BUGS = [
    Bug("no wait for the other ranks", "control.cu",
        "  await(arguments.flags, arguments.barrier, arguments.counter);", "", "stream_order"),
    Bug("the two staging slots are one", "../core/peer_transport.cpp",
        "round % 2 * slot_bytes_", "round * 0", "stream_order"),
    Bug("a slot is packed again before its launch", "../core/collective_transport.cpp",
        "queue_.wait_for(slot.launch);", "", "training", "address"),
    Bug("a gradient is released before it is packed", "../core/backward.cpp",
        "reduction.released = latest;", "reduction.released = latest + 1;", "stream_waits",
        "address"),
    Bug("no wait for the memory of a mean", "../core/backward.cpp",
        "follow_producers();  // whose", "// whose", "stream_waits", "address"),
    Bug("relaxed signal", "barrier.cuh", "barrier.value, ::cuda::memory_order_release",
        "barrier.value, ::cuda::memory_order_relaxed", "stream_order"),
    Bug("relaxed wait", "barrier.cuh", "count.load(::cuda::memory_order_acquire)",
        "count.load(::cuda::memory_order_relaxed)", "stream_order"),
    Bug("no __syncthreads in a block's sum", "sum.cu", "    __syncthreads();", "", "kernels"),
    Bug("tail overruns its array", "elements.cuh",
        "i < count; i += position", "i <= count; i += position", "kernels", "address"),
    Bug("vector access to an unaligned array", "update.cu",
        "task.copy, task.master,", "task.master,", "kernels", "address"),
    Bug("missing event before reading gradients", "cuda_device.cpp",
        "stream_->order(uncaptured(stream), queue_.stream);", "uncaptured(stream);",
        "stream_order"),
    Bug("missing event: buffers are reused early", "cuda_device.cpp",
        "stream_->order(queue_.stream, uncaptured(stream));", "uncaptured(stream);",
        "stream_order"),
    Bug("wrong in-place offset in reduce-scatter", "nccl_communicator.cpp",
        "data.at(0), data.at(own),", "data.at(0), data.at(0),", "training"),
    Bug("wrong in-place offset in all-gather", "nccl_communicator.cpp",
        "AllGather(data.at(own),", "AllGather(data.at(0),", "training"),
    Bug("work overtakes an NCCL call in progress", "nccl_communicator.cpp",
        "    if (result == Result::kInProgress) {",
        "    if (result == Result::kInProgress) return;\n    if (false) {", "training", "address",
        (("FASTDP_NCCL_NONBLOCKING", "1"),)),
    Bug("NCCL connects in the middle of a step", "../core/collective_transport.cpp",
        "communicator_->warm_up(distinct_transfers(plan));", "",
        "stream_order", "address"),
    Bug("update goes on after an abort", "control.cu",
        "halt_if_stopped(arguments.flags);", "", "failures"),
    Bug("abort drops a report on its way", "watchdog.cpp",
        "std::this_thread::sleep_for(kFlush);", "(void)kFlush;", "failures"),
    Bug("memory is freed while another rank maps it", "ipc.cpp",
        "!local_ranks->others_have_imports()", "true", "lifetimes"),
    Bug("the caller's GPU is not put back", "runtime.cpp",
        "if (previous_ != gpu_) cudaSetDevice(previous_);", "", "stream_order"),
]
# fmt: on


def missing_stream_waits() -> list[Bug]:
    """One bug for each place where the engine orders its stream against the caller's."""
    bugs = []
    for path in sorted((ROOT / "csrc" / "core").glob("*.cpp")):
        source = path.read_text()
        for wait in re.finditer(r"device(?:_->|\.)(?:follow|lead)\((\w+)[^;]*\);", source):
            line = source.count("\n", 0, wait.start()) + 1
            before = source[: wait.start()]  # so that the text occurs once
            name, file = f"no stream wait at {path.name}:{line}", f"../core/{path.name}"
            old, new = before + wait[0], f"{before}(void){wait[1]};"
            bugs.append(Bug(name, file, old, new, "stream_waits", "address"))
    return bugs


def run_part(part: str, sanitizer: str, variables: tuple[tuple[str, str], ...]) -> str | None:
    """The first line of the complaint, or None if the test passed."""
    target = f"cuda_simulated_{sanitizer}"
    build = ["cmake", "--build", str(COPY / "build"), "--target", target]
    subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
    environment = os.environ | {"TSAN_OPTIONS": "halt_on_error=1"} | dict(variables)
    command = [str(COPY / "build" / target), part]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    if result.returncode == 0:
        return None
    marks = ("Sanitizer:", "failed", "runtime error", "what()")
    lines = [line for line in result.stderr.splitlines() if any(mark in line for mark in marks)]
    return lines[0].replace(f"{COPY}/", "").strip() if lines else f"status {result.returncode}"


def main(words: list[str]) -> int:
    for folder in ("csrc", "tests/cuda", "tests/native"):
        shutil.copytree(ROOT / folder, COPY / folder, dirs_exist_ok=True, copy_function=shutil.copy)
    shutil.copy(ROOT / "CMakeLists.txt", COPY)
    options = ["-GNinja", "-DFASTDP_CUDA=ON", "-DFASTDP_TESTS=ON", "-DFASTDP_PYTHON=OFF"]
    options.append("-DFASTDP_BENCHMARKS=OFF")
    configure = ["cmake", "-S", str(COPY), "-B", str(COPY / "build"), *options]
    subprocess.run(configure, check=True, stdout=subprocess.DEVNULL)

    bugs = [*missing_stream_waits(), *BUGS]
    bugs = [bug for bug in bugs if not words or any(word in bug.name for word in words)]
    for test in sorted({(bug.part, bug.sanitizer, bug.environment) for bug in bugs}):
        if complaint := run_part(*test):
            sys.exit(f"{test[0]} fails with no bug planted: {complaint}")
    missed = 0
    for bug in bugs:
        path = COPY / "csrc" / "cuda" / bug.file
        source = path.read_text()
        if source.count(bug.old) != 1:
            sys.exit(f"{bug.file} has changed: it must hold {bug.old!r} once")
        path.write_text(source.replace(bug.old, bug.new))
        complaint = run_part(bug.part, bug.sanitizer, bug.environment)
        path.write_text(source)
        missed += complaint is None
        print(f"{bug.name:45} {(complaint or 'MISSED')[:130]}", flush=True)
    print(f"{len(bugs) - missed} of {len(bugs)} planted bugs were caught")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
