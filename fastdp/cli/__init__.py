"""The `fastdp` command, and how its errors reach the terminal.

Each subcommand is a module with a `SUMMARY`, a function `define(parser)` that adds its options, and
a function `run` that takes those options as keywords.
"""

import argparse
import sys
from collections.abc import Sequence

from fastdp.bench import formats
from fastdp.cli import (
    bench,
    caffe_flags,
    compare,
    compute_image_mean,
    convert_imageset,
    device_query,
    diagnose,
    env,
    memory,
    report,
    run,
    test,
    time,
    train,
)
from fastdp.errors import FastdpError
from fastdp.messages import warn_plainly

_COMMANDS = (
    *(compare, run, train, test, bench, env, diagnose, report),
    *(time, device_query, convert_imageset, compute_image_mean),
)


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    status = 1
    try:
        status = _run(words)
    except SystemExit as stop:  # argparse's, after --help or a wrong option
        status = int(bool(stop.code))
        raise
    finally:
        # Judged from the words, because they may be what could not be parsed.
        if status and words[:1] == ["bench"] and {"dlbs", "--format=dlbs"} & set(words):
            print(formats.DLBS_FAILURE)
    return status


def _run(words: list[str]) -> int:
    # Abbreviations would break when an option is added.
    parser = argparse.ArgumentParser(
        prog="fastdp", description="Data-parallel training for PyTorch.", allow_abbrev=False
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        name, summary = command.__name__.rpartition(".")[2], command.SUMMARY
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(run=command.run)
        command.define(subparser)

    if words and words[0] in caffe_flags.COMMANDS:
        words = [words[0], *caffe_flags.respelled(words[1:])]
    options = vars(parser.parse_args(words))
    warn_plainly()
    try:
        with memory.explained():
            options.pop("run")(**options)
    except FastdpError as error:
        print(f"fastdp: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("fastdp: interrupted", file=sys.stderr)
        return 130
    return 0
