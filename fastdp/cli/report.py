"""`fastdp report`."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from fastdp import files
from fastdp.errors import InputError
from fastdp.monitor.run import read_runs

SUMMARY = "write an HTML page about one or more runs"
REPORT_NAME = "report.html"


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="RUN", type=Path, nargs="+", help="a run's folder")
    parser.add_argument(
        "-o",
        "--output",
        metavar="F",
        type=Path,
        help="by default report.html, in the run's folder or, for several runs, here",
    )


def run(*, folders: Sequence[Path], output: Path | None) -> None:
    try:
        from fastdp.monitor.report import page
    except ImportError as error:
        raise InputError(
            f"The report needs matplotlib ({error}). Run: pip install matplotlib"
        ) from None

    # Each is named by what sets it apart from the others.
    paths = {Path(os.path.abspath(folder)): read_runs(folder) for folder in folders}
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
