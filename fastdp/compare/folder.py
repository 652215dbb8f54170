"""The folder of one run, through which the command and the script's processes talk.

Each machine has its own. The command holds a lock in it for as long as the script may live.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Report = dict[str, Any]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        # The file guard, which can import nothing of fastdp, has these two names too.
        self._stand_ins, self._made = path / "stand-ins", path.parent / "made"

    # For the command

    @contextlib.contextmanager
    def opened(self, steps: int) -> Iterator[None]:
        for folder in (self._stand_ins, self._made):
            folder.mkdir(parents=True, exist_ok=True)
        (self.path / "steps").write_text(str(steps))
        with open(self.path / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        for stand_in in self._stand_ins.iterdir():  # checkpoints may fill the disk
            stand_in.unlink()

    def reports(self) -> list[Report]:
        """Of this machine's ranks that have been stopped."""
        return [json.loads(path.read_text()) for path in self.path.glob("*.report")]

    def progress(self) -> list[int]:
        """The steps so far of each rank that has wrapped a model."""
        return [path.stat().st_size for path in self.path.glob("*.progress")]

    def made(self) -> list[Path]:
        """The files and folders that any run has made, and that are still there."""
        paths = (Path(os.fsdecode(note.read_bytes())) for note in self._made.iterdir())
        return sorted(path for path in paths if path.is_absolute() and os.path.lexists(path))

    def output(self, process: int) -> Path:
        return self.path / f"{process}.output"

    # For both

    def weights(self, rank: int, moment: str) -> Path:
        return self.path / f"{rank}.{moment}"

    # For a rank

    def steps(self) -> int:
        return int((self.path / "steps").read_text())

    def note_progress(self, rank: int, steps: int) -> None:
        with open(self.path / f"{rank}.progress", "ab") as file:
            file.truncate(steps)

    def report(self, report: Report) -> None:
        partial = self.path / f"{os.getpid()}.partial"
        partial.write_text(json.dumps(report))
        partial.rename(partial.with_suffix(".report"))

    def wait_until_closed(self) -> None:
        """Or until the command has died."""
        with open(self.path / "lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
