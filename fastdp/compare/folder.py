"""The folder of one run, through which the command and the script's processes talk.

Each machine has its own. The command holds a lock in it for as long as the script may live.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Report = dict[str, Any]

_CACHE = re.compile(r"\.cache|\.triton|__pycache__|torchinductor_.*")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        # The file guard, which can import nothing of fastdp, fills these three.
        self._stand_ins = path / "stand-ins"  # what the script has saved over existing files
        self._made = path.parent / "made"  # a note of each path that any run has made
        self._training = path / "training"  # the same for this run, since its first step

    # For the command

    @contextlib.contextmanager
    def opened(self, steps: int) -> Iterator[None]:
        for folder in (self._stand_ins, self._made):
            folder.mkdir(parents=True, exist_ok=True)
        (self.path / "steps").write_text(str(steps))
        try:
            with open(self.path / "lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        finally:
            shutil.rmtree(self._stand_ins, ignore_errors=True)  # checkpoints may fill the disk
            self._remove_what_training_made()

    def _remove_what_training_made(self) -> None:
        """Or the next run, or a real one, might resume from its checkpoints.

        Only the very paths that were new, so a folder stays if anything else has got into it.
        """
        for path in reversed(_noted_in(self._training)):
            with contextlib.suppress(OSError):
                path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()

    def reports(self) -> list[Report]:
        """Of this machine's ranks that have been stopped."""
        return [json.loads(path.read_text()) for path in self.path.glob("*.report")]

    def progress(self) -> list[int]:
        """The steps so far of each rank that has wrapped a model."""
        return [path.stat().st_size for path in self.path.glob("*.progress")]

    def left_behind(self) -> list[Path]:
        """The files and folders that any run has made, other than temporary ones."""
        made, temporary = _noted_in(self._made), self.path.resolve().parents[1]
        known = set(made)
        outermost = (path for path in made if known.isdisjoint(path.parents))
        return [path for path in outermost if path.parent != temporary or temporary == Path.cwd()]

    def output(self, process: int) -> Path:
        return self.path / f"{process}.output"

    # For both

    def weights(self, rank: int, moment: str) -> Path:
        return self.path / f"{rank}.{moment}"

    # For a rank

    def steps(self) -> int:
        return int((self.path / "steps").read_text())

    def note_progress(self, rank: int, steps: int) -> None:
        if steps == 1:
            self._training.mkdir(exist_ok=True)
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


def _noted_in(notes: Path) -> list[Path]:
    """Those that are still there, and are no cache that the next run would have to fill again."""
    paths = (Path(os.fsdecode(note.read_bytes())) for note in notes.glob("*"))
    found = (path for path in paths if path.is_absolute() and os.path.lexists(path))
    return sorted(path for path in found if not any(map(_CACHE.fullmatch, path.parts)))
