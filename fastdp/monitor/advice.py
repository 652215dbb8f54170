"""Puts a diagnosis into words: what was seen, and what to change."""

import datetime
from typing import Any

from fastdp.messages import printable
from fastdp.monitor import traffic
from fastdp.monitor.records import Record
from fastdp.monitor.run import Run

Found = dict[str, Any]
# For each straggler: the part in which it loses most, and the seconds that it loses there.
Slow = dict[int, tuple[str, float]]

_FEW_STEPS = 10
_IN_PART = {
    "data": "waiting for data",
    "forward": "in forward",
    "backward": "in backward",
    "update": "in the update",
    "other": "in the script's own code",
}


def explain(found: Found, run: Run, slow: Slow) -> dict[str, Any]:
    cause = found["bottleneck"]
    finding, change = _straggler(run, slow) if cause == "straggler" else _WORDS[cause](found, run)
    gain = f"up to {found['max_speedup']:.1f}x"
    if cause == "compute":
        summary = f"{finding} Removing all the rest would gain {gain}. {change}."
    else:
        summary = f"{finding} {change}: {gain}."
    summary = f"{found['share']:.0%} of {summary}"
    return {"summary": summary, "advice": f"{change}.", "evidence": _evidence(found, run, slow)}


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.{0 if seconds >= 0.1 else 1 if seconds >= 0.001 else 2}f} ms"


def _on_gpu(run: Run) -> bool:
    return bool(run.first.start["device"].startswith("cuda"))


def _last(run: Run) -> Record:
    return next(iter(run.steady_intervals().values()))[-1]


def _input(found: Found, run: Run) -> tuple[str, str]:
    waits = [rank["seconds"]["data"] for rank in found["ranks"]]
    everywhere = min(waits) >= found["share"] * found["step_seconds"] / 10
    where = "" if len(waits) == 1 else " on all ranks" if everywhere else " on most ranks"
    loader = _last(run).get("loader", {})
    workers = loader.get("workers")
    if workers == 0:
        change = "Give the DataLoader workers (num_workers is 0), with persistent_workers=True"
    elif workers:
        change = f"Raise the loader's workers (num_workers is {workers}), or speed up its storage"
    elif loader.get("draws"):
        change = "Give the loader a random generator of its own, so that it can be prefetched"
    elif loader.get("prefetched"):
        change = "Load in parallel, as a DataLoader with workers does, or make each batch cheaper"
    else:
        change = "Wrap the loader in fastdp.Prefetcher, and load in parallel, as a DataLoader can"
    return f"each step waits for data{where}. A bigger batch will not help.", change


def _straggler(run: Run, slow: Slow) -> tuple[str, str]:
    if len(run.steady_intervals()) < run.first.start["world_size"] and not slow:
        return (
            "each step waits for other ranks, some of which have not reported.",
            "See whether those ranks are stuck or overloaded",
        )
    if not slow:
        return (
            "each step waits for another rank, and not always the same one.",
            "Even out the work per step: batch samples of similar length, and give each rank "
            "cores of its own",
        )
    rank, (part, _) = next(iter(slow.items()))
    names = " and ".join(f"rank {number}" for number in list(slow)[:4])
    names += f" and {len(slow) - 4} more" if len(slow) > 4 else ""
    change = {
        "data": f"Speed up rank {rank}'s loader: check its storage, its workers and its shard",
        "other": f"Cut what only rank {rank} does between steps, or do it less often",
    }.get(
        part,
        f"Give rank {rank} the same work as the others, and check its device for throttling and "
        "for other jobs",
    )
    return f"each step waits for {names}. The network is not the cause.", change


def _communication(found: Found, run: Run) -> tuple[str, str]:
    engine = run.first.start["engine"]
    hosts = {worker.start["environment"].get("host") for worker in run.workers.values()}
    change = "Send less often: raise the batch, or accumulate"
    in_shared_memory = engine.get("transport") == "peer" and not _on_gpu(run)
    compress = engine.get("compress")
    if engine.get("transport") == "gloo" and len(hosts) == 1:
        change = 'Use shared memory: pass transport="peer" to fuse()'
    elif engine.get("averaging") and (compress or in_shared_memory):
        change = f"Average less often (every is {printable(str(engine['averaging']))})"
    elif not in_shared_memory and compress != "int4":
        fewer = ["int4"] if compress == "int8" else ["int8", "int4"]
        gains = (f'compress="{name}" (about {_gain(found, run, name):.1f}x)' for name in fewer)
        change = (
            f"Send fewer bytes with {' or '.join(gains)}, and check the loss. fastdp compare and "
            "fastdp bench --tune measure the gain"
        )
    elif engine.get("overlap") == "none":
        change = (
            'Overlap it with backward (overlap="reduce", layer_wise_reduce), or raise the batch'
        )
    elif not in_shared_memory and engine.get("overlap") not in ("forward", "update"):
        change = 'Hide half of it under the next forward pass with overlap="forward"'
    return "each step is communication that backward does not hide.", change


