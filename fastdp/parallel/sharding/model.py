"""A model whose gradients and optimizer state are sharded: its plans, its passes and its end.

This is all that a sharded update needs. coordinator.py adds which optimizer gets which update.
"""

import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastdp import _C, messages, torch_compat
from fastdp.errors import FastdpError, InputError, TrainingError
from fastdp.parallel import heap, validation
from fastdp.parallel.backend import Backend
from fastdp.parallel.backward import weakly
from fastdp.parallel.coordinator import Coordinator
from fastdp.parallel.options import Options
from fastdp.parallel.parameters import ParameterInfo, shared_buffers
from fastdp.parallel.peers import Peers
from fastdp.parallel.plan import Plan
from fastdp.parallel.sharding.plan import ShardedPlan, Split
from fastdp.parallel.sharding.state import Piece, StateShards, StateValue
from fastdp.parallel.sharding.steps import put_plain_tensors_in, values_in
from fastdp.parallel.sharding.tensor import ShardedTensor
from fastdp.parallel.update.base import parameters_of, update_of
from fastdp.tensors import is_dense, is_plain, lines_up


class _RequireWholeWeights:
    """A hook on the module's `state_dict`. A copy of the module gets one that does nothing."""

    def __init__(self, state: StateShards) -> None:
        self._state = weakref.ref(state)

    def __call__(self, *_: Any) -> None:
        if (state := self._state()) and not state.has_whole_weights():
            raise TrainingError(
                "an update is under way or was interrupted, so the weights may be a mix of two "
                "steps. Save between steps, and after an error resume from the last checkpoint."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (slice,)  # which takes a hook's three arguments


class ShardedModel(Coordinator):
    plan: ShardedPlan | None
    must_see_steps = True

    def __init__(
        self, module: nn.Module, device: torch.device, options: Options, peers: Peers
    ) -> None:
        super().__init__(module, device, options, peers)
        self.state = StateShards(peers, device)
        # The optimizers that may have some of that state. One that has loaded may not have stepped.
        self.holders: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # By the id of a parameter that is not sharded by element. None keeps it whole.
        self._splits: dict[int, Split | None] = {}
        self._side_engine: _C.Engine | None = None

    def start(self, why_torchs_reducer: str | None) -> None:
        super().start(why_torchs_reducer)
        if self.options.overlap == "forward" and not torch_compat.make_reads_raise:
            self.notices.log(
                'despite overlap="forward", step() waits for the weights: torch '
                f"{torch.__version__} cannot keep a script from reading one early. Upgrade torch."
            )
        heap.return_freed_memory()  # what the first broadcast has used may exceed a rank's share
        hook = self.module.register_state_dict_pre_hook(_RequireWholeWeights(self.state))
        self._remove_hook = weakref.finalize(self, hook.remove)

    # The plan

    def _check(self, parameters: Sequence[ParameterInfo], why: str | None, is_first: bool) -> bool:
        overlap = next(_overlaps(parameters, shared_buffers(self.module)), None)
        if problem := validation.first_on_any_rank(overlap, self.peers):
            raise InputError(problem)
        return super()._check(parameters, why, is_first)

    def hand_over(self, reason: str) -> None:
        raise InputError(
            f"this {type(self.module).__name__} cannot be sharded, because {reason}. Without "
            "sharding, it would be trained as under DDP."
        )

    def _splits_for(self, parameters: Sequence[ParameterInfo]) -> dict[int, Split]:
        if self._uneven_scale is not None:
            return {}
        fit = (i for i in parameters if i.trainable and i.is_dense and not i.written_by_model)
        splits = ((info.index, self._splits.get(id(info.parameter), Split())) for info in fit)
        return {index: split for index, split in splits if split}

    def _new_plan(self, parameters: Sequence[ParameterInfo]) -> ShardedPlan:
        begin, splits = weakly(self._on_first_gradient), self._splits_for(parameters)
        plan = ShardedPlan(parameters, splits, self.backend, self.options, begin)
        self.state.engine = plan.engine
        if whole := [i.name for i in plan.averaged if not i.is_dense or i.written_by_model]:
            self.notices.log(
                f"parameter '{whole[0]}' is not sharded, because it has max_norm or its elements "
                "do not fill one run of memory."
            )
        return plan

    def _note_structure(self) -> None:
        super()._note_structure()
        self._has_compiled_part = any(map(torch_compat.is_compiled, self.module.modules()))

    def shards(self, parameter: Tensor) -> bool:
        info = self.plan.by_id.get(id(parameter)) if self.plan else None
        return bool(self.plan and info and info.index in self.plan.splits)

    def _has_converted_weights(self, plan: Plan) -> bool:
        # Any change to a pending weight waits for it. The rest are looked at in the step.
        is_pending = self.plan and self.plan.pending and self.plan.pending.is_waiting
        return not is_pending and super()._has_converted_weights(plan)

    def replan(self) -> None:
        assert self.plan is not None
        self.plan.wait_for_weights()
        super().replan()
        # A new parameter may get the id of one that has gone.
        self._splits = {key: s for key, s in self._splits.items() if key in self.plan.by_id}
        self._move_state(self._pieces_for)

    def _replace_plan(self, parameters: Sequence[ParameterInfo]) -> None:
        assert self.plan is not None
        self.plan.gather_gradients()
        super()._replace_plan(parameters)

    def _pieces_for(self, value: StateValue) -> Sequence[Piece] | None:
        plan = self.plan
        info = plan.by_id.get(value.parameter_id) if plan else None
        if not (plan and info and info.index in plan.splits):
            return None
        if (owner := plan.placements[info.index].owner) >= 0:
            return (Piece(owner, 0, value.like.numel()),)
        return plan.pieces(info.index) if lines_up(value.like, info.like) else None

    def _move_state(self, pieces_for: Callable[[StateValue], Sequence[Piece] | None]) -> None:
        if len(self.holders) > 1:
            gc.collect()  # so that the state of one that the script has dropped is not moved
        self.state.move(pieces_for)
        self._unwrap_state()

    def _unwrap_state(self) -> None:
        for optimizer in list(self.holders):
            for entry in optimizer.state.values():
                put_plain_tensors_in(entry)

    # The passes

    def before_forward(self, synchronises: bool, is_compiled: bool) -> None:
        if self.plan and self.plan.pending and (is_compiled or self._has_compiled_part):
            self.notices.log(
                'despite overlap="forward", a compiled model waits for all its weights at once.'
            )
            self.plan.wait_for_weights()
        super().before_forward(synchronises, is_compiled)

    def _buffer_engine(self) -> _C.Engine:
        """Buffers are needed at once, so they must not queue behind weights that are pending."""
        if self.options.overlap != "forward" or self.backend.in_shared_memory:
            return super()._buffer_engine()
        if self._side_engine is None:
            self._side_backend = Backend(self.peers, self.device, self.options, "buffers")
            self._side_engine = self._side_backend.new_engine()
        return self._side_engine

    @property
    def sends_during_backward(self) -> bool:
        if self.options.overlap in ("none", "reduce", "update"):
            return self.options.overlap != "none"
        return not self._why_no_overlap()

    # Uneven inputs

    def go_on_unevenly(self, scale: float) -> None:
        """A rank that has run out no longer runs the script, so it cannot own a shard."""
        was_even = self._uneven_scale is None
        super().go_on_unevenly(scale)
        if was_even:
            self.notices.log(
                "a rank has run out of inputs, so until join() ends every rank keeps the whole "
                "gradients and optimizer state."
            )
            self.replan()

    def go_on_evenly(self) -> None:
        super().go_on_evenly()
        self.replan()

    # The step

    def plan_for_step(self, optimizer: Optimizer) -> ShardedPlan | None:
        """None if nothing is sharded, so that the step is local."""
        if not (self.plan and self.plan.splits):
            return None
        if torch_compat.in_backward() and self.plan.engine.in_backward:
            raise TrainingError(
                "optimizer.step() was called during backward(), which sharding does not allow. "
                'Call it afterwards; overlap="update" is the way to update during backward.'
            )
        self.plan.wait_for_weights()
        self._require_idle(self.plan)
        self.backend.follow_torch_threads()
        if self._needs_new_plan(self.plan, is_in_forward=False):
            self.replan()
        if self._next.has_local_gradients and any(map(self._is_local, parameters_of(optimizer))):
            raise TrainingError(
                "optimizer.step() came after a backward() whose gradients were not averaged, which "
                "sharding does not allow. Call the wrapper and not its .module, and run the last "
                "forward pass of a step outside no_sync()."
            )
        self.peers.note_exchange()
        return self.plan

    def _is_local(self, parameter: Tensor) -> bool:
        grad = parameter.grad
        is_lazy = (
            isinstance(grad, ShardedTensor) and getattr(grad.sharded_value, "addend", None) is None
        )
        return self.shards(parameter) and grad is not None and not is_lazy

    def consolidate(self, optimizer: Optimizer, to: int | None) -> None:
        """As in ZeRO, `to` is a rank of the default group. None is our first."""
        ranks = torch.distributed.get_process_group_ranks(self.peers.group)
        if to is not None and to not in ranks:
            raise InputError(f"to is {to!r}. Pass one of the model's ranks: {ranks}.")
        if self._uneven_scale is None:
            values = values_in(optimizer.state.values(), self.state)
            self.state.consolidate(values, 0 if to is None else ranks.index(to))

    def weight_norms(self, parameters: Sequence[Tensor]) -> Tensor:
        if not (self.plan and self.plan.splits):
            return super().weight_norms(parameters)
        self.plan.wait_for_weights()
        if self._needs_new_plan(self.plan, is_in_forward=False):
            self.replan()
        return self.plan.weight_norms(parameters)

    # Reports, and the end

    def stats(self) -> dict[str, Any]:
        plan, stats = self.plan, super().stats()
        return stats | {
            "shard": bool(plan and plan.splits),
            "overlap": self.options.overlap or stats["overlap"],
            "gathers": plan.engine.gathers if plan else 0,
            "sharded_state_bytes": sum(piece.nbytes for piece in self.state.pieces.values()),
        }

    def close(self) -> None:
        """Collective: makes the gradients and the state whole."""
        if plan := self.plan:
            try:
                self._require_idle(plan)
                plan.wait_for_weights()
                plan.engine.barrier(_C.Operation.NEW_PLAN, self.backend.stream(), 1)
                plan.gather_gradients()
                self._move_state(lambda _: None)
            except FastdpError as error:
                messages.warn(f"close() could not recover everything: {error}")
                self.state.recover()
                self._unwrap_state()
                self._drop_lost_state()
        self._remove_hook()
        super().close()
        for update in filter(None, map(update_of, self.holders)):
            update.uninstall()
        self.holders.clear()
        self._side_engine = None
        self.state.close()

    def _drop_lost_state(self) -> None:
        for optimizer in list(self.holders):
            for parameter, entry in list(optimizer.state.items()):
                if values_in([entry], self.state):
                    del optimizer.state[parameter]


def _overlaps(parameters: Sequence[ParameterInfo], buffers: dict[str, Tensor]) -> Iterator[str]:
    named = [(info.name, info.parameter, info.trainable) for info in parameters]
    named += [(name, buffer, False) for name, buffer in buffers.items()]
    extents = sorted(
        (t.data_ptr(), t.data_ptr() + t.nbytes, name, trainable)
        for name, t, trainable in named
        if is_plain(t) and t.numel() and t.data_ptr() and is_dense(t)
    )
    for first, second in itertools.pairwise(extents):
        if second[0] < first[1] and (first[3] or second[3]):
            yield (
                f"'{first[2]}' and '{second[2]}' are separate tensors over the same memory, which "
                "sharding does not allow. To tie them, assign the Parameter itself (b.weight = "
                "a.weight); otherwise clone one."
            )
