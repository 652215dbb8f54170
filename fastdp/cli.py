"""The `fastdp` command: its options, and how errors reach the terminal."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from fastdp.bench import formats
from fastdp.bench.command import DTYPES, bench
from fastdp.bench.contenders import PEERS
from fastdp.bench.models import MODELS
from fastdp.errors import FastdpError
from fastdp.messages import warn_plainly
from fastdp.monitor.commands import diagnose, env, report
from fastdp.solver.command import train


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
    for name, summary, define in (
        ("train", "train a net as a Caffe solver file says", _define_train),
        ("bench", "time a training step, beside DDP and others", _define_bench),
        ("env", "describe this machine and this build", _define_env),
        ("diagnose", "say what holds a run back, and what to change", _define_diagnose),
        ("report", "write an HTML page about one or more runs", _define_report),
    ):
        define(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))

    options = vars(parser.parse_args(words))
    warn_plainly()
    try:
        options.pop("run")(**options)
    except FastdpError as error:
        print(f"fastdp: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("fastdp: interrupted", file=sys.stderr)
        return 130
    return 0


def _define_devices(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--gpus", metavar="0,1", help="run on these GPUs, or on all")
    where.add_argument("--ranks", metavar="N", type=_count, help="run on CPUs, in N processes")


def _define_train(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=train)
    parser.add_argument("solver", help="the solver file")
    _define_devices(parser)
    parser.add_argument("--net", metavar="F", help="a Python net file, in place of the solver's")
    start = parser.add_mutually_exclusive_group()
    start.add_argument(
        "--snapshot",
        metavar="F",
        dest="snapshot_path",
        type=Path,
        help="go on from this snapshot or .solverstate",
    )
    start.add_argument(
        "--resume", action="store_true", help="go on from the newest snapshot, if there is one"
    )
    parser.add_argument(
        "--weights",
        metavar="F",
        action="append",
        default=[],
        help="start from the matching layers of a snapshot, safetensors or .caffemodel file",
    )
    parser.add_argument(
        "--set",
        metavar="FIELD=VALUE",
        dest="settings",
        action="append",
        default=[],
        help="replace a field of the solver file; may be repeated",
    )
    parser.add_argument(
        "--average-every",
        metavar="K",
        type=_count,
        help="for slow links: average the weights every K steps, and not the gradients at each",
    )
    parser.add_argument(
        "--run-dir", metavar="D", type=Path, help="a folder for the log and the statistics"
    )
    parser.add_argument(
        "--tensorboard",
        action="store_true",
        help="also write TensorBoard's files to the run folder",
    )
    parser.add_argument(
        "--timing", action="store_true", help="print each layer's time, and the exposed allreduce"
    )


def _define_bench(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=bench)
    parser.add_argument(
        "--model", metavar="M", required=True, help=f"{', '.join(MODELS)}, or a Python net file"
    )
    _define_devices(parser)
    parser.add_argument(
        "--batch-size", metavar="B", type=_count, help="on each rank; by default the model's own"
    )
    parser.add_argument(
        "--dtype", metavar="D", default="float32", help=f"of the weights: {', '.join(DTYPES)}"
    )
    parser.add_argument("--forward-only", action="store_true", help="time inference")
    parser.add_argument(
        "--against", metavar=",".join(PEERS), default="", help="time these too, in turns"
    )
    parser.add_argument(
        "--steps", metavar="N", type=_count, default=30, help="timed steps of each (default: 30)"
    )
    parser.add_argument(
        "--format", dest="format_name", choices=formats.FORMATS, default="table", help="of stdout"
    )


def _define_env(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=env)
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON")


def _define_diagnose(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=diagnose)
    parser.add_argument("folder", metavar="RUN", type=Path, help="the run's folder")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON")


def _define_report(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=report)
    parser.add_argument("folders", metavar="RUN", type=Path, nargs="+", help="a run's folder")
    parser.add_argument(
        "-o",
        "--output",
        metavar="F",
        type=Path,
        help="by default report.html, in the run's folder or, for several runs, here",
    )


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more; got {text!r}")
    return int(text)
