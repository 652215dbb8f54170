"""Setting a Solver up: finding the other ranks, agreeing with them, and the log's first lines."""

import os
import socket
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fastdp.errors import InputError
from fastdp.parallel.cluster.ranks import Ranks
from fastdp.parallel.options import Averaging, timeout_seconds
from fastdp.solver.config import SolverConfig, field_types
from fastdp.solver.log import Log
from fastdp.solver.net import Net
from fastdp.solver.team import Call, Team

# These may differ from one rank, or one machine, to the next.
_LOCAL_FIELDS = ("net", "train_net", "weights", "snapshot_prefix", "device_id", "random_seed")
# Caffe's fields that have no counterpart here.
_UNUSED_FIELDS = ("test_net", "test_net_param", "train_state", "test_state", "snapshot_diff")


def check_arguments(config: SolverConfig, net: Net | None) -> None:
    if not isinstance(config, SolverConfig):
        raise InputError(
            f"config is a {type(config).__name__}. Pass a SolverConfig, such as "
            "SolverConfig.from_file(path)."
        )
    if net is not None and not isinstance(net, Net):
        raise InputError(f"net is a {type(net).__name__}. Pass fastdp.Net(model=, loss=, train=).")


def own_place(fuse_options: dict[str, Any]) -> tuple[int, int]:
    """Rank and world size, as they will be once the group has started."""
    group = fuse_options.get("process_group")
    if dist.is_initialized():
        return dist.get_rank(group), dist.get_world_size(group)
    return int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))


def team(device: torch.device, fuse_options: dict[str, Any]) -> Team:
    timeout = timeout_seconds(fuse_options.get("timeout"))
    return Team(Ranks(fuse_options.get("process_group"), device, timeout))


def initial_weights(config: SolverConfig) -> list[Path]:
    """As in Caffe, each entry of `weights` may be several files with commas between."""
    return [
        Path(name.strip()).expanduser()
        for entry in config.weights
        for name in ([entry] if os.path.exists(entry) else entry.split(","))
    ]


def agree(
    team: Team,
    config: SolverConfig,
    iteration: int,
    device: torch.device,
    fuse_options: dict[str, Any],
) -> dict[str, Any]:
    """Checks that all ranks have one config, and returns the options to fuse with."""
    ours = {name: getattr(config, name) for name in field_types() if name not in _LOCAL_FIELDS}
    hosts, settings = zip(
        *team.gather(Call.START, iteration, (socket.gethostname(), ours)), strict=True
    )
    for rank, theirs in enumerate(settings):
        for name, value in theirs.items():
            if value != settings[0][name]:
                raise InputError(
                    f"{name} is {settings[0][name]!r} on rank 0 and {value!r} on rank {rank}. "
                    "Give every rank the same solver file."
                )
    options = dict(fuse_options)
    if options.get("overlap") is None and not config.layer_wise_reduce:
        options["overlap"] = "none"
    # All ranks take part in a snapshot, so nothing can tell. CPUs of one machine shard anyway.
    undecided = options.get("shard") is None and options.get("averaging") is None
    if undecided and device.type == "cuda" and len(set(hosts)) == 1:
        options["shard"] = True
    return options


def announce(
    log: Log,
    config: SolverConfig,
    net: Net,
    device: torch.device,
    stats: dict[str, Any],
    averaging: Averaging | None,
) -> None:
    count = sum(parameter.numel() for parameter in net.model.parameters())
    size = stats["world_size"]
    ranks = f"{size} ranks, transport {stats['transport']}" if size > 1 else "one rank"
    log.info(
        f"Solving {type(net.model).__name__} ({count:,} parameters) with {config.type} on "
        f"{device.type}, {ranks}"
    )
    if averaging:
        log.info(f"Averaging the weights every {averaging.every} steps, state {averaging.state}")
    log.info(f"Learning Rate Policy: {config.lr_policy}")
    for path in initial_weights(config):
        log.info(f"Finetuning from {path}")
    if unused := [name for name in _UNUSED_FIELDS if getattr(config, name)]:
        log.warning(f"Ignoring {', '.join(unused)}: fastdp has no use for them.")
    if config.snapshot_format == "HDF5":
        log.warning("Ignoring snapshot_format: snapshots are always safetensors.")
    if config.test_interval and not net.tests:
        log.warning("test_interval is set, but the net has no tests.")
    if config.solver_mode == "GPU" and device.type == "cpu":
        log.warning("solver_mode is GPU, but the model is on the CPU, and is trained there.")
