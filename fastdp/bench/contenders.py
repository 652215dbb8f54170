"""fastdp with its defaults, and its peers with their best settings. All train with AdamW."""

import copy
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW, Optimizer

from fastdp import torch_compat
from fastdp.bench.workload import Workload
from fastdp.parallel.wrapper import fuse

# Low, so that rounding differences do not grow into different trajectories.
RATE = 1e-5
# FSDP2 overlaps communication only between groups. Smaller ones would be bound by latency.
_FSDP_GROUP_ELEMENTS = 1 << 21


@dataclass
class Contender:
    model: nn.Module
    optimizer: Optimizer

    def train(self, batch: Any) -> None:
        self.model(batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def infer(self, batch: Any) -> None:
        self.model(batch)

    def weights(self) -> Iterable[Tensor]:
        """Collective."""
        for parameter in self.model.parameters():
            yield getattr(parameter, "full_tensor", lambda p=parameter: p)().detach()


class MasterAdamW(Optimizer):
    """torch's fused AdamW on fp32 copies of bf16 or fp16 weights, as fastdp keeps them."""

    def __init__(self, params: Any, lr: float, fused: bool) -> None:
        super().__init__(params, {"lr": lr})
        self._weights = [weight for group in self.param_groups for weight in group["params"]]
        self._masters = [weight.detach().float() for weight in self._weights]
        self._gradients = [torch.empty_like(master) for master in self._masters]
        self._adamw = AdamW([{"params": self._masters}], lr, fused=fused)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        weights, masters, narrow, wide = [], [], [], []
        for weight, master, room in zip(self._weights, self._masters, self._gradients, strict=True):
            master.grad = None if weight.grad is None else room
            if weight.grad is not None:
                weights.append(weight)
                masters.append(master)
                narrow.append(weight.grad)
                wide.append(room)
        if weights:
            torch_compat.foreach_copy_(wide, narrow)
            self._adamw.step()
            torch_compat.foreach_copy_(weights, masters)


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _adamw_for(model: nn.Module) -> Any:
    return AdamW if next(model.parameters()).dtype == torch.float32 else MasterAdamW


def _wrapped_in_ddp(workload: Workload, **options: Any) -> nn.Module:
    model = copy.deepcopy(workload.model)
    if dist.get_world_size() == 1:  # nothing to reduce, so nobody would wrap it
        return model
    trial = copy.deepcopy(model)
    trial(workload.batch).backward()
    has_unused = torch.tensor(any(p.grad is None for p in _trainable(trial)), dtype=torch.int32)
    dist.all_reduce(has_unused)
    return DistributedDataParallel(
        model, gradient_as_bucket_view=True, find_unused_parameters=bool(has_unused), **options
    )


def with_fastdp(workload: Workload, **options: Any) -> Contender:
    model = copy.deepcopy(workload.model)
    optimizer = AdamW(_trainable(model), RATE)
    return Contender(fuse(model, optimizer, **options), optimizer)


def with_ddp(workload: Workload, **options: Any) -> Contender:
    model = _wrapped_in_ddp(workload, **options)
    return Contender(model, _adamw_for(model)(_trainable(model), RATE, fused=True))


def with_zero(workload: Workload) -> Contender:
    from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

    model = _wrapped_in_ddp(workload)
    optimizer = ZeroRedundancyOptimizer(
        _trainable(model), _adamw_for(model), parameters_as_bucket_view=True, lr=RATE, fused=True
    )
    return Contender(model, optimizer)


def with_fsdp2(workload: Workload) -> Contender:
    from torch.distributed.device_mesh import init_device_mesh  # slow to import
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = copy.deepcopy(workload.model)
    first = next(model.parameters())
    shard = functools.partial(
        fully_shard,
        mesh=init_device_mesh(first.device.type, (dist.get_world_size(),)),
        reshard_after_forward=False,
        mp_policy=MixedPrecisionPolicy(param_dtype=first.dtype),
    )
    for parameter in model.parameters():  # its shards are the masters
        parameter.data = parameter.data.float()
    if first.is_cuda:  # on CPUs it overlaps nothing, and one group is fastest
        for block in _blocks(model):
            shard(block)
    shard(model)
    return Contender(model, AdamW(_trainable(model), RATE, fused=True))


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The large layers of a sequence that share no parameter with another."""
    layers = list(model) if isinstance(model, nn.Sequential) else []
    owned = [id(parameter) for layer in layers for parameter in layer.parameters()]
    return [
        layer
        for layer in layers
        if sum(parameter.numel() for parameter in layer.parameters()) >= _FSDP_GROUP_ELEMENTS
        and all(owned.count(id(parameter)) == 1 for parameter in layer.parameters())
    ]


PEERS: dict[str, Callable[[Workload], Contender]] = {
    "ddp": with_ddp,
    "zero": with_zero,
    "fsdp2": with_fsdp2,
}
