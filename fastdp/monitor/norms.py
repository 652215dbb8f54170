"""The norms of each parameter's weights, gradient and update, for one step."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fastdp import torch_compat
from fastdp.parallel.sharding.gradients import is_consumed

# By kind, then by parameter.
Table = dict[str, dict[str, float]]


class Norms:
    """Made before a step, on every rank: a sharded gradient's norm is collective."""

    def __init__(self, model: nn.Module, keeps: bool) -> None:
        self._named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._keeps = keeps
        # Copied this early because overlap="update" changes the weights during backward.
        self._before = {name: p.detach().clone() for name, p in self._named.items() if keeps}

    @torch.no_grad()
    def after_update(self) -> Callable[[], Table]:
        """What it returns may be called once the device has done the work queued so far."""
        grads = {name: p.grad for name, p in self._named.items() if p.grad is not None}
        kinds = {"gradient": {name: grad for name, grad in grads.items() if not is_consumed(grad)}}
        if self._keeps:
            kinds["weight"] = dict(self._named)
            kinds["update"] = {n: old.sub_(self._named[n]) for n, old in self._before.items()}
        found = {kind: (list(named), _norms(named)) for kind, named in kinds.items() if named}
        return lambda: {
            kind: dict(zip(names, norms.tolist(), strict=True))
            for kind, (names, norms) in found.items()
            if self._keeps
        }


def _norms(named: dict[str, Tensor]) -> Tensor:
    norms = [norm.float() for norm in torch_compat.foreach_norm(list(named.values()))]
    return torch.stack(norms).to("cpu", non_blocking=True)
