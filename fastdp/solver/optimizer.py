"""A solver file's update rule, as an optimizer that the engine adopts and runs in its kernel."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from fastdp import _C, torch_compat
from fastdp.errors import InputError, TrainingError
from fastdp.parallel.update import rules
from fastdp.solver import layer_rates
from fastdp.solver.checkpoint.snapshot import History
from fastdp.solver.config import SolverConfig
from fastdp.solver.config.schedule import as_float32
from fastdp.solver.net import Net, multipliers
from fastdp.tensors import norms_of

_RULES = {
    "SGD": _C.Rule.CAFFE_SGD,
    "Nesterov": _C.Rule.CAFFE_NESTEROV,
    "AdaGrad": _C.Rule.CAFFE_ADAGRAD,
    "RMSProp": _C.Rule.CAFFE_RMSPROP,
    "AdaDelta": _C.Rule.CAFFE_ADADELTA,
    "Adam": _C.Rule.CAFFE_ADAM,
    "AdamW": _C.Rule.ADAM,
}


def history_names(solver_type: str) -> tuple[str, ...]:
    """Snapshots store the state under these names."""
    return ("h", "v") if solver_type in ("AdaDelta", "Adam", "AdamW") else ("h",)


class SolverOptimizer(torch.optim.Optimizer):
    """One group for each pair of lr_mult and decay_mult. It can step only while it is fused."""

    def __init__(self, config: SolverConfig, net: Net) -> None:
        groups: dict[tuple[float, float], list[tuple[str, nn.Parameter]]] = {}
        factors = multipliers(net)
        for name, parameter in net.model.named_parameters():
            if factors[name][0] and parameter.is_floating_point():
                groups.setdefault(factors[name], []).append((name, parameter))
        self.parameters = {name: p for members in groups.values() for name, p in members}
        if not any(parameter.requires_grad for parameter in self.parameters.values()):
            raise InputError(
                "The model has nothing to train: it needs a parameter with requires_grad set and "
                "an lr_mult above 0."
            )
        # As in Caffe, these get no gradient, and so do not count in the norm for clipping.
        for name, parameter in net.model.named_parameters():
            if not factors[name][0]:
                parameter.requires_grad_(False)
        # Under LARS and LARC: what takes the place of each parameter's lr_mult.
        self.factors: Tensor | None = None
        if layer_rates.are_on(config):
            device = next(iter(self.parameters.values())).device
            self.factors = torch.ones(len(self.parameters), dtype=torch.float32, device=device)
        second = config.rms_decay if config.type == "RMSProp" else config.momentum2
        defaults = {
            "type": config.type,
            "lr": 0.0,
            "momentum": config.momentum,
            "momentum2": second,
            "delta": config.delta,
            "l1": config.regularization_type == "L1",
        }
        super().__init__(
            [
                {
                    "params": [parameter for _, parameter in members],
                    "lr_mult": lr_mult if self.factors is None else 1.0,
                    "weight_decay": config.weight_decay * decay_mult,
                }
                for (lr_mult, decay_mult), members in groups.items()
            ],
            defaults,
        )

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            getattr(self, torch_compat.LIST_GROUP)(group)

    def _init_group(self, group: dict[str, Any]) -> None:
        """While it is fused, this gets only the parameters that the kernel has not updated."""
        if any(parameter.grad is not None for parameter in group["params"]):
            raise TrainingError(
                "the solver's update cannot run: either the solver has been closed, or a parameter "
                "is not a dense fp32, bf16 or fp16 tensor with a dense gradient."
            )

    def set_schedule(self, rate: float, momentum: float) -> None:
        for group in self.param_groups:
            group["lr"], group["momentum"] = rate * group["lr_mult"], momentum

    def fill_missing_gradients(self) -> None:
        """Caffe takes an unused parameter's gradient as zero, so decay and momentum still act."""
        for parameter in self.parameters.values():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def clip(self, limit: float) -> None:
        """Unlike clip_grad_norm_, adds nothing to the norm."""
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        torch_compat.foreach_mul_(gradients, torch.where(norm > limit, limit / norm, 1.0))

    def gradient_norms(self) -> Tensor:
        """Zero for a frozen parameter."""
        parameters = self.parameters.values()
        return norms_of([p.new_zeros(1) if p.grad is None else p.grad for p in parameters])

    def history(self) -> History:
        state = self.state_dict()["state"]
        return {name: state[i] for i, name in enumerate(self.parameters) if i in state}

    def load_history(self, history: History) -> None:
        state = {i: history[name] for i, name in enumerate(self.parameters) if name in history}
        # The settings stay those of the solver file, as in Caffe.
        groups, first = [], 0
        for group in self.param_groups:
            groups.append(group | {"params": list(range(first, first + len(group["params"])))})
            first += len(group["params"])
        self.load_state_dict({"state": state, "param_groups": groups})


def _hyperparameters(group: dict[str, Any]) -> _C.Hyper:
    is_ours = group["type"] == "AdamW"
    # 1 - 0.999 differs in its fifth digit between Caffe's float32 and torch's double.
    rounded = float if is_ours else as_float32
    return _C.Hyper(
        rule=_RULES[group["type"]],
        lr=group["lr"],
        weight_decay=group["weight_decay"],
        momentum=rounded(group["momentum"]),
        momentum2=rounded(group["momentum2"]),
        eps=group["delta"],
        decoupled=is_ours,
        l1=group["l1"],
    )


rules.register(
    SolverOptimizer,
    rules.Rule(
        hyperparameters=_hyperparameters,
        state_names=lambda group: history_names(group["type"]),
        saves_step=True,
        rate_factors=attrgetter("factors"),
    ),
)
