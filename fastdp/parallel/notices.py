"""Tells the user, once for each model, what fastdp cannot do for their script."""

import warnings

from torch import Tensor
from torch.optim import Optimizer

from fastdp.parallel.open_models import is_fused
from fastdp.parallel.optim.optimizer import AdoptedOptimizer
from fastdp.parallel.optim.rules import VOUCHER
from fastdp.parallel.options import Options
from fastdp.parallel.peers import log

_LOST = "no fused update, no sharded state and no fp32 masters"


class Notices:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._given: set[str] = set()

    def _is_new(self, message: str) -> bool:
        is_new = message not in self._given
        self._given.add(message)
        return is_new

    def _log(self, message: str, key: str = "") -> None:
        if self._rank == 0 and self._is_new(key or message):
            log.warning("%s", message)

    def own_step(self, adopted: AdoptedOptimizer, options: Options, ranks: int) -> None:
        name, own = type(adopted.optimizer).__name__, adopted.own_step
        if own and own.narrow and options.master_weights and own.why_no_masters:
            self._log(f"{name} gets no fp32 masters, because {own.why_no_masters}.")
        elif own and own.has_masters and (others := [i for i in own.narrow if not i.shared]):
            self._log(f"{name} gets no fp32 master for {others[0].name}, which is not averaged.")
        if options.shard == "all" and (adopted.cost or ranks == 1):
            return
        if options.shard == "all":
            self._log(
                f"{name} is not split: every rank runs its whole step() and keeps all its state, "
                "because fastdp cannot tell whether each tensor's update depends on that tensor "
                f"alone. If it does, set optimizer.{VOUCHER} = True before fuse()."
            )
            return
        advice = ' Pass shard="all" to split its work and state.' if adopted.cost else ""
        self._log(
            f"{name} runs its own step() on averaged gradients, as under DDP: it gets no fused "
            "update and no sharded state. The fused update needs SGD, Adam, AdamW or a subclass "
            f"that keeps their step(), without differentiable=True.{advice if ranks > 1 else ''}"
        )

    def wrapper(self, optimizer: Optimizer) -> None:
        self._log(
            f"{type(optimizer).__name__} does not call Optimizer.__init__, so it is left as it is. "
            "An optimizer that it wraps is adopted when that one steps."
        )

    def not_adopted(self, optimizer: Optimizer, reason: str) -> None:
        self._log(
            f"this {type(optimizer).__name__} runs its own step() as under DDP, with {_LOST}, "
            f"because {reason}"
        )

    def no_optimizer(self, reductions: int) -> None:
        self._log(
            f"no torch.optim.Optimizer has stepped on this model in {reductions} backward passes. "
            f"Its gradients are averaged as under DDP, with {_LOST}."
        )

    def step_waits_for(self, name: str) -> None:
        self._log(
            f"despite overlap='forward', step() waits for the weights up to '{name}', whose first "
            "use cannot be caught: the script keeps another tensor over it, such as an entry of a "
            "state_dict(), or TorchScript refers to it.",
            key="step waits",
        )

    def compiled_forward_waits(self) -> None:
        self._log('despite overlap="forward", a compiled model waits for all its weights at once.')

    def unsharded_in_join(self) -> None:
        self._log(
            "a rank has run out of inputs, so until join() ends every rank keeps the whole "
            "optimizer state."
        )

    def outside_model(self, name: str, parameter: Tensor) -> None:
        if not is_fused([parameter]):
            self._log(
                f"the optimizer's {name} is not in the model, so each rank trains its own, as "
                "under DDP"
            )

    def not_averaged(self) -> None:
        message = (
            "gradients had not been averaged before optimizer.step(), so it did that itself. "
            "Anything that read or clipped .grad saw this rank's alone. Call the model that "
            "fuse() returned, and run the last forward pass of a step outside no_sync()."
        )
        if self._is_new(message):
            warnings.warn(message, stacklevel=1)
