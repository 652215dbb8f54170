"""The options of `fuse` and `install`, as flags of the commands that train."""

import argparse
from typing import Any

from fastdp.cli.arguments import count
from fastdp.errors import InputError
from fastdp.parallel.options import Averaging


def define_options(parser: argparse.ArgumentParser, *, for_script: bool) -> None:
    group = parser.add_argument_group("the options of fastdp.fuse")
    group.add_argument("--transport", metavar="T", help="peer, nccl, gloo or auto")
    group.add_argument(
        "--shard",
        action=argparse.BooleanOptionalAction,
        help="split the gradients and the optimizer's state among the ranks",
    )
    # A flag of its own, because an optional value would take the script's name after --shard.
    group.add_argument(
        "--shard=all",
        dest="shard",
        action="store_const",
        const="all",
        help="also split optimizers that run their own step, by whole tensor",
    )
    if for_script:
        group.add_argument(
            "--per-tensor",
            metavar="CLASS",
            action="append",
            help="vouch that this optimizer, such as timm.optim.Muon, updates each tensor by "
            "itself; implies --shard=all",
        )
    group.add_argument("--overlap", metavar="O", help="reduce, forward, update or none")
    group.add_argument("--compress", metavar="C", help="send gradients as int8, int4, bf16 or fp16")
    group.add_argument("--bucket-cap-mb", metavar="MB", type=float, help="the size of a bucket")
    group.add_argument("--timeout", metavar="S", type=float, help="the longest wait for a rank")
    for flag, meaning in (
        ("--forward-sync-buffers", "take rank 0's buffers before each forward pass"),
        ("--master-weights", "update bf16 and fp16 weights through an fp32 copy"),
    ):
        group.add_argument(flag, action=argparse.BooleanOptionalAction, help=meaning)
    group.add_argument(
        "--average-every",
        metavar="K",
        type=count,
        help="average the weights every K steps, and not the gradients at each",
    )
    group.add_argument(
        "--average-state",
        choices=("average", "keep", "reset"),
        help="what then happens to the optimizer's state (default: average)",
    )


def options_of(flags: dict[str, Any]) -> dict[str, Any]:
    """The keywords for these parsed flags, without those that were not given."""
    options = {name: value for name, value in flags.items() if value is not None}
    every, state = options.pop("average_every", None), options.pop("average_state", None)
    if state and not every:
        raise InputError("--average-state says nothing without a period. Pass --average-every K.")
    if every:
        options["averaging"] = Averaging(every, state or Averaging.state)
    return options


def flags_of(options: dict[str, Any]) -> list[str]:
    """The words that `options_of` turns into these keywords."""
    words = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, Averaging):
            words += ["--average-every", str(value.every)]
            words += ["--average-state", value.state] * (value.state != Averaging.state)
        elif isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif name == "shard":
            words.append(f"--shard={value}")
        else:
            for each in value if isinstance(value, list) else [value]:
                words += [f"--{flag}", str(each).removesuffix(".0")]
    return words
