"""Decides, from inside autograd, when a round begins and ends."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from fastdp.parallel.gradients.rounds import Arrival, Rounds
from fastdp.parallel.plan.layout import Layout, Slot
from fastdp.tensors import tensors_in


class RoundOwner(Protocol):
    rounds: Rounds

    def require_no_round(self) -> None: ...
    def begin_round(self) -> None: ...
    def finish_round(self) -> None: ...


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _gradient_accumulator(parameter: Tensor) -> Any:
    """Its hooks run after the script's own, survive freezing, and leave the Parameter untouched."""
    required = parameter.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
    parameter.requires_grad_(required)
    return node


def _weakly(method: Callable[[], None]) -> Callable[..., None]:
    """The garbage collector cannot see into autograd's nodes, so a hook must not own its owner."""
    reference = weakref.WeakMethod(method)

    def hook(*_: Any) -> None:
        if alive := reference():
            alive()

    disabled: Callable[..., None] = torch.compiler.disable(hook)
    return disabled


def _nothing() -> None:
    return None


class Hooks:
    """A parameter's hook only takes a note, unless it is the first or fills its bucket.

    Python that runs between autograd's kernels finds the caches cold, and so costs several times
    what it does in one loop over the notes.
    """

    def __init__(self, owner: RoundOwner) -> None:
        self._owner = weakref.proxy(owner)
        self._handles: dict[Any, Any] = {}
        self._on_output = _weakly(self._arm)
        self._on_end = _weakly(self._end)
        self._arrivals: list[Arrival] = []
        # For each bucket, how many more hooks may fire before one of them must call `_attend`.
        self._quiet_for: list[int] = []
        # The latest forward pass asked for averaging, and has not had it.
        self._expected = False
        # The queued end-of-backward callback. It dies with a pass that raises.
        self._queued: Callable[[], object] = _nothing
        # A backward pass has left gradients that are this rank's alone.
        self.unreduced = False

    def attach(self, layout: Layout) -> None:
        hooked = self.detach()
        self._quiet_for = [0] * len(layout.buckets)
        attend = _weakly(self._attend)
        for slot in layout.averaged:
            node = _gradient_accumulator(slot.parameter)  # kept: autograd holds it only weakly
            if node not in hooked and slot.parameter.grad is not None:  # it arrived unseen
                self.unreduced = True
            bucket = layout.placements[slot.index].bucket
            hook = _note_taker(slot, bucket, layout.stream, self._arrivals, self._quiet_for, attend)
            self._handles[node] = node.register_hook(hook)

    def detach(self) -> set[Any]:
        """Returns the nodes that were hooked."""
        handles, self._handles = self._handles, {}
        for handle in handles.values():
            handle.remove()
        return set(handles)

    def _stay_quiet(self, hooks: int) -> None:
        self._quiet_for[:] = [hooks] * len(self._quiet_for)

    def reset(self) -> None:
        """Outside backward."""
        self._queued = _nothing
        self._arrivals.clear()
        self._stay_quiet(0)

    def after_forward(self, output: Any, synchronise: bool) -> None:
        self._expected = synchronise and bool(self._handles)
        if self._expected:
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(self._on_output)

    def _arm(self) -> None:
        # The outputs' hooks get here first as a rule. From a parameter's hook under reentrant
        # checkpointing, the callback would run at the end of the inner backward pass.
        if self._queued() is None:
            self._owner.require_no_round()
            self.reset()
            callback = functools.partial(self._on_end)
            self._queued = weakref.ref(callback)
            torch.autograd.Variable._execution_engine.queue_callback(callback)

    def _take_arrivals(self) -> list[Arrival]:
        # The hook of a parameter that was frozen after the forward pass fires, but adds nothing.
        arrivals = [arrival for arrival in self._arrivals if arrival[0].parameter.requires_grad]
        self._arrivals.clear()
        return arrivals

    def _attend(self) -> None:
        rounds, arrivals = self._owner.rounds, self._take_arrivals()
        if not arrivals:
            return
        if rounds.active:
            rounds.offer(arrivals)
        elif self._expected or self._queued():
            self._arm()
            self._owner.begin_round()
            rounds.offer(arrivals)
            self._quiet_for[:] = rounds.missing()
        else:
            self.unreduced = True
            self._stay_quiet(len(self._handles))

    def _end(self) -> None:
        rounds, arrivals = self._owner.rounds, self._take_arrivals()
        self.reset()
        if rounds.active:  # autograd.grad(), for one, fires no parameter's hook
            rounds.offer(arrivals)
            self._owner.finish_round()

    def round_ended(self) -> None:
        self._expected = self.unreduced = False


def _note_taker(
    slot: Slot,
    bucket: int,
    stream: Callable[[], int],
    arrivals: list[Arrival],
    quiet_for: list[int],
    attend: Callable[[], None],
) -> Callable[[Any, Any], None]:
    def hook(_inputs: Any, _outputs: Any) -> None:
        arrivals.append((slot, stream()))
        quiet_for[bucket] -= 1
        if quiet_for[bucket] <= 0:
            attend()

    # Cheaper than torch.compiler.disable, for a backward() called from compiled code.
    torch._dynamo.eval_frame.skip_code(hook.__code__)
    return hook
