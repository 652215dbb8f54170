"""shard="all": an optimizer that runs its own `step`, split by whole tensor.

While `step` runs, its groups list only the tensors that this rank owns, whose `.grad` and state are
then plain. Afterwards the owners describe their state, and every rank makes ShardedTensors for it.
"""

from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastdp import _C, torch_compat
from fastdp.errors import TrainingError
from fastdp.parallel.parameters import ParameterInfo
from fastdp.parallel.sharding.model import ShardedModel
from fastdp.parallel.sharding.saving import ShardedSaving
from fastdp.parallel.sharding.state import Piece, StateValue, sample_of
from fastdp.parallel.sharding.steps import CollectiveStep, state_value
from fastdp.parallel.sharding.tensor import ShardedTensor, whole
from fastdp.parallel.update.base import parameters_of
from fastdp.parallel.update.masters import Entry
from fastdp.parallel.update.own import OwnUpdate
from fastdp.tensors import is_dense, is_plain

_SEQUENCES = {"list": list, "tuple": tuple}


def _describe(item: Any, tensors: list[Tensor]) -> Any:
    """As JSON. Each tensor goes into `tensors`."""
    if isinstance(item, Tensor) and is_plain(item):
        tensors.append(tensor := item.detach() if is_dense(item) else item.detach().contiguous())
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {"tensor": [[*tensor.shape], [*tensor.stride()], dtype, tensor.is_cpu]}
    if type(item) in (list, tuple):
        return {type(item).__name__: [_describe(each, tensors) for each in item]}
    if isinstance(item, dict):
        return {"dict": [_describe(pair, tensors) for pair in item.items()]}
    if item is None or isinstance(item, bool | int | float | str):
        return item
    raise TrainingError(
        f"the optimizer keeps a {type(item).__name__} in its state, which cannot be split. Remove "
        "fastdp_per_tensor from it."
    )


def _build(description: Any, tensor_for: Callable[..., Tensor]) -> Any:
    if not isinstance(description, dict):
        return description
    ((kind, parts),) = description.items()
    if kind == "tensor":
        return tensor_for(*parts)
    return _SEQUENCES.get(kind, dict)(_build(part, tensor_for) for part in parts)


