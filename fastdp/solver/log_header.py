"""The first lines of a Solver's log: what it trains, and which settings it ignores."""

from typing import Any

import torch

from fastdp.netfile.graph import Graph
from fastdp.parallel.options import Averaging
from fastdp.solver.checkpoint import weights
from fastdp.solver.config import SolverConfig
from fastdp.solver.log import Log
from fastdp.solver.net import Net, title_of

# A net in Python has no use for these.
_NET_FILE_FIELDS = ("test_net", "test_net_param", "train_state", "test_state")


def write(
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
        f"Solving {title_of(net)} ({count:,} parameters) with {config.type} on "
        f"{device.type}, {ranks}"
    )
    if averaging:
        log.info(f"Averaging the weights every {averaging.every} steps, state {averaging.state}")
    log.info(f"Learning Rate Policy: {config.lr_policy}")
    for path in weights.paths_in(config.weights):
        log.info(f"Finetuning from {path}")
    ignored = (*(() if isinstance(net.model, Graph) else _NET_FILE_FIELDS), "snapshot_diff")
    if unused := [name for name in ignored if getattr(config, name)]:
        log.warning(f"Ignoring {', '.join(unused)}: fastdp has no use for them.")
    if config.snapshot_format == "HDF5" and not isinstance(net.model, Graph):
        log.warning("Ignoring snapshot_format: a net in Python is always saved as safetensors.")
    if config.test_interval and not net.tests:
        log.warning("test_interval is set, but the net has no tests.")
    if config.solver_mode == "GPU" and device.type == "cpu":
        log.warning("solver_mode is GPU, but the model is on the CPU, and is trained there.")
