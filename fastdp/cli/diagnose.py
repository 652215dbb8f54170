"""`fastdp diagnose`."""

import argparse
import json
from pathlib import Path

from fastdp.monitor import diagnosis
from fastdp.monitor.run import read_runs

SUMMARY = "say what holds a run back, and what to change"


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", type=Path, help="the run's folder")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON")


def run(*, folder: Path, as_json: bool) -> None:
    found = diagnosis.diagnose(read_runs(folder)[-1])
    print(json.dumps(found, indent=2) if as_json else diagnosis.as_text(found))