class SplitUpdate(ShardedSaving, OwnUpdate):
    def __init__(self, optimizer: Optimizer, master_weights: bool, model: ShardedModel) -> None:
        super().__init__(optimizer, master_weights)
        self.needs_hooks = True
        self.attach(model)
        uncounted = torch.zeros((), device="cpu", dtype=torch.float32)
        self._bind_nothing = lambda *_: (uncounted, [0] * 4)
        # During a step.
        self._step: CollectiveStep | None = None
        self._members: _C.ShardedUpdateList | None = None
        self._stepped: list[ParameterInfo] = []
        self._stateless: set[ParameterInfo] = set()  # those of them that had no entry
        self._grads: dict[ParameterInfo, tuple[Tensor | None, Tensor]] = {}  # before, and shown
        self._earlier: dict[ParameterInfo, list[Any]] = {}  # the tensors of its entry
        self._lists: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def limits(self) -> Iterator[str]:
        return self._limits_of_masters()

    def _closure_for(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """The owners need the gradients first."""
        with torch.enable_grad():
            losses = [closure()]

        def only_once() -> Any:
            if not losses:
                raise TrainingError(
                    "the optimizer called its closure twice in one step, so it cannot be split by "
                    "tensor. Remove fastdp_per_tensor from it."
                )
            return losses.pop()

        return only_once

    def _begin(self) -> None:
        if plan := self.model.plan_for_step(self.optimizer):
            infos = (plan.by_id.get(id(p)) for p in parameters_of(self.optimizer))
            if split := [i for i in infos if i and plan.placements[i.index].owner >= 0]:
                with torch.inference_mode(False), torch.no_grad():
                    self._open_step(CollectiveStep(plan, self.model.state, self.number, []), split)
        for parameter in parameters_of(self.optimizer) if self._as_loaded else ():
            self.finish_loading(parameter)
        super()._begin()

    def _open_step(self, step: CollectiveStep, split: list[ParameterInfo]) -> None:
        plan, state, rank = step.plan, self.optimizer.state, self.model.peers.rank
        self._members = _C.ShardedUpdateList(plan.table, [(info.index, 0, 0) for info in split])
        step.add(self._members, self._bind_nothing)
        self._earlier = {}
        self._stepped = [plan.by_id[id(parameter)] for parameter in step.updated]
        self._stateless = {info for info in self._stepped if info.parameter not in state}
        for info in self._stepped:
            leaves = torch_compat.tree_leaves(state.get(info.parameter, {}))
            self._earlier[info] = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        identities = [list(map(_identity, tensors)) for tensors in self._earlier.values()]
        step.compare(self.settings(self.optimizer.param_groups)[1], identities)
        owned = [info for info in self._stepped if plan.placements[info.index].owner == rank]
        entries = {info: self._plain_entry(info) for info in owned}

        with step.state.changing():
            plan.engine.open_step(step.native, plan.backend.stream())
            # Until a GPU has got here, another rank may be reading the state that is on our host.
            step.state.wait_for_gpu()
            plan.engine.check()
        self._step = step
        step.state.begin_change()
        self._hide({id(info.parameter) for info in split} - {id(i.parameter) for i in owned})
        for info, entry in entries.items():
            if entry:
                state[info.parameter].update(entry)
            gradient = step.whole_gradients.get(info.index)
            if gradient is None:
                piece = plan.values[info.index].copy_of_own_piece()
                gradient = piece.as_strided_(info.like.shape, info.like.stride())
            self._grads[info] = info.parameter.grad, gradient
            info.parameter.grad = gradient

    def _plain_entry(self, info: ParameterInfo) -> Entry:
        def plain(tensor: ShardedTensor) -> Tensor:
            value = state_value(tensor, self.model.state)
            if value and len(piece := value.own_piece()[1]) == tensor.numel():
                return piece.as_strided(tensor.shape, tensor.stride()).detach()
            return whole(tensor)

        entry = self.optimizer.state.get(info.parameter, {})
        return torch_compat.tree_map_only(ShardedTensor, plain, entry)  # type: ignore[no-any-return]

    def _hide(self, hidden: set[int]) -> None:
        for group in self.optimizer.param_groups:
            shown = [id(parameter) not in hidden for parameter in group["params"]]
            lists: dict[str, Any] = {
                key: group[key] for key in ("params", "param_names") if key in group
            }
            self._lists.append((group, lists))
            group.update({key: list(compress(items, shown)) for key, items in lists.items()})

    def _show_all(self) -> list[str]:
        """Returns the names of the parameters whose `.grad` the optimizer has replaced."""
        self._swap_back()
        while self._lists:
            group, lists = self._lists.pop()
            group.update(lists)
        grads, self._grads = self._grads, {}
        replaced = [i.name for i, (_, shown) in grads.items() if i.parameter.grad is not shown]
        for info, (grad, _) in grads.items():
            info.parameter.grad = grad
        return replaced

    def _end(self) -> None:
        replaced = self._show_all()
        if (step := self._step) is None:
            return
        if replaced:
            self._fail(
                f"the optimizer's step() replaced or cleared the .grad of '{replaced[0]}', which "
                "only that parameter's owner would see. Remove fastdp_per_tensor from it."
            )
        try:
            self._share_state(step)
        except TrainingError as error:
            self._fail(str(error))
        assert self._members is not None
        step.follow_moved_weights(self._members, self._bind_nothing)
        self._step = self._members = None
        with step.changing_weights():
            step.plan.engine.gather_weights(step.native, step.plan.backend.stream())

    def _share_state(self, step: CollectiveStep) -> None:
        plan, peers, state = step.plan, self.model.peers, self.optimizer.state
        owners = {info: plan.placements[info.index].owner for info in self._stepped}
        ours: dict[ParameterInfo, list[Tensor]] = {i: [] for i in owners if owners[i] == peers.rank}
        described = [_describe(state.get(i.parameter, {}), tensors) for i, tensors in ours.items()]
        descriptions = list(map(iter, peers.all_gather_json(described)))
        for info, owner in owners.items():
            description = next(descriptions[owner])
            self._as_loaded.pop(info.parameter, None)
            entry = self._lazy_entry(info, owner, description, iter(ours.get(info, ())))
            if entry or info.parameter in state:
                state[info.parameter].clear()  # the same dict, which a kept state_dict() has too
                state[info.parameter].update(entry)
                if (
                    info in self._stateless
                ):  # a walk must meet the entries in one order on all ranks
                    state[info.parameter] = state.pop(info.parameter)
        self._earlier = {}

    def _lazy_entry(
        self, info: ParameterInfo, owner: int, description: Any, pieces: Iterator[Tensor]
    ) -> Any:
        shards, earlier = self.model.state, iter(self._earlier[info])

        def tensor_for(shape: list[int], strides: list[int], dtype: str, on_cpu: bool) -> Tensor:
            form = tuple(shape), tuple(strides), getattr(torch, dtype)
            tensor = next(earlier, None)
            value = state_value(tensor, shards)
            if not value or (value.like.shape, value.like.stride(), value.like.dtype) != form:
                like = torch.empty_strided(*form[:2], dtype=form[2], device="meta")
                device = torch.device("cpu") if on_cpu else info.device
                name = f"the optimizer's state of '{info.name}'"
                value = StateValue(shards, name, like, device, info.parameter)
                # Any other optimizer may keep its own reference to that tensor, and write to it.
                tensor = ShardedTensor.of(value).in_place_of(tensor if self._is_known else None)
            value.keep_piece(next(pieces, None), (Piece(owner, 0, value.like.numel()),))
            assert isinstance(tensor, Tensor)
            return tensor

        return _build(description, tensor_for)

    def abandon_step(self) -> None:
        self.is_stepping = False
        self._show_all()
        if self._step:
            self._fail(
                "an earlier optimizer.step() was interrupted before the new weights had been "
                "sent. Resume from the last checkpoint."
            )

    def _fail(self, reason: str) -> None:
        step, self._step, self._members, self._earlier = self._step, None, None, {}
        assert step is not None
        step.state.is_changing = False
        step.plan.engine.fail(reason)
        raise TrainingError(reason)


def _identity(tensor: Tensor) -> object:
    """What the ranks compare of a tensor in an entry."""
    return getattr(getattr(tensor, "whole_value", None), "number", None) or sample_of(whole(tensor))
