"""Writes a benchmark's result for people or for programs. docs/cli.md describes each form."""

import json
from collections.abc import Callable
from typing import Any

from fastdp.messages import printable

VERSION = 1

Result = dict[str, Any]


def table(result: Result) -> str:
    environment, ours = result["environment"], result["contenders"]["fastdp"]
    cpu = environment["cpu"]
    hardware = result["device"]
    if hardware == "cpu":
        hardware = f"{cpu['name']} ({cpu['vector_path']}), threads per rank: {cpu['torch_threads']}"
    lines = [
        f"{printable(result['model'])}: {result['parameters']:,} parameters, {result['dtype']}, "
        f"{result['phase']}, batch {result['batch_size']} x {result['ranks']} ranks",
        f"{hardware}; torch {environment['torch']}; transport {result['engine']['transport']}",
        "",
        f"{'':8}{'ms a step':>11}{'quartiles':>20}{'samples/s':>12}"
        f"{'speed-up':>10}{'weight gap':>12}",
    ]
    for name, row in result["contenders"].items():
        spread = "{:.2f} - {:.2f}".format(*row["quartiles_ms"])
        line = f"{name:8}{row['median_ms']:11.2f}{spread:>20}{row['samples_per_second']:12.1f}"
        if row is not ours:
            line += f"{row['speed_up']:9.2f}x{row['weight_gap']:12.1e}"
        lines.append(line)
    if result["ranks"] == 1 and "ddp" in result["contenders"]:
        lines.append("On one rank, ddp is the unwrapped model with torch's own optimizer.")
    return "\n".join(lines)


def _dlbs_line(key: str, value: object) -> str:
    return f"__{key}__={json.dumps(value)}"


DLBS_FAILURE = _dlbs_line("results.status", "failure")


def dlbs(result: Result) -> str:
    """The log format of HPE's Deep Learning Benchmarking Suite."""
    cuda, on_gpu = result["environment"]["cuda"], result["device"] != "cpu"
    values = {
        "exp.framework_title": "fastdp",
        "exp.model_title": result["title"],
        "exp.phase": result["phase"],
        "exp.dtype": result["dtype"],
        "exp.device_type": "gpu" if on_gpu else "cpu",
        "exp.replica_batch": result["batch_size"],
        "exp.effective_batch": result["batch_size"] * result["ranks"],
        "exp.cuda": cuda["torch_cuda"] or "",
        "exp.cudnn": cuda["cudnn"] or "",
    }
    for name, row in result["contenders"].items():
        prefix = "results" if name == "fastdp" else f"results.{name}"
        values[f"{prefix}.time"] = row["mean_ms"]
        values[f"{prefix}.throughput"] = row["samples_per_second"]
        values[f"{prefix}.time_data"] = row["ms"]
    return "\n".join(_dlbs_line(key, value) for key, value in values.items())


FORMATS: dict[str, Callable[[Result], str]] = {
    "table": table,
    "json": lambda result: json.dumps(result, indent=2),
    "dlbs": dlbs,
}
