"""Inside a compared script: times the optimizer's steps, and stops the script after the last.

It is the same under DDP and under fastdp, so that it costs both the same.
"""

import collections
import itertools
import os
import signal
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from fastdp import clock, torch_compat
from fastdp.compare import weights
from fastdp.compare.folder import Report, RunFolder
from fastdp.dropin import recording, settings
from fastdp.parallel import tally
from fastdp.parallel.parameters import shared_parameters
from fastdp.parallel.update.base import parameters_of
from fastdp.parallel.wrapper import DistributedDataParallel, coordinator_of
from fastdp.tensors import tensors_in

# Far more than any script accumulates. Without a limit, it would train to its end.
_MOST_PASSES_IN_A_STEP = 4096


class _Probe:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._steps = folder, folder.steps()
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._wrappers: list[weakref.ref[TorchDDP]] = []
        self._device = torch.device("cpu")
        # Each optimizer's steps are counted apart, and the first to have enough ends the run.
        self._marks: weakref.WeakKeyDictionary[Optimizer, list[clock.Mark]]
        self._marks = weakref.WeakKeyDictionary()
        self._has_started = False
        self._idle_passes = 0
        # By the wrapper's id, since the first step: the passes whose gradients are averaged.
        self._reductions: collections.Counter[int] = collections.Counter()
        # A wrap comes first, so this runs after the hooks that fastdp has added for it.
        register_optimizer_step_post_hook(_after_step)
        folder.note_progress(self._rank, 0)

    def watch(self, wrapper: TorchDDP) -> None:
        self._wrappers.append(weakref.ref(wrapper))
        self._device, self._has_started = wrapper.device, False
        wrapper.register_forward_pre_hook(_before_forward)

    def _models(self) -> list[TorchDDP]:
        return [wrapper for each in self._wrappers if (wrapper := each()) is not None]

    def _weights(self) -> list[Tensor]:
        shared = (shared_parameters(model.module).values() for model in self._models())
        return list(dict.fromkeys(itertools.chain(*shared)))

    def before_forward(self, wrapper: TorchDDP) -> None:
        if not torch.is_grad_enabled() or torch_compat.in_backward():
            return
        if not self._has_started:  # only now, since a script may load weights after it wraps
            self._has_started = True
            weights.save(self._weights(), self._folder.weights(self._rank, "start"))
        if self._marks:
            self._reductions[id(wrapper)] += wrapper.require_backward_grad_sync
        self._idle_passes += wrapper.training
        if self._idle_passes > _MOST_PASSES_IN_A_STEP:
            problem = (
                f"made {_MOST_PASSES_IN_A_STEP:,} forward passes in which no torch.optim.Optimizer "
                "stepped on the wrapped model, so it has no steps to time."
            )
            stop(self._folder, {"problem": problem})

    def after_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._marks and (
            set(self._weights()).isdisjoint(parameters_of(optimizer))
        ):
            return
        if torch_compat.steps_in_progress() > 1:
            return
        marks = self._marks.setdefault(optimizer, [])
        marks.append(clock.mark(self._device))
        self._idle_passes = 0
        if len(marks) == self._steps:
            stop(self._folder, self._report(marks))
        self._folder.note_progress(self._rank, max(map(len, self._marks.values())))

    def _report(self, marks: list[clock.Mark]) -> Report:
        ms = [clock.milliseconds(*pair) for pair in itertools.pairwise(marks)]
        peak = tally.peak_bytes_with(self._device, tally.kept)
        models = self._models()
        for model in models:
            if isinstance(model, DistributedDataParallel):
                model.average()
        weights.save(self._weights(), self._folder.weights(self._rank, "end"))
        recording.stop()
        is_gpu = self._device.type == "cuda"
        return {
            "rank": self._rank,
            "ranks": self._size,
            "device": torch.cuda.get_device_name(self._device) if is_gpu else "cpu",
            "ms": ms,
            "peak_bytes": peak,
            "parameters": sum(weight.numel() for weight in self._weights()),
            "models": [self._describe(model, len(ms)) for model in models],
            "notes": tally.limits(),
        }

    def _describe(self, model: TorchDDP, steps: int) -> dict[str, Any]:
        trained = [p for p in shared_parameters(model.module).values() if p.requires_grad]
        states = (each.state.get(p, {}).values() for each in self._marks for p in trained)
        ours = coordinator_of(model) if isinstance(model, DistributedDataParallel) else None
        return {
            "sizes": {
                "fp32_bytes": sum(p.nbytes for p in trained if p.dtype == torch.float32),
                "other_bytes": sum(p.nbytes for p in trained if p.dtype != torch.float32),
                "elements": sum(p.numel() for p in trained),
                "encoded_share": ours.plan.encoded_share if ours and ours.plan else 0,
                "state_elements": sum(t.numel() for t in tensors_in(list(map(list, states)))),
                "ranks": model.process_group.size(),
                # Lightning's manual optimization averages without DDP's flag.
                "reductions": self._reductions[id(model)] / steps or 1,
            },
            "has_comm_hook": torch_compat.has_comm_hook(model),
            "stats": ours.stats() if ours else {},
        }


_probes: list[_Probe] = []  # one, once a model has been wrapped


# These are functions of the module, so that a wrapper that has them can still be pickled.
@torch_compat.never_compiled
def _before_forward(wrapper: nn.Module, _: Any) -> None:
    for probe in _probes:
        probe.before_forward(wrapper)  # type: ignore[arg-type]


@torch_compat.never_compiled
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for probe in _probes:
        probe.after_step(optimizer)


def construct(
    original: Callable[..., None], wrapper: TorchDDP, /, *args: Any, **kwargs: Any
) -> None:
    """Runs in place of DDP's constructor."""
    folder = RunFolder(Path(os.environ[settings.COMPARE]))
    is_ours = isinstance(wrapper, DistributedDataParallel)
    if is_ours and not _probes:
        problem = (
            "calls fastdp.fuse itself, so it cannot run under DDP. Have it use torch's "
            "DistributedDataParallel, and choose fastdp's options with flags."
        )
        stop(folder, {"problem": problem})
    original(wrapper, *args, **kwargs)
    if not is_ours:  # or it is a copy of a wrapper
        _probes[:] = _probes or [_Probe(folder)]
        _probes[0].watch(wrapper)


def stop(folder: RunFolder, report: Report) -> NoReturn:
    """Nothing more of the script runs: no `finally`, no exit handler and no signal handler.

    The rank waits to be killed. If it left, a process that had started it would go on.
    """
    for stream in (sys.stdout, sys.stderr):
        if stream and not stream.closed:
            stream.flush()
    try:
        folder.report(report)
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        folder.wait_until_closed()
    finally:
        os._exit(1)
