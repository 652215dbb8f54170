"""The contenders on a slow link: DDP with its best settings and hooks, and fastdp's options."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import fastdp

# Smaller than DDP's default, which gives it more overlap on such a link.
BUCKET_CAP_MB = 5
DDP = "DDP", "DDP, bf16 hook", "DDP, PowerSGD"
FASTDP: dict[str, dict[str, Any]] = {
    "fastdp": {},
    "fastdp, forward": {"overlap": "forward"},
    "fastdp, int8": {"compress": "int8"},
    "fastdp, int4": {"compress": "int4"},
    "sharded, int4": {"compress": "int4", "shard": True},
    "forward, int4": {"compress": "int4", "overlap": "forward"},
}
HEADLINE = *DDP, "fastdp, int8", "fastdp, int4"


def wrap(name: str, module: nn.Module) -> nn.Module:
    group = dist.new_group()  # so that no contender's transfers are ordered behind another's
    if name in FASTDP:
        return fastdp.fuse(module, process_group=group, transport="gloo", **FASTDP[name])
    # PowerSGD starts collectives from its callbacks. With several buckets, their order on Gloo
    # differs between the ranks, which then abort or hang.
    cap = 1 << 20 if "PowerSGD" in name else BUCKET_CAP_MB
    model = DistributedDataParallel(
        module, process_group=group, gradient_as_bucket_view=True, bucket_cap_mb=cap
    )
    if "bf16" in name:
        model.register_comm_hook(group, default_hooks.bf16_compress_hook)
    if "PowerSGD" in name:
        state = powerSGD_hook.PowerSGDState(group, 4, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model
