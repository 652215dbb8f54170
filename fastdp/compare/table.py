"""Writes a comparison for people: the table, what to know about it, and the command to use."""

import os
import textwrap
from collections.abc import Iterator

import torch

from fastdp.bench.race import LEAST_GAIN, TOLERANCE
from fastdp.compare.comparison import Result, Row
from fastdp.messages import listed, printable

_WIDTH = 100
# The share of DDP's peak memory below which a saving is worth a command of its own.
_LEAST_SAVING = 0.9


def as_text(result: Result) -> str:
    device, ranks = result["device"], result["ranks"]
    hardware = result["environment"]["cpu"]["name"] if device == "cpu" else device
    transport = result["runs"][1]["transport"]
    hardware += f", transport {transport}" if transport else ""
    heading = (
        f"{result['parameters']:,} parameters, {ranks} rank{'s' * (ranks > 1)} on "
        f"{printable(hardware)}; the last {result['timed_steps']} of {result['steps']} steps"
    )
    parts = [heading, "\n".join(_table(result))]
    parts += ["\n".join(map(_wrapped, _notes(result))), "\n".join(_advice(result))]
    return "\n\n".join(filter(None, parts))


def _wrapped(text: str) -> str:
    first, *output = text.split("\n")
    return "\n".join([textwrap.fill(first, _WIDTH, break_on_hyphens=False), *output])


def _figure(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _table(result: Result) -> Iterator[str]:
    memory = "peak MiB" if result["device"] == "cpu" else "peak GPU MiB"
    lines = [["", "ms a step", "quartiles", "speed-up", memory, "MiB sent", "weight gap"]]
    for row in result["runs"]:
        if row["median_ms"] is None:
            lines.append([row["name"], "failed"])
            continue
        is_ddp, sent, gap = row["name"] == "ddp", row["bytes_sent"], row["weight_gap"]
        speed_up = "none" if row["verdict"] == "same" else f"{row['speed_up']:.2f}x"
        cells = [_figure(row["median_ms"]), " - ".join(map(_figure, row["quartiles_ms"]))]
        cells += ["" if is_ddp else speed_up, _figure(row["peak_bytes"] / 2**20)]
        cells += ["?" if sent is None else _figure(sent / 2**20)]
        cells += ["" if is_ddp else "?" if gap is None else f"{gap:.1e}" if gap else "0"]
        lines.append([row["name"], *cells])
    widths = [max(len(line[n]) for line in lines if n < len(line)) for n in range(len(lines[0]))]
    for name, *cells in lines:
        aligned = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=False))
        yield "   ".join([name.ljust(widths[0]), *aligned]).rstrip()


def _notes(result: Result) -> Iterator[str]:
    rows, own_gap = result["runs"], result["repeat"]["weight_gap"]
    if rows[0]["error"]:
        yield "Under DDP too, the weights are no longer finite, so they cannot be compared."
    elif own_gap is None:
        yield (
            "The script is not repeatable: its two runs under DDP did not start from the same "
            "weights, so the weights cannot be compared. It may seed itself from the clock, or "
            "resume from a checkpoint that an earlier run wrote."
        )
    elif own_gap:
        yield (
            f"The script is not repeatable: its two runs under DDP have a weight gap of "
            f"{own_gap:.1e}, so a gap of about that size says nothing."
        )
    said = set()
    for row in rows[1:]:
        gap, own_error = row["weight_gap"] or 0, row["error"] not in (None, rows[0]["error"])
        for note in [row["error"]] * own_error + row["notes"]:
            if note not in said:
                said.add(note)
                yield f"With {row['name']}, {note}"
        is_far = own_gap is not None and gap > max(TOLERANCE[torch.float32], 10 * own_gap)
        if is_far and not row["changes_numbers"]:
            yield (
                f"With {row['name']}, the weights end {gap:.0%} as far from DDP's as they have "
                "moved. If the training only amplifies rounding errors, fewer --steps shrink that."
            )
    if paths := result["new_files"]:
        yield f"The script has left these behind: {listed(map(os.path.relpath, paths))}."


def _fastest(rows: list[Row], at_least: float = 0) -> Row | None:
    """A later row has more flags, so it must be clearly faster than an earlier one."""
    best = None
    for row in rows:
        if row["verdict"] == "faster" and row["speed_up"] > LEAST_GAIN * at_least:
            best, at_least = row, row["speed_up"]
    return best


def _advice(result: Result) -> Iterator[str]:
    ddp, *rows = result["runs"]
    rows = [row for row in rows if row["ms"] and row["error"] in (None, ddp["error"])]
    exact = [row for row in rows if not row["changes_numbers"]]
    best = _fastest(exact)
    lossy = _fastest([r for r in rows if r["changes_numbers"]], best["speed_up"] if best else 0)
    peak = min(ddp["peak_bytes"], result["repeat"]["peak_bytes"] or ddp["peak_bytes"])
    smallest = min(exact, key=lambda row: row["peak_bytes"], default=None)
    to_beat = _LEAST_SAVING * min(peak, best["peak_bytes"] if best else peak)

    def share(row: Row) -> str:
        return f"{row['peak_bytes'] / ddp['peak_bytes']:.0%}"

    if best:
        saving = f", in {share(best)} of its memory" * (best["peak_bytes"] < _LEAST_SAVING * peak)
        yield f"For {best['speed_up']:.2f}x DDP's speed{saving}:"
        yield f"    {printable(best['command'])}"
    elif not lossy:
        yield _wrapped(_why_nothing_gains(result) if rows else "No run under fastdp has succeeded.")
    if lossy:
        yield (
            f"For {lossy['speed_up']:.2f}x DDP's speed, with numbers that differ from DDP's, so "
            "check your loss:"
        )
        yield f"    {printable(lossy['command'])}"
    if smallest and smallest["peak_bytes"] < to_beat:
        yield f"To train in {share(smallest)} of DDP's memory:"
        yield f"    {printable(smallest['command'])}"


def _why_nothing_gains(result: Result) -> str:
    first, second = map(_figure, result["repeat"]["medians_ms"])
    text = (
        f"Nothing here is faster than DDP beyond the noise: its own two runs took {first} and "
        f"{second} ms a step."
    )
    if found := result["diagnosis"]:
        ours = found["shares"]["communication"] + found["shares"]["update"]
        text += (
            f" fastdp can shorten only the communication and the update, which take {ours:.0%} of "
            f"its step. {found['summary']}"
        )
    return text
