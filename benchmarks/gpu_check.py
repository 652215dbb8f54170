"""The stages of gpu_check.sh. Each has a time limit, and one that fails does not stop the rest.

It imports neither torch nor fastdp, so nothing that goes wrong with them can lose the report.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

BUDGET_SECONDS = 460
NATIVE = Path("build/gpu_check")
SKIPPED = 77  # the native tests' status without a GPU

DESCRIBE = """
import json, torch
gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
print(json.dumps({"torch": torch.__version__, "gpu": gpu and gpu.name,
                  "capability": gpu and f"{gpu.major}.{gpu.minor}"}))
"""


@dataclass
class Stage:
    name: str
    seconds: float
    commands: list[list[str]]
    environment: dict[str, str] = field(default_factory=dict)
    by_default: bool = True


def stages(rehearse: bool, figures: Path) -> list[Stage]:
    """The most telling come first, in case the budget runs out."""
    target = "cuda_simulated_address" if rehearse else "cuda_on_gpu"
    native = str(NATIVE / target)
    pytest = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
    # Starting CUDA and NCCL takes most of a test's time, and can go on in parallel.
    workers = min((os.cpu_count() or 1) // 3, 3) if importlib.util.find_spec("xdist") else 0
    parallel = [*pytest, *(["-n", str(workers)] if workers > 1 else [])]
    files = ("cuda/test_two_ranks.py", "parallel/test_rules.py", "parallel/test_errors.py")
    core = [*parallel, *(f"tests/{name}" for name in files)]
    nccl, peer = ("cpu-gloo", "cpu-peer") if rehearse else ("cuda-nccl", "cuda-peer")
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--tool"]
    cmake = ["-GNinja", "-DFASTDP_CUDA=ON", "-DFASTDP_TESTS=ON", "-DFASTDP_PYTHON=OFF"]
    benchmark = [sys.executable, "-m", "benchmarks.update_kernel", "--json", str(figures)]
    bench = [sys.executable, "-m", "fastdp", "bench", "--against", "ddp"]
    return [
        Stage(
            "build",
            150,
            [
                [sys.executable, "setup.py", "build_ext", "--inplace"],
                ["cmake", "-S", ".", "-B", str(NATIVE), *cmake],
                ["cmake", "--build", str(NATIVE), "--target", "cuda_on_gpu", target],
            ],
            {"FASTDP_CUDA": "1"},
        ),
        Stage("kernels", 40, [[native, "kernels"]]),
        Stage(
            "virtual-ranks",
            45,
            [[native, "training"], [native, "stream_order"]],
            # Streams that shared a hardware queue would wait behind each other's spinning kernels.
            {"CUDA_DEVICE_MAX_CONNECTIONS": "32"},
        ),
        Stage("timing", 60, [benchmark + ["--rehearse"] * rehearse]),
        Stage(
            "one-rank",
            50,
            [[*pytest, *(f"tests/cuda/test_{name}.py" for name in ("one_rank", "machine_code"))]],
        ),
        Stage("nccl", 130, [[*core, "-k", nccl]]),
        # Only the kernels: the sanitizer runs one at a time, so ranks would never meet.
        Stage(
            "sanitizer",
            60,
            [[*sanitizer, tool, native, "kernels"] for tool in ("memcheck", "racecheck")],
            {"FASTDP_TEST_SMALL": "1"},
        ),
        Stage("peer", 130, [[*core, "-k", peer]]),
        Stage(
            "bandwidth",
            200,
            [
                ["cmake", "--build", str(NATIVE), "--target", "bench_update"],
                [
                    str(NATIVE / "bench_update"),
                    *(["--rounds", "1"] if rehearse else ["--gpu", "0"]),
                ],
                [*bench, "--model", "resnet18", *("--ranks 1" if rehearse else "--gpus 0").split()],
            ],
            by_default=False,
        ),
        Stage("nccl-all", BUDGET_SECONDS, [[*parallel, "-k", nccl]], by_default=False),
        Stage("peer-all", BUDGET_SECONDS, [[*parallel, "-k", peer]], by_default=False),
    ]


def run_command(command: list[str], environment: dict[str, str], log: Path, deadline: float) -> str:
    if not shutil.which(command[0]):
        return f"not run: no {Path(command[0]).name}"
    with log.open("a") as output:
        print("$", *command, file=output, flush=True)
        process = subprocess.Popen(
            command,
            env=os.environ | environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):  # ranks may outlive their test
                os.killpg(process.pid, signal.SIGKILL)
    return {0: "passed", SKIPPED: "not run: no GPU"}.get(status, f"FAILED with status {status}")


def run_stage(stage: Stage, log: Path, seconds: float) -> dict[str, Any]:
    start, known = time.monotonic(), log.stat().st_size
    outcome = "passed" if seconds > 0 else "not run: no time left"
    for command in stage.commands:
        # Only the build's commands depend on each other.
        if outcome == "passed" or (outcome.startswith("FAILED") and stage.name != "build"):
            latest = run_command(command, stage.environment, log, start + seconds)
            outcome = latest if outcome == "passed" else outcome
    output = log.read_bytes()[known:].decode(errors="replace")
    if stage.name == "sanitizer" and "Device not supported" in output:
        outcome = "not run: unsupported GPU"
    # From pytest's running commentary, which is there even if it was stopped.
    words = re.findall(
        r"\b(PASSED|FAILED|ERROR|SKIPPED)\b(?=.*\[ *\d+%\])|%\] ([A-Z]{5,7}) ", output
    )
    tests = Counter((plain or parallel).lower() for plain, parallel in words)
    if outcome == "passed" and tests and not tests["passed"]:
        outcome = "not run: all skipped"
    if outcome.startswith("FAILED"):
        print(*output.splitlines()[-15:], sep="\n")
    return {"outcome": outcome, "seconds": round(time.monotonic() - start), "tests": dict(tests)}


def describe_machine() -> dict[str, Any]:
    try:
        output = subprocess.check_output([sys.executable, "-c", DESCRIBE], text=True, timeout=60)
    except subprocess.SubprocessError as error:
        sys.exit(f"{sys.executable} cannot start torch ({error}). Set PYTHON to one that can.")
    machine: dict[str, Any] = json.loads(output.splitlines()[-1])
    return machine


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu_check.sh", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="STAGE", help="run only these stages")
    parser.add_argument("--out", type=Path, default=NATIVE, help="folder for the log and the JSON")
    parser.add_argument(
        "--rehearse", action="store_true", help="run on a CPU, with ten times the time limits"
    )
    arguments = parser.parse_args()
    slack = 10 if arguments.rehearse else 1
    deadline = time.monotonic() + BUDGET_SECONDS * slack
    log, figures = arguments.out / "gpu_check.log", arguments.out / "update_kernel.json"
    known = {stage.name: stage for stage in stages(arguments.rehearse, figures)}
    if set(arguments.only) - set(known):
        parser.error(f"the stages are {', '.join(known)}")

    machine = describe_machine()
    if not machine["gpu"] and not arguments.rehearse:
        parser.error("torch sees no GPU. Pass --rehearse to test the script on a CPU.")
    os.environ["TORCH_CUDA_ARCH_LIST"] = machine["capability"] or "9.0"
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    os.environ["PYTHONUNBUFFERED"] = "1"
    arguments.out.mkdir(parents=True, exist_ok=True)
    log.write_text("")
    figures.unlink(missing_ok=True)

    report: dict[str, Any] = {"rehearsal": arguments.rehearse, **machine, "stages": {}}
    rows = ["A rehearsal on a CPU: not a GPU result" if arguments.rehearse else machine["gpu"]]
    for name in arguments.only or [name for name in known if known[name].by_default]:
        print(f"running {name}")
        seconds = min(known[name].seconds * slack, deadline - time.monotonic())
        result = report["stages"][name] = run_stage(known[name], log, seconds)
        details = [f"{number} {word}" for word, number in result["tests"].items()]
        if name == "timing" and figures.exists():
            report["update_kernel"] = json.loads(figures.read_text())
            for model, timing in report["update_kernel"]["models"].items():
                ms = timing["device_ms"]
                details.append(
                    f"{model} {timing['share_of_copy']:.0%} of a copy and "
                    f"{ms['torch fused'] / ms['fastdp']:.2f}x torch fused"
                )
                if not (timing["meets_targets"] or arguments.rehearse):
                    result["outcome"] = "MISSED a target"
        rows.append(
            f"{name:14}{result['seconds']:4} s  {result['outcome']:24} {', '.join(details)}"
        )
        (arguments.out / "gpu_check.json").write_text(json.dumps(report, indent=2))

    print("", *rows, f"The log and gpu_check.json are in {arguments.out}", sep="\n")
    outcomes = [result["outcome"] for result in report["stages"].values()]
    excused = ("passed", "not run: no compute-sanitizer") if arguments.rehearse else ("passed",)
    return int(any(outcome not in excused for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
