"""Lets the commands that Caffe also has take its spelling of options."""

import argparse
from collections.abc import Sequence

COMMANDS = ("train", "test", "time", "device_query", "convert_imageset", "compute_image_mean")

_TRUTHS = dict.fromkeys(("1", "t", "true", "y", "yes"), True)
_TRUTHS |= dict.fromkeys(("0", "f", "false", "n", "no"), False)
_SWITCHES = ("gray", "shuffle", "encoded", "check_size")
_RENAMED = {"gpu": "gpus", "log_dir": "run-dir"}
# glog's, which choose where its lines go. Ours always go to stderr.
_LOG_SWITCHES = ("logtostderr", "alsologtostderr", "colorlogtostderr")
_LOG_LEVELS = ("minloglevel", "stderrthreshold", "v")
# Scripts pass an empty variable for these, which in Caffe is the same as none.
_MAY_BE_EMPTY = ("gpus", "snapshot", "weights", "stage", "phase", "run-dir", "encode_type")


def respelled(words: Sequence[str]) -> list[str]:
    """The words after a command, in argparse's spelling: `-gpu=0` becomes `--gpus=0`."""
    result, remaining = [], list(words)
    while remaining and remaining[0] != "--":
        word = remaining.pop(0)
        name, has_value, value = word.lstrip("-").partition("=")
        if not word.startswith("-") or not name[:1].isalpha() or word == "-h":
            result.append(word)
            continue
        name = _RENAMED.get(name, name)
        if name in (*_LOG_LEVELS, *_MAY_BE_EMPTY) and not has_value and remaining:
            if remaining[0].startswith("-"):
                result.append(f"--{name}")  # argparse will ask for the value
                continue
            has_value, value = "=", remaining.pop(0)
        is_off = _TRUTHS.get(value.lower()) is False or name.startswith("no")
        if name.removeprefix("no") in _SWITCHES and (not has_value or value.lower() in _TRUTHS):
            result += [] if is_off else [f"--{name}"]
        elif name.removeprefix("no") not in (*_LOG_SWITCHES, *_LOG_LEVELS) and (
            value or not has_value or name not in _MAY_BE_EMPTY
        ):
            result.append(f"--{name}{has_value}{value}")
    return result + remaining


def define_backend(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument(
        "--backend", type=str.lower, choices=("lmdb", "leveldb"), default="lmdb", help=meaning
    )
