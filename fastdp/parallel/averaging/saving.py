"""Has `state_dict()` give the mean of the ranks' weights within a period, even on one rank alone.

An unchanged script cannot end the period before it saves, and mostly saves on rank 0 only. So that
rank fetches the others' weights, and puts the mean in place of its own. It takes its own back if
training goes on, so saving never changes the result of training.
"""

import functools
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fastdp.errors import FastdpError, TrainingError
from fastdp.parallel.notices import Notices
from fastdp.parallel.peers import Peers
from fastdp.tensors import fingerprints, flat, is_dense

# Of each weight. They tell whether the script has put other weights in, such as an EMA's.
_SAMPLED_ELEMENTS = 16


def _samples_of(weights: list[Tensor]) -> list[Tensor]:
    dense = (weight.detach() for weight in weights if is_dense(weight))
    return [flat(weight)[:_SAMPLED_ELEMENTS] for weight in dense]


def _joined(samples: list[Tensor]) -> Tensor:
    return torch.cat(samples) if samples else torch.empty(0)


class _Offer:
    """This rank's weights after its latest step, for the side channel's thread."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.weights: list[Tensor] = []  # those of them that are parameters
        self.sample = torch.empty(0)
        self.own: list[Tensor] | None = None  # their values, once a mean may be in their place
        self.steps = 0
        self.is_changing = False
        self.ready: torch.cuda.Event | None = None

    def copies(self) -> list[Tensor]:
        """[] if they are no longer what the step left."""
        copies = [tensor.detach().to("cpu", copy=True) for tensor in self.tensors]
        return copies if _joined(_samples_of(self.weights)).equal(self.sample) else []

    def _has_passed(self, steps: int) -> bool:
        return self.is_changing or self.steps > steps  # read in the order opposite to their writing

    def __call__(self, steps: int) -> list[Tensor] | None:
        """[] means that this rank's weights have changed since that step."""
        if self.steps < steps or (self.ready and not self.ready.query()):
            return None
        copies = [] if self._has_passed(steps) else self.own or self.copies()
        copies = self.own or copies  # the script's thread may have overwritten them meanwhile
        return [] if self._has_passed(steps) else copies


class MeanForSaving:
    """The module's hooks own it, since a script may drop its wrapper before it saves."""

    def __init__(
        self, module: nn.Module, device: torch.device, peers: Peers, notices: Notices
    ) -> None:
        """Collective."""
        self._device, self._notices = device, notices
        self._rank, self._size = peers.rank, peers.size
        self._offer = _Offer()
        self._service = peers.serve(self._offer, "weights")
        self._is_due = self._is_training = False
        self._thread = threading.get_ident()
        self._of_mean: list[Any] | None = None  # its fingerprints, while it is in place
        self._addresses: list[int] = []
        self._samples: list[Tensor] = []  # views
        self._hooks = [part.register_state_dict_pre_hook(_Hook(self)) for part in module.modules()]

    def follow(self, tensors: Iterable[Tensor]) -> None:
        self.before_training()
        offer = self._offer
        offer.tensors = [tensor for tensor in tensors if tensor.is_floating_point()]
        offer.weights = [tensor for tensor in offer.tensors if isinstance(tensor, nn.Parameter)]

    def before_training(self) -> None:
        self._is_training = True
        of_mean, self._of_mean = self._of_mean, None
        if of_mean is not None:
            offer = self._offer
            now = fingerprints([tensor.data for tensor in offer.tensors], self._device)
            for tensor, own, then, found in zip(
                offer.tensors, offer.own or (), of_mean, now, strict=True
            ):
                if then == found:  # or the script has written to it, and that stays
                    _write(tensor, own)

    def before_change(self) -> None:
        self.before_training()
        self._offer.is_changing = True

    def after_change(self, steps: int, is_apart: bool) -> None:
        offer = self._offer
        if (addresses := list(map(Tensor.data_ptr, offer.weights))) != self._addresses:
            self._addresses, self._samples = addresses, _samples_of(offer.weights)
        offer.sample = _joined(self._samples)
        if self._device.type == "cuda":
            offer.ready = torch.cuda.current_stream(self._device).record_event()
        offer.own, offer.steps, offer.is_changing = None, steps, False
        self._is_due, self._is_training, self._thread = is_apart, False, threading.get_ident()

    def put_in_place(self) -> None:
        if not self._is_due or self._of_mean is not None:
            return
        try:
            means = self._fetch_means()
        except FastdpError as error:
            self._is_due = False
            self._notices.warn(
                f"state_dict() has rank {self._rank}'s own weights, and not the mean of the ranks, "
                f"because it came within a period of averaging and {str(error).rstrip('.')}. Save "
                "after a multiple of the period, or have the other ranks wait in a barrier.",
                key="own weights",
            )
            return
        for tensor, mean in zip(self._offer.tensors, means, strict=True):
            _write(tensor, mean)
        self._of_mean = fingerprints([t.data for t in self._offer.tensors], self._device)
        self._notices.log(
            "state_dict() came within a period of averaging, so it has fetched the weights of the "
            "other ranks, to give their mean."
        )

    def _fetch_means(self) -> list[Tensor]:
        """Adds up in the order of the ranks, so that all of them get the same bits."""
        offer = self._offer
        if self._is_training or threading.get_ident() != self._thread:
            raise TrainingError("the next step may have begun")
        if self._service is None:
            raise TrainingError("the ranks have no side channel")
        if not (own := offer.copies()):
            raise TrainingError("the script has changed them since the last step")
        offer.own = own
        sums = [torch.zeros_like(t, dtype=torch.promote_types(t.dtype, torch.float32)) for t in own]
        are_same = [True] * len(own)  # a mean would round a constant
        for rank in range(self._size):
            theirs = own if rank == self._rank else self._service.fetch({rank: offer.steps})[rank]
            if [tensor.shape for tensor in theirs] != [tensor.shape for tensor in own]:
                raise TrainingError(f"rank {rank} has changed its weights since that step")
            for index, tensor in enumerate(theirs):
                sums[index].add_(tensor, alpha=1 / self._size)
                are_same[index] &= tensor.equal(own[index])
        return [t if is_same else m for t, m, is_same in zip(own, sums, are_same, strict=True)]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def _write(tensor: Tensor, value: Tensor) -> None:
    with torch.inference_mode():  # which may also write to buffers that were made in that mode
        tensor.data.copy_(value)


class _Hook:
    """A copy of the module gets one that does nothing."""

    def __init__(self, mean: MeanForSaving) -> None:
        self._mean = mean

    def __call__(self, *_: Any) -> None:
        self._mean.put_in_place()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (slice,)  # which takes a hook's three arguments
