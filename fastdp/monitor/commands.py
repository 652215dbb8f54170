"""`fastdp env`, `fastdp diagnose` and `fastdp report`."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from fastdp import files
from fastdp.errors import InputError
from fastdp.monitor import diagnosis, environment, records
from fastdp.monitor.run import Run, runs_in

REPORT_NAME = "report.html"


def env(*, as_json: bool) -> None:
    found = environment.environment()
    print(json.dumps(found, indent=2) if as_json else environment.as_text(found))


def diagnose(*, folder: Path, as_json: bool) -> None:
    found = diagnosis.diagnose(_runs(folder)[-1])
    print(json.dumps(found, indent=2) if as_json else diagnosis.as_text(found))


def report(*, folders: Sequence[Path], output: Path | None) -> None:
    try:
        from fastdp.monitor.report import page
    except ImportError as error:
        raise InputError(
            f"The report needs matplotlib ({error}). Run: pip install matplotlib"
        ) from None

    # Each is named by what sets it apart from the others.
    paths = {Path(os.path.abspath(folder)): _runs(folder) for folder in folders}
    shared = os.path.commonpath([path.parent for path in paths])
    text = page({os.path.relpath(path, shared): runs for path, runs in paths.items()})
    if output is None:
        alone = len(paths) == 1 and folders[0].is_dir()
        output = folders[0] / REPORT_NAME if alone else Path(REPORT_NAME)
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        # Which also keeps a slip of the hand from overwriting a run's statistics or a snapshot.
        raise InputError(f"--output is {files.shown(output)}. Name a file that ends in .html.")
    files.prepare_folder(output.parent, "--output")
    files.write_atomically(output, text.encode(errors="replace"))
    print(files.shown(output))


def _runs(folder: Path) -> list[Run]:
    if runs := runs_in(records.read(folder)):
        return runs
    raise InputError(
        f"The run in {files.shown(folder)} has not recorded a step. Try again once it has made one."
    )
