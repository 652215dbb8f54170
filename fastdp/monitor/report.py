"""One HTML page about one or more runs. It has no script, and loads nothing."""

import html
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fastdp.messages import printable
from fastdp.monitor import charts, environment
from fastdp.monitor.diagnosis import diagnose
from fastdp.monitor.records import Record
from fastdp.monitor.run import Run

# A folder's name, and its runs, oldest first.
Folders = dict[str, list[Run]]

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #111827; background: #fff;
       max-width: 1040px; margin: 0 auto; padding: 20px 24px; overflow-wrap: anywhere; }
h1 { font-size: 22px; margin: 0 0 12px; }
h2 { font-size: 17px; margin: 22px 0 8px; }
h3, figcaption { font-size: 14px; font-weight: 600; margin: 0; }
.verdict { border-left: 4px solid #ea580c; background: #fff7ed; padding: 10px 16px;
           margin: 10px 0; }
.verdict.compute { border-color: #16a34a; background: #f0fdf4; }
.verdict p { font-size: 16px; margin: 4px 0; }
.verdict ul { color: #4b5563; font-size: 13px; margin: 0; padding-left: 18px; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr));
          gap: 8px 24px; }
figure { margin: 0; }
svg { width: 100%; height: auto; }
table { border-collapse: collapse; font-size: 13px; width: 100%; margin: 4px 0 12px; }
th, td { text-align: left; vertical-align: top; padding: 3px 12px 3px 0;
         border-bottom: 1px solid #e5e7eb; }
th { color: #4b5563; font-weight: 500; width: 22%; }
summary { cursor: pointer; font-size: 14px; margin: 4px 0; }
pre { font-size: 12px; overflow-x: auto; }
"""


def _text(value: object) -> str:
    """Everything that is not our own markup goes through here."""
    return html.escape(printable(str(value)))


def page(folders: Folders) -> str:
    splits = [
        (f"{name}: rank {rank}" if len(folders) > 1 else f"rank {rank}", split)
        for name, runs in folders.items()
        for rank, split in runs[-1].step_splits().items()
    ]
    body = [
        "<h1>Training report</h1>",
        *(_verdict(name, diagnose(runs[-1])) for name, runs in folders.items()),
        '<h2>Progress</h2><div class="charts">',
        *_figures(folders),
        f"</div><h2>Time per rank</h2>{charts.bars(splits)}<h2>Environment</h2>",
        *(part for name, runs in folders.items() for part in _setting(name, runs[-1])),
    ]
    return "\n".join(
        [
            '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<meta http-equiv="Content-Security-Policy" '
            "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
            f"<title>fastdp: {_text(', '.join(folders))}</title>",
            f"<style>{_STYLE}</style></head><body>",
            *body,
            "</body></html>\n",
        ]
    )


def _verdict(name: str, found: dict[str, Any]) -> str:
    evidence = "".join(f"<li>{_text(line)}</li>" for line in found["evidence"])
    return (
        f'<section class="verdict {found["bottleneck"]}">'
        f"<h3>{_text(name)}: the bottleneck is {found['bottleneck']}</h3>"
        f"<p>{_text(found['summary'])}</p><ul>{evidence}</ul></section>"
    )


def _figures(folders: Folders) -> Iterator[str]:
    def names(kind: str) -> list[str]:
        every = (run for runs in folders.values() for run in runs)
        return list({name: None for run in every for r in _of(run, kind) for name in r["scalars"]})

    def figure(title: str, kind: str, value: Callable[[Record], Any], total: bool = False) -> str:
        curves = {name: _curve(runs, kind, value, total) for name, runs in folders.items()}
        if not any(steps for steps, _ in curves.values()):
            return ""
        chart = charts.lines(curves, from_zero=total)
        return f"<figure><figcaption>{_text(title)}</figcaption>{chart}</figure>"

    def scalar(name: str) -> Callable[[Record], Any]:
        return lambda record: record["scalars"].get(name)

    yield figure("Loss", "intervals", scalar("loss"))
    yield from (figure(f"Test: {name}", "tests", scalar(name)) for name in names("tests"))
    yield figure("Learning rate", "intervals", scalar("lr"))
    samples = figure(
        "Samples per second, all ranks", "intervals", lambda r: r.get("samples_per_second"), True
    )
    yield samples or figure("Steps per second", "intervals", lambda r: r["steps"] / r["seconds"])
    yield figure("GPU utilisation", "intervals", lambda r: r.get("gpu", {}).get("utilization"))
    for name in names("intervals"):
        if name not in ("loss", "lr"):
            yield figure(f"Training: {name}", "intervals", scalar(name))


def _of(run: Run, kind: str) -> Iterator[Record]:
    for worker in run.workers.values():
        yield from (record for record in getattr(worker, kind) if record.get("steps") != 0)


def _curve(runs: list[Run], kind: str, value: Callable[[Record], Any], total: bool) -> charts.Curve:
    """The mean over ranks, or the total. A resumed run replaces what it has done again."""
    points: dict[int, float] = {}
    for run in runs:
        points = {step: v for step, v in points.items() if step <= run.first.start["step"]}
        by_step = defaultdict(list)
        for record in _of(run, kind):
            if (number := value(record)) is not None:
                by_step[record["step"]].append(float(number))
        scale = run.first.start["world_size"] if total else 1
        for step, numbers in by_step.items():
            finite = all(map(math.isfinite, numbers))
            points[step] = scale * statistics.fmean(numbers) if finite else math.nan
    return sorted(points), [points[step] for step in sorted(points)]


def _table(rows: Iterable[tuple[str, object]]) -> str:
    cells = (f"<tr><th>{_text(label)}</th><td>{_text(value)}</td></tr>" for label, value in rows)
    return f"<table>{''.join(cells)}</table>"


def _folded(title: str, markup: str) -> str:
    return f"<details><summary>{_text(title)}</summary>{markup}</details>"


def _setting(name: str, run: Run) -> Iterator[str]:
    start = run.first.start
    model, engine = start["model"], start["engine"]
    options = ", ".join(f"{key}={value}" for key, value in engine.items())
    facts = [
        ("Model", f"{model['class']}, {model['count']:,} parameters"),
        ("Ranks", f"{start['world_size']} on {start['device'].partition(':')[0]}; {options}"),
    ]
    machines = {w.start["environment"]["host"]: w for w in reversed(run.workers.values())}
    yield f"<h3>{_text(name)}</h3>{_table([*facts, *environment.rows(start['environment'])])}"
    for host, worker in reversed(machines.items()):
        if worker is not run.first:
            yield _folded(f"Host {host}", _table(environment.rows(worker.start["environment"])))
    if smi := start["environment"].get("nvidia_smi"):
        yield _folded("nvidia-smi", f"<pre>{html.escape(smi)}</pre>")
    if start["config"]:
        yield _folded("Settings", _table(start["config"].items()))
    yield _folded("Parameters", _table((p["name"], p["shape"]) for p in model["parameters"]))
