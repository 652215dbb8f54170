"""Runs an optimizer's own `step` on fp32 masters, or on just the tensors that this rank owns.

Between the last hook before `step` and the first after it, the optimizer's parameters have other
`.data` and `.grad`, and its groups leave out what other ranks own. They are the same Parameters,
so whatever the optimizer knows about them still holds.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastdp import torch_compat
from fastdp.errors import TrainingError
from fastdp.parallel.optim import masters
from fastdp.parallel.optim.owners import OwnedState
from fastdp.parallel.optim.rules import is_torchs_per_tensor
from fastdp.parallel.optim.shards import MASTER
from fastdp.parallel.plan.layout import Layout
from fastdp.parallel.plan.parameters import ParameterInfo


@dataclass(slots=True)
class _Swap:
    """One parameter while the optimizer has it."""

    info: ParameterInfo
    weight: Tensor  # its own `.data`
    grad: Tensor | None  # and `.grad`
    result: Tensor  # where its new value goes
    shown_grad: Tensor | None
    weight_before: Tensor | None  # if the optimizer might write to the weight's own memory


class OwnStep:
    def __init__(self, optimizer: Optimizer, master_weights: bool) -> None:
        self._optimizer = weakref.proxy(optimizer)
        self._is_known = is_torchs_per_tensor(optimizer)
        self.why_no_masters = masters.why_no_masters(optimizer)
        self.has_masters = master_weights and self.why_no_masters is None
        self.owned: OwnedState | None = None
        # Sends the owners' new weights. It is set for each step that has owners.
        self.send_weights: Callable[[], None] | None = None
        self._swaps: list[_Swap] = []
        self._groups: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def use(
        self,
        layout: Layout,
        infos: Sequence[ParameterInfo],
        owned: OwnedState | None,
        restore_hooks: Callable[[], None],
    ) -> None:
        """Moves to a new plan. `restore_hooks` is for after a change of dtype, which drops them."""
        self._layout, self.owned, self._restore_hooks = layout, owned, restore_hooks
        self.narrow = [
            info
            for info in infos
            if info.weight.dtype in masters.NARROW_DTYPES and info.is_addressable
        ]
        # A change of dtype drops a parameter's hooks, and another wrapper's cannot be put back.
        self._unsplit = [i for i in self.narrow if self.has_masters and i.shared and not i.sharded]

    @property
    def is_needed(self) -> bool:
        return self.owned is not None or bool(self._unsplit)

    def begin(self) -> None:
        with torch.inference_mode(False), torch.no_grad():
            if self.owned:
                gradients = self.owned.begin_step()
                self._hide({id(i.parameter) for i in self.owned.infos if i not in gradients})
                for info, gradient in gradients.items():
                    self._swap(info, gradient, self.owned.new_weights[info])
            for info in self._unsplit:
                parameter = info.parameter  # which the script may have converted since the plan
                is_trained = parameter.requires_grad or parameter.grad is not None
                if is_trained and parameter.dtype in masters.NARROW_DTYPES:
                    self._swap(info, parameter.grad, None)

    def _hide(self, hidden: set[int]) -> None:
        for group in self._optimizer.param_groups:
            shown = [id(parameter) not in hidden for parameter in group["params"]]
            lists = {key: group[key] for key in ("params", "param_names") if key in group}
            self._groups.append((group, lists))
            group.update({key: list(compress(items, shown)) for key, items in lists.items()})

    def _swap(self, info: ParameterInfo, gradient: Tensor | None, result: Tensor | None) -> None:
        """Without a `result`, the new value goes straight into the weight."""
        parameter, weight = info.parameter, info.parameter.data
        if self.has_masters and weight.dtype in masters.NARROW_DTYPES:
            shown = masters.take_master(self._optimizer.state.get(parameter, {}), weight)
            if gradient is not None:
                with torch.set_grad_enabled(gradient.requires_grad):  # as second-order rules need
                    gradient = gradient.float()
        else:
            assert result is not None
            shown = result.copy_(weight)
        before = weight.clone() if result is None and not self._is_known else None
        result = weight if result is None else result
        self._swaps.append(_Swap(info, weight, parameter.grad, result, gradient, before))
        parameter.grad = None
        parameter.data = shown
        parameter.grad = gradient

    def end(self) -> None:
        cleared = self._restore()
        if cleared:
            self._fail(
                f"the optimizer's step() replaced or cleared the .grad of '{cleared[0]}', which "
                "only that parameter's owner would see. Remove fastdp_per_tensor from it."
            )
        send, self.send_weights = self.send_weights, None
        if send:
            send()

    def abandon(self) -> None:
        """After a `step` that has raised, and so has not run its hooks."""
        if self._swaps or self.send_weights:
            self._restore()
        if self.send_weights:
            self._fail(
                "an earlier optimizer.step() was interrupted before the new weights had been "
                "sent. Resume from the last checkpoint."
            )

    def _fail(self, reason: str) -> None:
        self.send_weights = None
        self._layout.engine.fail(reason)
        raise TrainingError(reason)

    def _restore(self) -> list[str]:
        """Returns the names of the owned parameters whose `.grad` the optimizer has replaced."""
        swaps, self._swaps = self._swaps, []
        cleared = [
            s.info.name
            for s in swaps
            if s.info.sharded and s.info.parameter.grad is not s.shown_grad
        ]
        retyped = any(swap.info.parameter.dtype != swap.weight.dtype for swap in swaps)
        with torch.inference_mode(False), torch.no_grad():
            for swap in swaps:
                self._swap_back(swap)
            while self._groups:
                group, lists = self._groups.pop()
                group.update(lists)
            if self.owned and self.send_weights:
                self.owned.end_step()
        if retyped:
            self._restore_hooks()
        return cleared

    def _swap_back(self, swap: _Swap) -> None:
        parameter, weight, grad = swap.info.parameter, swap.weight, swap.grad
        new, new_grad = parameter.data, parameter.grad
        parameter.grad = None
        parameter.data = weight
        if swap.weight_before is not None:  # what it wrote through an alias of its own wins
            torch.where(weight == swap.weight_before, new.to(weight.dtype), weight, out=weight)
        elif new.data_ptr() != swap.result.data_ptr():
            swap.result.copy_(new)
        state = self._optimizer.state
        if new.dtype != weight.dtype and (grad is not None or state.get(parameter)):
            state[parameter][MASTER] = new
        if not swap.info.sharded:  # the script sees what became of the gradient
            if new_grad is None or grad is None:
                grad = torch_compat.tree_map_only(Tensor, lambda g: g.to(weight.dtype), new_grad)
            elif not self._is_known:
                grad.data.copy_(new_grad)
        parameter.grad = grad
