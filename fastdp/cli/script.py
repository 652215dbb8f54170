"""The user's script, for the commands that run one: its command line, and the devices it sees."""

import argparse
import os
import re
import sys

import torch

from fastdp import files
from fastdp.cli import devices
from fastdp.errors import InputError


def define_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{parser.prog} [options] (script.py | -m module) [arguments ...]"
    parser.add_argument(
        "words", metavar="script.py", nargs=argparse.REMAINDER, help="and then its own arguments"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module instead")
    devices.define_options(parser)


def checked(words: list[str], is_module: bool) -> list[str]:
    """The script or module, and then its arguments."""
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise InputError("Name the script to run, after the options and before its own arguments.")
    if not is_module and not os.path.exists(words[0]):
        fix = "To split any optimizer, write --shard=all." if words[0] == "all" else ""
        raise InputError(
            f"There is no script {files.shown(words[0])}. {fix or 'For a module, pass -m.'}"
        )
    return words


def command(words: list[str], is_module: bool) -> list[str]:
    return [sys.executable, *_interpreter_flags(), "-m" if is_module else "--", *words]


def _interpreter_flags() -> list[str]:
    """The flags of this interpreter, such as the -u that torchrun passes."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise InputError("Under -E, -I or -S, Python would not load fastdp. Leave that flag out.")
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags and re.fullmatch(r"-[a-zA-Z]*m", flags[-1]):  # the -m of `-m fastdp`, or `-um`
        flags[-1] = flags[-1].removesuffix("m")
    return [flag for flag in flags if flag != "-"]


def device_variables(chosen: list[torch.device]) -> dict[str, str]:
    """The script picks its own device, so it is shown only those that were chosen."""
    if not chosen:
        return {}
    if chosen[0].type == "cpu":
        # Without this, Accelerate and Trainer would train a separate model on each CPU rank.
        return {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"}
    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[gpu.index] if visible else str(gpu.index) for gpu in chosen]
    return {"CUDA_VISIBLE_DEVICES": ",".join(names)}
