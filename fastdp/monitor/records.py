"""The statistics file: JSON Lines, appended to by rank 0 alone. docs/diagnosis.md has the keys."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastdp.errors import InputError
from fastdp.messages import printable, warn
from fastdp.monitor import schema

VERSION = 1
FILE_NAME = "stats.jsonl"

Record = dict[str, Any]


def plain(value: Any) -> Any:
    """`value` as strict JSON, where NaN and infinity become strings that `float()` reads."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if value is None or isinstance(value, str | int) else str(value)


def encode(record: Record) -> str:
    return json.dumps(record, separators=(",", ":"), allow_nan=False)


def undelivered_path(folder: Path, rank: int) -> Path:
    return folder / f"stats.rank{rank}.jsonl"


class JsonLines:
    """Each record is one unbuffered write, so a killed process loses none that it has written."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = open(path, "a+b", buffering=0)  # noqa: SIM115
        size = self._file.seek(0, os.SEEK_END)
        # A line that a crash or a full disk cut short must not swallow the next one.
        self._torn = size > 0 and os.pread(self._file.fileno(), 1, size - 1) != b"\n"

    def __call__(self, record: Record) -> None:
        line = b"\n" * self._torn + encode(record).encode() + b"\n"
        written = self._file.write(line)
        self._torn = written < len(line)
        if self._torn:
            raise OSError("the disk is full")

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())


def read(path: Path) -> list[Record]:
    """The records of a run's folder, or of one file, each once. The run may still be going."""
    files = [path]
    if path.is_dir():
        files = [*path.glob(FILE_NAME), *sorted(path.glob("stats.rank*.jsonl"))]
    records = {(r["run"], r["rank"], r["seq"]): r for file in files for r in _read_file(file)}
    if not records:
        raise InputError(
            f"There are no statistics in {printable(str(path))}. Pass the folder that was given to "
            "fastdp train --run-dir, Solver(run_dir=) or Monitor, on rank 0's machine."
        )
    return list(records.values())


def _read_file(path: Path) -> Iterator[Record]:
    shown, damaged = printable(str(path)), 0
    try:
        lines = path.read_bytes().splitlines(keepends=True)
    except OSError as error:
        raise InputError(f"Cannot read {shown}: {error.strerror}. Pass a run's folder.") from None
    for line in lines:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        version = record.get("version") if isinstance(record, dict) else None
        if type(version) is int and version > VERSION:
            raise InputError(
                f"{shown} has records of version {version}, and this fastdp reads up to "
                f"version {VERSION}. Upgrade fastdp."
            )
        if schema.is_valid(record):
            yield record
        elif line.endswith(b"\n") and line.strip():  # the last one may be on its way
            damaged += 1
    if damaged:
        warn(f"Skipped {damaged} damaged line{'s' * (damaged > 1)} in {shown}.")
