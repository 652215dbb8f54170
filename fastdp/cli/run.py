"""`fastdp run`: becomes `python script.py`, with fastdp in DistributedDataParallel's place.

The script gets a fresh interpreter. So its arguments, `__main__`, exit status and signals are
Python's own, and it can still set the variables that torch reads when it is imported.
"""

import argparse
import os
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from fastdp import files
from fastdp.cli import devices, engine, script
from fastdp.dropin import settings
from fastdp.launch import commands, torchrun
from fastdp.launch.anonymous_file import AnonymousFile
from fastdp.parallel import tally

SUMMARY = "run an unchanged script, with fastdp in DistributedDataParallel's place"


def define(parser: argparse.ArgumentParser) -> None:
    script.define_options(parser)
    parser.add_argument(
        "--run-dir", metavar="D", type=Path, help="record statistics there, for fastdp diagnose"
    )
    parser.add_argument(
        "--caffe",
        action="store_true",
        help="make `import caffe` fastdp's, even if there is another",
    )
    parser.add_argument("--quiet", action="store_true", help="leave out the closing line")
    engine.define_options(parser, for_script=True)


def run(
    *,
    words: list[str],
    is_module: bool,
    gpus: str | None,
    ranks: int | None,
    run_dir: Path | None,
    caffe: bool,
    quiet: bool,
    **flags: Any,
) -> NoReturn:
    command = script.command(script.checked(words, is_module), is_module)
    variables = settings.variables_for(engine.options_of(flags) | {"run_dir": run_dir})
    chosen = devices.choose(gpus, ranks) if gpus or ranks else []
    if run_dir:
        files.prepare_folder(run_dir, "--run-dir")
    variables[settings.AS_CAFFE] = "always" if caffe else "if there is no other"
    variables[tally.CLOSING_LINE] = "" if quiet else "on"
    used = AnonymousFile()
    used.keep_across_exec()
    variables |= {settings.USED: used.address, settings.IS_SCRIPT: "yes"}
    os.environ.update(variables | script.device_variables(chosen))
    if chosen and not torchrun.is_launched():
        _exit_like(commands.run_ranks(command, len(chosen)))
    os.execv(sys.executable, command)


def _exit_like(code: int) -> NoReturn:
    """A negative code is the signal that killed a rank."""
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)
