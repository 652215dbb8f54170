"""fastdp with its defaults, and its peers with their best settings, all on one optimizer."""

import copy
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fastdp import torch_compat
from fastdp.bench.workload import Workload
from fastdp.errors import InputError
from fastdp.parallel.wrapper import fuse

# Low, so that rounding differences do not grow into different trajectories.
RATE = 1e-5
# With ReLUs they grow in proportion to the rate, and fp32 weights move visibly at this one too.
_ADAPTIVE_FP32_RATE = 1e-6
# FSDP2 overlaps communication only between groups. Smaller ones would be bound by latency.
_FSDP_GROUP_ELEMENTS = 1 << 21

OPTIMIZERS: dict[str, type[Optimizer]] = {
    name.lower(): getattr(torch.optim, name)
    for name in ("AdamW", "Adam", "SGD", "Muon", "NAdam", "RAdam", "RMSprop", "Adafactor")
}
_FUSED = "adamw", "adam", "sgd"  # by torch, and by fastdp


@dataclass
class Contender:
    model: nn.Module
    optimizer: Optimizer
    second: Optimizer | None = None  # AdamW, for what Muon does not take

    def train(self, batch: Any) -> None:
        self.model(batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.second:
            self.second.step()
            self.second.zero_grad()

    @torch.no_grad()
    def infer(self, batch: Any) -> None:
        self.model(batch)

    def weights(self) -> Iterable[Tensor]:
        """Collective."""
        for parameter in self.model.parameters():
            yield getattr(parameter, "full_tensor", lambda p=parameter: p)().detach()


class WithMasters(Optimizer):
    """One of torch's optimizers on fp32 copies of bf16 or fp16 weights, as fastdp keeps them."""

    def __init__(self, kind: Any, params: Any, lr: float, **options: Any) -> None:
        super().__init__(params, {"lr": lr})
        self._weights = [weight for group in self.param_groups for weight in group["params"]]
        self._masters = [weight.detach().float() for weight in self._weights]
        self._gradients = [torch.empty_like(master) for master in self._masters]
        self._inner = kind([{"params": self._masters}], lr, **options)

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
            self._inner.step()
            torch_compat.foreach_copy_(weights, masters)


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _parts(model: nn.Module, optimizer: str) -> list[tuple[str, list[nn.Parameter]]]:
    """Each optimizer's name, and its parameters."""
    if optimizer != "muon":
        return [(optimizer, _trainable(model))]
    matrices = [parameter for parameter in _trainable(model) if parameter.ndim == 2]
    if not matrices:
        raise InputError("Muon updates matrices, and this model has none. Pass another optimizer.")
    rest = [parameter for parameter in _trainable(model) if parameter.ndim != 2]
    return [("muon", matrices), ("adamw", rest)][: 2 if rest else 1]


def _rate(workload: Workload) -> float:
    """The same for all contenders, so it follows the workload's weights and not their copies."""
    is_fp32 = _trainable(workload.model)[0].dtype == torch.float32
    return _ADAPTIVE_FP32_RATE if is_fp32 and workload.optimizer != "sgd" else RATE


def _torchs_best(
    name: str, parameters: list[nn.Parameter], rate: float
) -> tuple[Any, dict[str, Any]]:
    """What builds the optimizer, and its options."""
    kind = OPTIMIZERS[name]
    options = {"lr": rate} | ({"fused": True} if name in _FUSED else {})
    is_narrow = parameters[0].dtype != torch.float32
    return (functools.partial(WithMasters, kind) if is_narrow else kind), options


def _torch_optimizer(name: str, parameters: list[nn.Parameter], rate: float) -> Optimizer:
    build, options = _torchs_best(name, parameters, rate)
    return build(parameters, **options)  # type: ignore[no-any-return]


def _with_torch(model: nn.Module, workload: Workload) -> Contender:
    parts = _parts(model, workload.optimizer)
    return Contender(model, *(_torch_optimizer(*part, _rate(workload)) for part in parts))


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
    parts = _parts(model, workload.optimizer)
    optimizers = [OPTIMIZERS[name](ps, _rate(workload)) for name, ps in parts]  # type: ignore[arg-type]
    if workload.optimizer not in _FUSED:
        options.setdefault("shard", "all")
    options.setdefault("master_weights", True)  # as its peers have
    return Contender(fuse(model, optimizers, **options), *optimizers)


def with_ddp(workload: Workload, **options: Any) -> Contender:
    return _with_torch(_wrapped_in_ddp(workload, **options), workload)


def with_zero(workload: Workload) -> Contender:
    from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

    model = _wrapped_in_ddp(workload)
    (name, parameters), *rest = _parts(model, workload.optimizer)
    rate = _rate(workload)
    build, options = _torchs_best(name, parameters, rate)
    optimizer = ZeroRedundancyOptimizer(
        parameters, build, parameters_as_bucket_view=True, **options
    )
    # The vectors beside Muon's matrices are not worth a second round of broadcasts.
    return Contender(model, optimizer, *(_torch_optimizer(*part, rate) for part in rest))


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
    return _with_torch(model, workload)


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
