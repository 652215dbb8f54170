"""`install`: torch's DistributedDataParallel becomes fastdp's wrapper.

It patches the method with which torch's constructor makes the reducer, and not the names that lead
to the class. So it also reaches names that were imported earlier, subclasses, and other libraries'
patches of the constructor, and `isinstance` tests hold as before.
"""

import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from fastdp import torch_compat
from fastdp.dropin import recording, settings, subclasses, vouching
from fastdp.errors import InputError, UnavailableError
from fastdp.launch.anonymous_file import AnonymousFile
from fastdp.messages import listed, warn
from fastdp.parallel import open_models
from fastdp.parallel.averaging.coordinator import AveragingCoordinator
from fastdp.parallel.options import Options
from fastdp.parallel.peers import Peers
from fastdp.parallel.wrapper import DistributedDataParallel, coordinator_of


class Installation:
    """What `install` returns. `remove()`, or the end of a `with` block, undoes it."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._earlier_variables = {name: os.getenv(name) for name in variables}
        self._earlier: Any = getattr(TorchDDP, torch_compat.MAKE_REDUCER)
        original = self._earlier

        @functools.wraps(original)
        def patched(wrapper: TorchDDP, *args: Any) -> None:
            make_reducer(wrapper, original, *args)

        setattr(TorchDDP, torch_compat.MAKE_REDUCER, patched)
        os.environ.update(variables)
        open_models.awaited.add(self)
        open_models.watch_optimizers()

    def remove(self) -> None:
        """Models that are already wrapped stay as they are."""
        if self._earlier is None:
            return
        setattr(TorchDDP, torch_compat.MAKE_REDUCER, self._earlier)
        self._earlier = None
        open_models.awaited.discard(self)
        for name, value in self._earlier_variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        recording.stop()

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def install(**options: Any) -> Installation:
    """From now on, torch's DistributedDataParallel is fastdp's, here and in child processes.

    Args:
        options: `transport`, `shard`, `overlap`, `compress`, `bucket_cap_mb`,
            `forward_sync_buffers`, `master_weights`, `timeout` and `averaging`, as for `fuse`. They
            replace what the script passes to DDP. `run_dir` records statistics there, for
            `fastdp diagnose`. `per_tensor` lists classes of optimizers, or their full names, that
            update each tensor by itself. It implies shard="all", which then splits them.
    """
    return Installation(settings.variables_for(options))


def make_reducer(wrapper: Any, original: Callable[..., None], /, *args: Any) -> None:
    """Runs in place of `original`, when torch's constructor has done all but make its reducer."""
    given = settings.current()
    if given is None or isinstance(wrapper, DistributedDataParallel):
        return original(wrapper, *args)
    _note_use()
    timeout, run_dir = given.pop("timeout", None), given.pop("run_dir", None)
    vouching.vouch_for(given.pop("per_tensor", ()))
    options = dataclasses.replace(_options_of(wrapper), **given)
    script_class: Any = type(wrapper)
    attributes = dict(vars(wrapper))
    try:
        _require_known_platform(wrapper)
        wrapper.__class__ = subclasses.on_fastdp(script_class)
        getattr(DistributedDataParallel, torch_compat.MAKE_REDUCER)(wrapper, *args)
        if torch_compat.is_constructed(wrapper):  # so it is a copy
            return None
        recording.stop()
        internals = listed(subclasses.internals_used(script_class))
        why = (
            f"{script_class.__name__} relies on DDP's internals: {internals}" if internals else None
        )
        wrapper._open(options, Peers(wrapper.process_group, wrapper.device, timeout), why)
    except (InputError, UnavailableError) as error:  # which every rank gets alike
        if options.shards or options.averaging:
            raise
        if wrapper.process_group.rank() == 0:
            name = type(wrapper.module).__name__
            warn(f"This {name} gets torch's DistributedDataParallel, not fastdp's: {error}")
        wrapper.__class__, wrapper.__dict__ = script_class, attributes
        inspect.unwrap(original)(wrapper, *args)  # past any earlier installation's
    else:
        if isinstance(coordinator := coordinator_of(wrapper), AveragingCoordinator):
            coordinator.save_the_mean()  # since the script cannot call average()
        if run_dir:
            recording.start(wrapper, run_dir)


def _options_of(wrapper: Any) -> Options:
    """What the script has passed to DDP, whose constructor has already made the first broadcast."""
    return Options(
        bucket_cap_mb=None
        if wrapper.bucket_bytes_cap_default
        else max(wrapper.bucket_bytes_cap, 1) / 2**20,
        forward_sync_buffers=torch_compat.syncs_buffers(wrapper),
        gradient_as_bucket_view=bool(wrapper.gradient_as_bucket_view),
        init_sync=False,
    )


def _require_known_platform(wrapper: Any) -> None:
    backends = dist.get_backend_config(wrapper.process_group)
    if wrapper.device_type not in ("cpu", "cuda") or not ("gloo" in backends or "nccl" in backends):
        raise InputError(
            f"it is on {wrapper.device} with the back end {backends}, and fastdp runs on CPUs and "
            "CUDA devices with Gloo or NCCL."
        )


def _note_use() -> None:
    if file := AnonymousFile.at(os.getenv(settings.USED, "")):
        with contextlib.closing(file):
            Path(file.path).write_text("used")
