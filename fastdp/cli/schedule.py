"""The options of `fuse` that `fastdp bench --tune` chooses, for the commands that train."""

import argparse


def define_options(parser: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
    group = parser.add_argument_group("the options of fastdp.fuse")
    group.add_argument("--transport", metavar="T", help="peer, nccl, gloo or auto")
    group.add_argument(
        "--shard",
        action=argparse.BooleanOptionalAction,
        help="split the gradients and the optimizer's state among the ranks",
    )
    group.add_argument("--overlap", metavar="O", help="reduce, forward, update or none")
    group.add_argument("--compress", metavar="C", help="send fp32 gradients as bf16 or fp16")
    group.add_argument("--bucket-cap-mb", metavar="MB", type=float, help="the size of a bucket")
    return group