def _gain(found: Found, run: Run, compress: str) -> float:
    """If the communication that shows shrinks as the bytes do."""
    start = run.first.start
    now = start["engine"].get("compress")
    trained = [p for p in start["model"].get("parameters", ()) if p.get("trainable")]
    if trained and not now and all(p.get("dtype") in ("bfloat16", "float16") for p in trained):
        now = "bf16"
    return 1 / (1 - float(found["share"]) * (1 - traffic.share(compress, of=str(now))))


def _update(found: Found, run: Run) -> tuple[str, str]:
    start = run.first.start
    shares_gradients = start["world_size"] > 1 and "averaging" not in start["engine"]
    optimizers = _last(run).get("optimizers") or start.get("optimizers", [])
    unfused = [o["class"] for o in optimizers if not o["fused"]]
    change = "Update less often per sample, with a bigger batch or by accumulating"
    if unfused:
        change = f"Use SGD, Adam or AdamW, which fastdp fuses, in place of {printable(unfused[0])}"
    elif shares_gradients and not start["engine"].get("shard"):
        change = "Pass shard=True to fuse(), so that each rank updates only its share"
    # The time includes gathering the weights.
    elif shares_gradients and _on_gpu(run) and start["engine"].get("overlap") != "forward":
        change = 'Hide it under the next forward pass with overlap="forward", or raise the batch'
    return "each step is the optimizer's update.", change


def _host(found: Found, run: Run) -> tuple[str, str]:
    outside = min(rank["seconds"]["other"] for rank in found["ranks"])
    if _on_gpu(run) and outside < found["share"] * found["step_seconds"] / 2:
        return (
            "each step, the GPU waits for Python to launch its kernels.",
            "Raise the batch size or use torch.compile, and keep .item() and .cpu() out of the "
            "model",
        )
    blind = "" if _last(run).get("loader") else "; wrap the loader in Monitor.batches to time it"
    return (
        "each step is Python outside the loader, the model and the optimizer.",
        f"Profile the loop and its callbacks, and log or compute metrics less often{blind}",
    )


def _setting(run: Run, name: str) -> str:
    value = run.first.start["config"].get(name)
    return f" ({name} is {printable(str(value))})" if value else ""


def _test(found: Found, run: Run) -> tuple[str, str]:
    often, long = _setting(run, "test_interval"), _setting(run, "test_iter")
    return "the time goes to testing.", f"Test less often{often} or on fewer batches{long}"


def _snapshot(found: Found, run: Run) -> tuple[str, str]:
    often = _setting(run, "snapshot")
    return "the time goes to snapshots.", f"Take them less often{often}, or on a faster disk"


def _compute(found: Found, run: Run) -> tuple[str, str]:
    return (
        "each step is forward and backward, and no other part takes a quarter.",
        "To go faster, make the model cheaper (bf16 autocast, torch.compile) or add ranks",
    )


_WORDS = {
    "input": _input,
    "communication": _communication,
    "update": _update,
    "host": _host,
    "test": _test,
    "snapshot": _snapshot,
    "compute": _compute,
}


def _evidence(found: Found, run: Run, slow: Slow) -> list[str]:
    ordered = sorted(found["shares"].items(), key=lambda item: -item[1])
    shares = ", ".join(f"{cause} {share:.0%}" for cause, share in ordered if share >= 0.005)
    lines = [f"A step takes {_ms(found['step_seconds'])} (mean of {found['steps']}): {shares}."]
    for rank, (part, seconds) in list(slow.items())[:4]:
        host = printable(str(run.workers[rank].start["environment"].get("host")))
        lines.append(
            f"Rank {rank}, on {host}, spends {_ms(seconds)} more {_IN_PART[part]} than is typical."
        )
    if found["bottleneck"] == "input" and (depth := _last(run).get("queue_depth")) is not None:
        lines.append(f"The prefetch queue holds {depth:.1f} batches when the next one is wanted.")
    if found["gpu_utilization"] is not None:
        power = run.gpu_mean("power_watts")
        drawing = f", drawing {power:.0f} W" if power else ""
        lines.append(f"GPU utilisation is {found['gpu_utilization']:.0%}{drawing}.")
    if (missing := run.first.start["world_size"] - len(found["ranks"])) > 0:
        lines.append(f"{missing} of {run.first.start['world_size']} ranks have reported no step.")
    if found["steps"] < _FEW_STEPS:
        lines.append("So few steps may still be warming up.")
    if found["status"] != "finished":
        when = datetime.datetime.fromtimestamp(run.last_time).strftime("%Y-%m-%d %H:%M:%S")
        state = "failed" if found["status"] == "failed" else "is still going, or was killed"
        lines.append(f"The run {state}. Its last record is from {when}.")
    return lines
