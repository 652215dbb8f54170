"""`fastdp bench`: checks the options, measures on every rank, and prints rank 0's result."""

import argparse
import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch

from fastdp.bench import formats, tune, workload
from fastdp.bench.contenders import OPTIMIZERS, PEERS
from fastdp.bench.measure import DTYPES, Job, measure
from fastdp.bench.models import MODELS
from fastdp.cli import devices
from fastdp.cli.arguments import count
from fastdp.cli.launch import run_on_ranks
from fastdp.errors import InputError
from fastdp.messages import did_you_mean, quoted

SUMMARY = "time a training step, beside DDP and others"

_SHORT_DTYPES = {"fp32": "float32", "float": "float32", "bf16": "bfloat16", "fp16": "float16"}


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", metavar="M", required=True, help=f"{', '.join(MODELS)}, or a net file"
    )
    devices.define_options(parser)
    parser.add_argument(
        "--batch-size", metavar="B", type=count, help="on each rank; by default the model's own"
    )
    parser.add_argument(
        "--dtype", metavar="D", default="float32", help=f"of the weights: {', '.join(DTYPES)}"
    )
    parser.add_argument(
        "--optimizer", metavar="O", default="adamw", help=f"{', '.join(OPTIMIZERS)}"
    )
    parser.add_argument("--forward-only", action="store_true", help="time inference")
    parser.add_argument(
        "--against", metavar=",".join(PEERS), default="", help="time these too, in turns"
    )
    parser.add_argument(
        "--tune", dest="tunes", action="store_true", help="find the fastest options of fastdp.fuse"
    )
    parser.add_argument(
        "--steps", metavar="N", type=count, default=30, help="timed steps of each (default: 30)"
    )
    parser.add_argument(
        "--format", dest="format_name", choices=formats.FORMATS, default="table", help="of stdout"
    )


def run(
    *,
    model: str,
    gpus: str | None,
    ranks: int | None,
    batch_size: int | None,
    dtype: str,
    optimizer: str,
    forward_only: bool,
    against: str,
    tunes: bool,
    steps: int,
    format_name: str,
) -> None:
    if tunes and (forward_only or against or format_name == "dlbs"):
        raise InputError(
            "--tune compares fastdp's own ways to train. Leave out --forward-only, --against and "
            "--format dlbs."
        )
    workload.check(model)
    dtype = _one_of(DTYPES, _SHORT_DTYPES.get(dtype.lower(), dtype), "--dtype")
    peers = [_one_of(PEERS, name, "--against") for name in against.split(",") if name.strip()]
    optimizer = _one_of(OPTIMIZERS, optimizer, "--optimizer")
    job = Job(model, batch_size, dtype, forward_only, list(dict.fromkeys(peers)), steps, optimizer)
    chosen = devices.choose(gpus, ranks, 0 if torch.cuda.device_count() else None, "The launcher")
    with _stdout_on_stderr():
        result = run_on_ranks(
            functools.partial(tune.tune if tunes else measure, job), chosen, needs_group=True
        )
    if result:
        is_tuning_table = tunes and format_name == "table"
        print((tune.table if is_tuning_table else formats.FORMATS[format_name])(result))


def _one_of(choices: dict[str, Any], given: str, option: str) -> str:
    if (name := given.strip().lower()) not in choices:
        raise InputError(
            f"{option} takes {', '.join(choices)}; got {quoted(given)}."
            f"{did_you_mean(name, choices)}"
        )
    return name


@contextlib.contextmanager
def _stdout_on_stderr() -> Iterator[None]:
    """Programs read our stdout, and net files, Gloo and NCCL all print there."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
