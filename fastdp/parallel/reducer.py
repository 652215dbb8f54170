"""What happens around one model's forward and backward passes. It knows no optimizer."""

import dataclasses
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastdp import _C, torch_compat
from fastdp.errors import TrainingError
from fastdp.parallel import open_models, ordering, validation
from fastdp.parallel.backend import Backend
from fastdp.parallel.backward import NextReduction, Trait, weakly
from fastdp.parallel.broadcast import overwrite_through
from fastdp.parallel.buffers import BufferSync
from fastdp.parallel.notices import Notices
from fastdp.parallel.options import CODEC_BITS, Options
from fastdp.parallel.parameters import (
    ParameterInfo,
    list_parameters,
    shared_buffers,
    shared_parameters,
)
from fastdp.parallel.peers import Peers
from fastdp.parallel.plan import Plan
from fastdp.parallel.watch import watch_structure
from fastdp.tensors import tensors_in


class Reducer:
    """The base of Coordinator, which adds the optimizers."""

    # None with a single rank, and once torch's reducer has taken over.
    plan: Plan | None = None
    buffers: BufferSync | None = None
    # Hears of each forward pass that records gradients: before_forward(), after_forward(output).
    observer: Any = None

    def __init__(
        self, module: nn.Module, device: torch.device, options: Options, peers: Peers
    ) -> None:
        """Collective. Call `start` next."""
        self.module, self.device, self.options, self.peers = module, device, options, peers
        self.backend = self._new_backend()
        self.notices = Notices(peers.rank)
        self._reductions = 0
        self.is_handed_over = self._has_lost_its_plan = False
        # A static graph may give a weight two gradients in a pass, as it may under DDP.
        self.may_repeat_gradients = False
        # Of this model, and of every other that has had a forward pass beside it. None is ever
        # dropped: the ranks must choose alike, and they may collect a model at different times.
        self.traits = Trait(0)
        # Inside join(), once a rank has run out of inputs: what multiplies each mean.
        self._uneven_scale: float | None = None
        # Inside join(), if this rank has put that off: waits to learn it, and so may set the scale.
        self.ask_who_has_run_out: Callable[[], object] | None = None
        self._next = NextReduction()
        self._on_output_gradient = weakly(self._enter_from_output)
        self._on_end_of_backward = weakly(self._end_backward)
        self._unregister: Callable[[], object] | None = None

    def _new_backend(self) -> Backend:
        return Backend(self.peers, self.device, self.options)

    def start(self, why_torchs_reducer: str | None) -> None:
        """Collective. Afterwards, `is_handed_over` says whether the wrapper needs that reducer."""
        module, options = self.module, self.options
        parameters = list_parameters(module)
        self._note_structure()
        if self._check(parameters, why_torchs_reducer, is_first=True):
            self.plan = self._new_plan(parameters)
            if shared_buffers(module):  # the script may turn their broadcast on later
                self.buffers = BufferSync(module, self.device, self.peers)
            self.backend.announce(options.shards)
            if options.compress in CODEC_BITS and self.plan.encoded_share < 0.5:
                self.notices.log(
                    f'compress="{options.compress}" applies to only {self.plan.encoded_share:.0%} '
                    "of the gradients, because small tensors travel exactly."
                )
        if options.init_sync:
            self.broadcast_model()
        self._unregister = open_models.register(self)
        if options.overlap == "update" and not options.shards:
            self.notices.log('without sharding, overlap="update" updates in step() as usual.')

    def broadcast_model(self) -> None:
        buffers = shared_buffers(self.module) if self.options.init_sync_buffers else {}
        self._broadcast([*shared_parameters(self.module).values(), *buffers.values()])

    @property
    def is_open(self) -> bool:
        return self._unregister is not None

    # The plan

    def _check(self, parameters: Sequence[ParameterInfo], why: str | None, is_first: bool) -> bool:
        """Collective. Returns whether the engine is to average these."""
        validation.require_alike(self.module, parameters, self.options, self.peers, is_first)
        if self.backend.peers.size > 1:
            found = validation.beyond_the_engine(self.module, parameters, self.device)
            why = validation.first_on_any_rank(why or next(found, None), self.peers)
        if why:
            self.hand_over(why)
        return not why and self.backend.peers.size > 1

    def _new_plan(self, parameters: Sequence[ParameterInfo]) -> Plan:
        return Plan(parameters, self.backend, self.options, weakly(self._on_first_gradient))

    def _note_structure(self) -> None:
        self._structure = watch_structure(self.module)
        if norms := [m for m in self.module.modules() if isinstance(m, nn.SyncBatchNorm)]:
            self.traits |= Trait.SYNC_BATCH_NORM
            ordering.watch_collectives(norm.process_group for norm in norms)
        if self.buffers:
            self.buffers.find_buffers()

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        if self.plan:
            self.plan.broadcast(tensors)
        elif self.peers.size > 1:
            overwrite_through(tensors, self.peers.broadcast)

    def _needs_new_plan(self, plan: Plan, is_in_forward: bool) -> bool:
        if plan.any_unfrozen() or self._has_converted_weights(plan):
            return True
        if not self._structure.changed():
            return False
        current = shared_parameters(self.module)
        if list(map(id, current.values())) == list(plan.by_id):
            self._note_structure()
            return False
        # Under torch.func.functional_call, other tensors stand in for the length of one call.
        return not (is_in_forward and list(current) == [info.name for info in plan.parameters])

    def _must_replan(self, plan: Plan, is_in_forward: bool) -> bool:
        """Not while some ranks have run out of inputs."""
        if self._uneven_scale is not None or not self._needs_new_plan(plan, is_in_forward):
            return False
        if self.ask_who_has_run_out:
            self.ask_who_has_run_out()
        return self._uneven_scale is None

    def _has_converted_weights(self, plan: Plan) -> bool:
        if plan.table.take_moves():
            plan.has_converted_weights = not all(info.has_same_form() for info in plan.parameters)
            if not plan.has_converted_weights:
                plan.attach_hooks()
        return plan.has_converted_weights

    def replan(self) -> None:
        """Collective. Changes nothing if the ranks refuse the new plan."""
        old = self.plan
        assert old is not None
        old.engine.barrier(_C.Operation.NEW_PLAN, self.backend.stream())
        parameters = list_parameters(self.module, {id(info.parameter) for info in old.averaged})
        if self._check(parameters, None, is_first=False):
            self._replace_plan(parameters)
        self._note_structure()
        self._broadcast(i.parameter for i in parameters if id(i.parameter) not in old.by_id)

    def _replace_plan(self, parameters: Sequence[ParameterInfo]) -> None:
        self._release_plan()  # first, so that its memory serves the new one
        self._has_lost_its_plan = True
        self.plan = self._new_plan(parameters)
        self._has_lost_its_plan = False

    def _release_plan(self) -> None:
        if self.plan:
            self.plan.release()
        self.plan = None

    def compress(self, compress: str | None) -> None:
        """Collective: changes that option."""
        earlier, self.options = self.options, dataclasses.replace(self.options, compress=compress)
        if earlier.compress in CODEC_BITS:
            self.notices.log(f'the script\'s comm hook replaces compress="{earlier.compress}".')
        if self.plan and self.options != earlier:
            self._require_idle(self.plan)
            self.replan()

    def hand_over(self, reason: str) -> None:
        """Local: from now on torch's reducer averages the gradients."""
        if self.plan:
            self._require_idle(self.plan)
        self._release_plan()
        self.buffers, self.is_handed_over = None, True
        self.traits |= Trait.TORCHS_REDUCER
        if self.options.compress in CODEC_BITS:
            self.notices.log(f'compress="{self.options.compress}" is off, because {reason}.')
            self.options = dataclasses.replace(self.options, compress=None)
        self.notices.log(
            f"torch's reducer averages the gradients of this {type(self.module).__name__}, as "
            f"under DDP, because {reason}. The optimizer's update stays fused where it can be."
        )

    def awaited_outputs(self) -> list[Tensor] | None:
        """Those of the forward pass whose gradients are yet to be averaged, if there is one."""
        outputs = (reference() for reference in self._next.outputs)
        return [t for t in outputs if t is not None] if self._next.is_expected else None

    def _require_idle(self, plan: Plan) -> None:
        if plan.engine.in_backward:
            plan.engine.fail(
                "an earlier backward() was interrupted after its gradients had begun to leave. "
                "Call close() and fuse() again on every rank."
            )
        plan.engine.check()

    # The forward pass

    def before_forward(self, synchronises: bool, is_compiled: bool) -> None:
        """Local, unless the pass is to be averaged and the model has changed."""
        self.backend.native_device.check()  # a GPU may have failed since the last call
        if not torch.is_grad_enabled():
            return
        if self._has_lost_its_plan:
            raise TrainingError(
                "an earlier error came while the buckets were being rebuilt, so gradients can no "
                "longer be averaged. Call close() and fuse() again on every rank."
            )
        if self.observer:
            self.observer.before_forward()
        self._tell_other_models()
        if plan := self.plan:
            self._require_idle(plan)
            self._next.unqueue()
            if synchronises and self._must_replan(plan, is_in_forward=True):
                self.replan()

    def _tell_other_models(self) -> None:
        for other in open_models.all_open():
            if other is self:
                continue
            if other.peers.group is self.peers.group:
                other.traits |= self.traits
            if self.plan and other.plan and not self.plan.by_id.keys().isdisjoint(other.plan.by_id):
                other.traits |= Trait.SHARED_PARAMETERS

    def sync_buffers(self, is_wanted: bool, synchronises: bool) -> None:
        """`is_wanted` says that DDP would broadcast them before this forward pass."""
        if self.buffers and self.plan:
            is_training = torch.is_grad_enabled() and self.module.training
            self.buffers.before_forward(self._buffer_engine(), is_wanted, is_training)
            if is_training:
                self.buffers.is_broadcast_due = synchronises

    def broadcast_buffers(self) -> None:
        """Collective: for a loop that evaluates the plain model."""
        if self.buffers and self.plan and self.options.forward_sync_buffers:
            self.buffers.broadcast(self._buffer_engine())

    def _buffer_engine(self) -> _C.Engine:
        assert self.plan is not None
        return self.plan.engine

    def after_forward(self, output: Any, synchronises: bool) -> None:
        """Of a pass that records gradients."""
        # First, so that its hooks on the output, and the callbacks they queue, run before ours.
        if self.observer and not torch_compat.in_backward():
            self.observer.after_forward(output)
        self.expect_backward(output, synchronises)

    def expect_backward(self, output: Any, synchronises: bool) -> None:
        if self.plan:
            outputs = [tensor for tensor in tensors_in(output) if tensor.grad_fn is not None]
            self._next.note_forward(outputs, synchronises, self.plan.table.had_unused)
            for tensor in outputs if synchronises else ():
                tensor.register_hook(self._on_output_gradient)
            if not (self._next.is_queued or self.plan.engine.in_backward):
                self.plan.table.reset()  # it may have declined an earlier backward pass

    # The backward pass

    def _enter_backward(self, plan: Plan) -> bool:
        """False if this pass has been entered already."""
        if self._next.is_queued:
            return False
        self._require_idle(plan)
        plan.table.reset()
        self._next.queue(self._on_end_of_backward)
        return True

    def _enter_from_output(self) -> None:
        plan = self.plan
        if plan and self._enter_backward(plan) and torch_compat.backward_accumulates():
            self._next.is_due = self._next.is_expected and plan.any_trainable()
            if self._next.is_expected and self._next.graphs_are_complete:
                plan.table.find_absent()

    def _on_first_gradient(self) -> bool:
        """Returns whether it has begun a reduction."""
        if self.plan and (self._next.is_expected or self._next.is_queued):
            self._enter_backward(self.plan)
            self._begin_reduction(self.plan, self._overlaps_this_pass(self.plan))
            return True
        self._next.has_local_gradients = True
        return False

    def _end_backward(self) -> None:
        # A nested pass ends before the models that are ahead, of whose buckets the ranks may have
        # sent different numbers.
        if self._next.is_nested and (ahead := self._models_ahead()):
            self._next.defer_behind(ahead[-1]._next)
            return
        deferred = self._next.deferred
        self._reduce_the_rest()
        for end_backward in deferred:
            end_backward()

    def _reduce_the_rest(self) -> None:
        was_due, plan = self._next.unqueue(), self.plan
        if plan and was_due and not plan.engine.in_backward:
            self._begin_reduction(plan, overlaps=False)
        if plan and plan.engine.in_backward:  # autograd.grad(), for one, fires no parameter's hook
            self._finish_reduction(plan)
            if self._structure.changed():
                self._average_replacements(plan)

    def _average_replacements(self, plan: Plan) -> None:
        """Parameters that were replaced for good look like functional_call's until now."""
        if self._must_replan(plan, is_in_forward=False):
            self.replan()
            self.average_now()
            for parameter in shared_parameters(self.module).values() if self.is_handed_over else ():
                if parameter.grad is not None:  # torch's reducer comes too late for this pass
                    grad = parameter.grad.data.div_(self.peers.size)
                    self.peers.wait(dist.all_reduce(grad, group=self.peers.group, async_op=True))

    @property
    def sends_during_backward(self) -> bool:
        if self.options.overlap in ("none", "reduce"):
            return self.options.overlap == "reduce" and Trait.SHARED_PARAMETERS not in self.traits
        # CPUs that share memory do the averaging themselves, so it would only interrupt the pass.
        return not (self.backend.in_shared_memory or self._why_no_overlap())

    def _why_no_overlap(self) -> str | None:
        if self.may_repeat_gradients:
            return "its static graph may give a weight two gradients in a pass"
        if Trait.TORCHS_REDUCER in self.traits:
            return "torch's reducer averages another model on the same process group"
        if Trait.SHARED_PARAMETERS in self.traits:
            return "another wrapper has some of its parameters"
        if Trait.SYNC_BATCH_NORM not in self.traits:
            return None
        if Trait.UNUSED_PARAMETERS in self.traits:
            return (
                "with find_unused_parameters or static_graph, the ranks could send a bucket on "
                "different sides of a SyncBatchNorm's collective"
            )
        if self.plan and not ordering.can_order(self.plan):
            return (
                "this version of torch cannot order SyncBatchNorm's collectives against ours, and "
                "NCCL_LAUNCH_ORDER_IMPLICIT=1 was not set for the job"
            )
        return None

    def _overlaps_this_pass(self, plan: Plan) -> bool:
        overlaps, why = self.sends_during_backward, None
        if self.options.overlap in (None, "forward"):
            if overlaps and not self._has_its_turn():
                overlaps, why = False, "another model's come first, and are not yet complete"
            elif not (overlaps or self.options.shards or self.backend.in_shared_memory):
                why = self._why_no_overlap()  # a sharded model says what else this costs
        elif self.options.overlap == "reduce" and not overlaps:
            why = self._why_no_overlap()
        if why and self._reductions:
            self.notices.log(
                f"the gradients of this {type(self.module).__name__} leave only at the end of "
                f"backward(), because {why}."
            )
        if overlaps and Trait.SYNC_BATCH_NORM in self.traits:
            engine = plan.engine
            ordering.watch_transfers(plan, plan, lambda: engine.in_backward)
        return overlaps

    def _has_its_turn(self) -> bool:
        is_nested = self._next.is_nested  # and so it may get more gradients before it ends
        return all(not is_nested and other._makes_way_for(self) for other in self._models_ahead())

    def _models_ahead(self) -> list["Reducer"]:
        """Models on one group send all their buckets in the order in which the pass reached them.

        That is the order of their callbacks, so it holds whether or not a rank overlaps. On CPUs
        so do models on different groups, because sending a bucket may wait for the other ranks.
        """
        ahead = [
            other
            for other in open_models.all_open()
            if other.peers.group is self.peers.group
            or other.device.type == self.device.type == "cpu"
            if other._next.is_ahead_of(self._next) and other.plan and other.plan.any_trainable()
        ]
        return sorted(ahead, key=lambda other: other._next.place)

    def _makes_way_for(self, other: "Reducer") -> bool:
        """Sends its last bucket early, if it can and will then need no other transfer."""
        assert self.plan is not None
        is_in_order = other.backend.native_device is self.backend.native_device
        # Sharded, it may gather a gradient at the end, which a rank that waits would do earlier.
        may_differ = self.options.shards and Trait.UNUSED_PARAMETERS in self.traits
        return (
            (is_in_order or self.device.type == "cpu")
            and not may_differ
            and self._next.thread == threading.get_ident()
            and self.plan.engine.in_backward
            and not self._structure.changed()
            and self.plan.engine.try_send_all(self.backend.stream())
        )

    def _begin_reduction(self, plan: Plan, overlaps: bool) -> None:
        self._announce_reduction()
        step = _C.Step()
        step.is_unchecked = self._uneven_scale is not None or self._next.follows_uneven_steps
        plan.begin_reduction(_C.Overlap.REDUCE if overlaps else _C.Overlap.NONE, step)

    def _announce_reduction(self) -> None:
        self.backend.follow_torch_threads()
        self.peers.note_exchange()
        if self.buffers:
            self.buffers.evaluations.end_round()

    def _finish_reduction(self, plan: Plan) -> None:
        plan.finish_reduction()
        self._next = NextReduction()
        if self.buffers:
            self.buffers.is_broadcast_due = True
            self.buffers.evaluations.forget_earlier_rounds()
        if self._uneven_scale not in (None, 1):
            grads = (info.parameter.grad for info in plan.averaged)
            torch_compat.foreach_mul_([g.data for g in grads if g is not None], self._uneven_scale)
        if self.may_repeat_gradients:
            self.may_repeat_gradients = plan.engine.had_second_gradient
        self._reductions += 1
        if drift := plan.engine.take_drift():
            self.notices.warn(f"{drift} Training goes on, as under DDP.", key="drift")

    def average_now(self) -> None:
        """Collective: a reduction outside backward, of whatever is in `.grad`."""
        if plan := self.plan:
            self._begin_reduction(plan, overlaps=False)
            self._finish_reduction(plan)

    # Uneven inputs

    def go_on_unevenly(self, scale: float) -> None:
        """Collective: some ranks have run out of inputs. `scale` multiplies each mean."""
        self._uneven_scale = scale

    def go_on_evenly(self) -> None:
        """Collective."""
        self._uneven_scale = None
        self._next.follows_uneven_steps = True

    # Reports, and the end

    def stats(self) -> dict[str, Any]:
        overlap = "reduce" if self.plan and self.sends_during_backward else "none"
        return {
            "rank": self.peers.rank,
            "world_size": self.peers.size,
            "transport": "torch" if self.is_handed_over else self.backend.transport,
            "shard": False,
            "overlap": overlap,
            "compress": self.options.compress,
            "buckets": len(self.plan.layout.buckets) if self.plan else 0,
            "bucket_bytes": self.plan.transport.bytes if self.plan else 0,
            "averages": 0,
            "gathers": 0,
            "sharded_state_bytes": 0,
        }

    def close(self) -> None:
        if self.plan and self.plan.engine.in_backward:  # releases the other ranks
            self.plan.engine.fail("the model was closed after a backward() that was interrupted")
        self._release_plan()
        self.buffers = None
        unregister, self._unregister = self._unregister, None
        if unregister:
            unregister()
        self.peers.close()
