"""The stages of gpu_check.sh. Each has a time limit, and one that fails does not stop the rest.

It imports neither torch nor fastdp, so nothing that goes wrong with them can lose the report.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

BUDGET_SECONDS = 460
REHEARSAL_SLACK = 10
BUILD = Path("build/gpu_check")
SKIPPED = 77  # the native tests' status without a GPU

DESCRIBE = """
import json, torch
gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
print(json.dumps({
    "torch": torch.__version__, "cuda": torch.version.cuda,
    "nccl": gpu and torch.cuda.nccl.version(), "gpus": torch.cuda.device_count(),
    "gpu": gpu and gpu.name, "capability": gpu and f"{gpu.major}.{gpu.minor}",
}))
"""


@dataclass
class Stage:
    name: str
    seconds: float
    commands: list[list[str]]
    environment: dict[str, str] = field(default_factory=dict)
    by_default: bool = True


def stages(python: list[str], rehearse: bool, out: Path) -> list[Stage]:
    """The most valuable come first. The limits of the default ones add up to the budget."""
    target = "cuda_simulated_address" if rehearse else "cuda_on_gpu"
    native = str(BUILD / target)
    options = "-v --tb=short --capture=no -p no:cacheprovider -p tests.cuda.results_plugin"
    pytest = [*python, "-m", "pytest", *options.split()]
    # Starting CUDA and NCCL takes most of a test's time, and can go on in parallel.
    workers = min((os.cpu_count() or 1) // 3, 5) if importlib.util.find_spec("xdist") else 0
    parallel = [*pytest, *(["-n", str(workers)] if workers > 1 else [])]
    # Only these folders, since the others import packages that a bare machine may lack.
    core = [*parallel, "-m", "cuda_core", "-k", "not cpu-", "tests/cuda", "tests/data"]
    one_rank = [*pytest, "tests/cuda/test_one_rank.py", "tests/cuda/test_machine_code.py"]
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--tool"]
    cmake = ["-GNinja", "-DFASTDP_CUDA=ON", "-DFASTDP_TESTS=ON", "-DFASTDP_PYTHON=OFF"]
    build = [
        [sys.executable, "setup.py", "build_ext", "--inplace"],
        ["cmake", "-S", ".", "-B", str(BUILD), *cmake],
        ["cmake", "--build", str(BUILD), "--target", "cuda_on_gpu", target, "bench_codec"],
    ]
    bench = [*python, "-m", "fastdp", "bench", "--against", "ddp", "--gpus", "0", "--model"]
    tune = [*python, "-m", "fastdp", "bench", "--tune", "--gpus", "all", "--steps", "10"]
    tune += ["--model", "many-small" if rehearse else "gpt2"]
    on_device = ["--rounds", "1"] if rehearse else ["--gpu", "0"]
    bandwidth = [
        ["cmake", "--build", str(BUILD), "--target", "bench_update"],
        [str(BUILD / "bench_update"), *on_device],
        [*bench, *(["many-small", "--steps", "1"] if rehearse else ["resnet18"])],
    ]

    def benchmark(name: str, seconds: float, module: str, *arguments: str) -> Stage:
        command = [*python, "-m", f"benchmarks.{module}", *arguments]
        return Stage(name, seconds, [[*command, "--json", str(out / f"{name}.json")]])

    def suite(transport: str) -> Stage:
        command = [*parallel, "--continue-on-collection-errors", "-k", f"cuda-{transport}"]
        return Stage(transport, BUDGET_SECONDS, [command], by_default=False)

    return [
        Stage("build", 90, build, {"FASTDP_CUDA": "1"}),
        Stage("kernels", 20, [[native, "kernels"]]),
        Stage("core", 120, [core]),
        benchmark("loops", 40, "loops"),
        benchmark("graphs", 50, "loops", "reduce-overhead"),
        benchmark("timing", 35, "update_kernel"),
        Stage("codec", 5, [[str(BUILD / "bench_codec"), *on_device]]),
        benchmark("host", 25, "host_time"),
        Stage(
            "virtual-ranks",
            25,
            [[native, "training"], [native, "stream_order"]],
            # Streams that shared a hardware queue would wait behind each other's spinning kernels.
            {"CUDA_DEVICE_MAX_CONNECTIONS": "32"},
        ),
        Stage("one-rank", 30, [one_rank]),
        # Only the kernels: the sanitizer runs one at a time, so ranks would never meet.
        Stage(
            "sanitizer",
            20,
            [[*sanitizer, tool, native, "kernels"] for tool in ("memcheck", "racecheck")],
            {"FASTDP_TEST_SMALL": "1"},
        ),
        replace(benchmark("nccl-modes", 50, "host_time", "--ranks", "2"), by_default=False),
        Stage("bandwidth", 200, bandwidth, by_default=False),
        # Needs two GPUs or more. It is the measurement that the cost model's projection awaits.
        Stage("schedules", BUDGET_SECONDS, [tune], by_default=False),
        suite("nccl"),
        suite("peer"),
    ]


def run_command(command: list[str], environment: dict[str, str], log: Path, deadline: float) -> str:
    if not shutil.which(command[0]):
        return f"not run: no {Path(command[0]).name}"
    if deadline <= time.monotonic():
        return "not run: no time left"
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
            os.killpg(process.pid, signal.SIGABRT)  # each Python writes its stacks to the log
            time.sleep(1)
            return "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):  # ranks may outlive their test
                os.killpg(process.pid, signal.SIGKILL)
    return {0: "passed", SKIPPED: "not run: no GPU"}.get(status, f"FAILED with status {status}")


def json_lines(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.startswith('{"') and line.endswith("}")]


def run_stage(stage: Stage, out: Path, seconds: float) -> dict[str, Any]:
    log, results, figures = (out / f"{stage.name}.{end}" for end in ("log", "jsonl", "json"))
    for old in (results, figures):
        old.unlink(missing_ok=True)
    log.write_text("")
    environment = stage.environment | {"FASTDP_TEST_RESULTS": str(results)}
    start, outcome = time.monotonic(), "passed"
    for command in stage.commands:
        # Only the build's commands depend on each other.
        if outcome == "passed" or (outcome.startswith("FAILED") and stage.name != "build"):
            latest = run_command(command, environment, log, start + seconds)
            outcome = latest if outcome == "passed" else outcome

    result: dict[str, Any] = {"seconds": round(time.monotonic() - start)}
    output = log.read_text(errors="replace")
    if tests := json_lines(results):
        result["tests"] = Counter(test["outcome"] for test in tests)
        result["failed"] = [test["test"] for test in tests if test["outcome"] == "failed"]
        if outcome == "passed" and not result["tests"]["passed"]:
            outcome = "not run: all skipped"
    if figures.exists():
        result["figures"] = json.loads(figures.read_text())
    if stage.name == "sanitizer" and "Device not supported" in output:
        outcome = "not run: unsupported GPU"
    if outcome.startswith("FAILED"):
        print(*output.splitlines()[-15:], sep="\n")
    return {"outcome": outcome} | result


def summary(name: str, result: dict[str, Any]) -> list[str]:
    figures = result.get("figures")
    if not figures:
        return [f"{number} {word}" for word, number in result.get("tests", {}).items()]
    if "loops" in figures:
        return [
            f"{loop}: "
            + " / ".join(
                f"{row['fastdp'][what]:,.1f} {what} (DDP {theirs:,.1f})"
                for what, theirs in row["DDP"].items()
            )
            for loop, row in figures["loops"].items()
        ]
    if name == "timing":
        return [
            f"{model} {row['share_of_copy']:.0%} of a copy and "
            f"{row['device_ms']['torch fused'] / row['device_ms']['fastdp']:.2f}x torch fused"
            + ("" if row["meets_targets"] else " (a target is MISSED)")
            for model, row in figures["models"].items()
        ]
    return [
        f"{model}: " + " / ".join(f"{who} {ms:.1f} ms" for who, ms in row.items())
        for model, row in figures["host_ms"].items()
    ]


def describe_machine(python: list[str], seconds: float) -> dict[str, Any]:
    try:
        output = subprocess.check_output([*python, "-c", DESCRIBE], text=True, timeout=seconds)
    except subprocess.SubprocessError:
        sys.exit(f"{sys.executable} cannot start torch. Set PYTHON to one that can.")
    machine: dict[str, Any] = json.loads(output.splitlines()[-1])
    return machine


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu_check.sh", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="STAGE", help="build, then run only these")
    parser.add_argument("--out", type=Path, default=BUILD / "out", help="folder for all results")
    parser.add_argument(
        "--rehearse", action="store_true", help="run on one simulated GPU, with ten times the time"
    )
    arguments = parser.parse_args()
    rehearse, out = arguments.rehearse, arguments.out.resolve()
    slack = REHEARSAL_SLACK if rehearse else 1
    deadline = time.monotonic() + BUDGET_SECONDS * slack
    python = ["env", "FASTDP_SIMULATED_GPUS=1", "tests/cuda/simulate"] * rehearse + [sys.executable]
    known = {stage.name: stage for stage in stages(python, rehearse, out)}
    if set(arguments.only) - set(known):
        parser.error(f"the stages are {', '.join(known)}")
    names = arguments.only or [name for name in known if known[name].by_default]
    chosen = [known[name] for name in dict.fromkeys(["build", *names])]

    os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    os.environ.update(PYTHONUNBUFFERED="1", PYTHONFAULTHANDLER="1")
    os.environ["FASTDP_TEST_SECONDS"] = str(60 * slack)  # so that one hang leaves time for others
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    machine = describe_machine(python, 60 * slack)
    if not machine["gpu"]:
        parser.error("torch sees no GPU. Pass --rehearse to test the script on a simulated one.")
    os.environ["TORCH_CUDA_ARCH_LIST"] = machine["capability"]
    out.mkdir(parents=True, exist_ok=True)

    report: dict[str, Any] = {"rehearsal": rehearse, **machine, "stages": {}}
    rows = ["A rehearsal on a simulated GPU: not a GPU result" if rehearse else machine["gpu"]]
    for stage in chosen:
        print(f"running {stage.name}")
        # A stage may also use the time that those before it have left, and the build all of it.
        later = sum(other.seconds for other in chosen[chosen.index(stage) + 1 :]) * slack
        left = deadline - time.monotonic()
        limit = left if stage.name == "build" else max(stage.seconds * slack, left - later)
        result = report["stages"][stage.name] = run_stage(stage, out, min(limit, left))
        details = ", ".join(summary(stage.name, result))
        rows.append(f"{stage.name:14}{result['seconds']:4} s  {result['outcome']:24} {details}")
        (out / "gpu_check.json").write_text(json.dumps(report, indent=2))
        (out / "gpu_check.txt").write_text("\n".join(rows) + "\n")
        if stage.name == "build" and result["outcome"] != "passed":
            break  # the rest would test an older build, or none

    print("", *rows, f"The results, and each stage's log, are in {out}", sep="\n")
    excused = ("passed", "not run: no compute-sanitizer")
    failed = any(result["outcome"] not in excused for result in report["stages"].values())
    return int(failed or (not rehearse and "MISSED" in "".join(rows)))


if __name__ == "__main__":
    sys.exit(main())
