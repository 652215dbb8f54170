"""`fastdp env`."""

import argparse
import json

from fastdp.monitor import environment

SUMMARY = "describe this machine and this build"


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON")


def run(*, as_json: bool) -> None:
    found = environment.environment()
    print(json.dumps(found, indent=2) if as_json else environment.as_text(found))
