"""`fastdp run`: becomes `python script.py`, with fastdp in DistributedDataParallel's place.

The script gets a fresh interpreter. So its arguments, `__main__`, exit status and signals are
Python's own, and it can still set the variables that torch reads when it is imported.
"""

import argparse
import os
import re
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

import torch

from fastdp import files
from fastdp.cli import devices, schedule
from fastdp.cli.arguments import count
from fastdp.dropin import settings
from fastdp.errors import InputError
from fastdp.launch import commands, torchrun
from fastdp.launch.anonymous_file import AnonymousFile
from fastdp.parallel.options import Averaging

SUMMARY = "run an unchanged script, with fastdp in DistributedDataParallel's place"


def define(parser: argparse.ArgumentParser) -> None:
    parser.usage = "fastdp run [options] (script.py | -m module) [arguments ...]"
    parser.add_argument(
        "words", metavar="script.py", nargs=argparse.REMAINDER, help="and then its own arguments"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module instead")
    devices.define_options(parser)
    parser.add_argument(
        "--run-dir", metavar="D", type=Path, help="record statistics there, for fastdp diagnose"
    )
    parser.add_argument(
        "--caffe",
        action="store_true",
        help="make `import caffe` fastdp's, even if there is another",
    )
    engine = schedule.define_options(parser)
    engine.add_argument("--timeout", metavar="S", type=float, help="the longest wait for a rank")
    for flag, meaning in (
        ("--forward-sync-buffers", "take rank 0's buffers before each forward pass"),
        ("--master-weights", "update bf16 and fp16 weights through an fp32 copy"),
    ):
        engine.add_argument(flag, action=argparse.BooleanOptionalAction, help=meaning)
    engine.add_argument(
        "--average-every", metavar="K", type=count, help="average the weights every K steps"
    )


def run(
    *,
    words: list[str],
    is_module: bool,
    gpus: str | None,
    ranks: int | None,
    average_every: int | None,
    caffe: bool,
    **options: Any,
) -> NoReturn:
    command = [sys.executable, *_interpreter_flags(), *_target(words, is_module)]
    averaging = Averaging(average_every) if average_every else None
    variables = settings.variables_for(options | {"averaging": averaging})
    chosen = devices.choose(gpus, ranks) if gpus or ranks else []
    if options["run_dir"]:
        files.prepare_folder(options["run_dir"], "--run-dir")
    as_caffe = "always" if caffe else "if there is no other"
    os.environ.update(variables | _device_variables(chosen) | {settings.AS_CAFFE: as_caffe})
    if chosen and not torchrun.is_launched():
        _exit_like(commands.run_ranks(command, len(chosen)))
    if torchrun.rank_and_size()[0] == 0:
        used = AnonymousFile()
        used.keep_across_exec()
        os.environ[settings.USED] = used.address
    os.execv(sys.executable, command)


def _target(words: list[str], is_module: bool) -> list[str]:
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise InputError("Name the script to run: fastdp run [options] script.py [arguments].")
    if not is_module and not os.path.exists(words[0]):
        raise InputError(f"There is no script {files.shown(words[0])}. For a module, pass -m.")
    return ["-m" if is_module else "--", *words]


def _interpreter_flags() -> list[str]:
    """The flags of this interpreter, such as the -u that torchrun passes."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise InputError("Under -E, -I or -S, Python would not load fastdp. Leave that flag out.")
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags and re.fullmatch(r"-[a-zA-Z]*m", flags[-1]):  # the -m of `-m fastdp`, or `-um`
        flags[-1] = flags[-1].removesuffix("m")
    return [flag for flag in flags if flag != "-"]


def _device_variables(chosen: list[torch.device]) -> dict[str, str]:
    """The script picks its own device, so it is shown only those that were chosen."""
    if not chosen:
        return {}
    if chosen[0].type == "cpu":
        # Without this, Accelerate and Trainer would train a separate model on each CPU rank.
        return {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"}
    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[gpu.index] if visible else str(gpu.index) for gpu in chosen]
    return {"CUDA_VISIBLE_DEVICES": ",".join(names)}


def _exit_like(code: int) -> NoReturn:
    """A negative code is the signal that killed a rank."""
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)
