"""A Solver's Monitor, which exists only if someone wants its records."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from fastdp.errors import InputError
from fastdp.messages import listed
from fastdp.monitor.monitor import Monitor
from fastdp.parallel.wrapper import DistributedDataParallel
from fastdp.solver.config import SolverConfig
from fastdp.solver.config.fields import field_types
from fastdp.solver.feed import Feed
from fastdp.solver.record_feed import RecordFeed

_OPTIONS = ("interval", "norms", "destinations")


class _NetMonitor(Monitor):
    def _named_model(self, model: DistributedDataParallel) -> nn.Module:
        return model.module.get_submodule("model")  # inside the Objective


class Statistics:
    """Does nothing until `start`. So a snapshot restored before that sets the first step."""

    def __init__(self, run_dir: Path | None, options: Mapping[str, Any] | None) -> None:
        if options is not None and not (
            isinstance(options, Mapping) and set(options) <= set(_OPTIONS)
        ):
            raise InputError(
                f"monitor is {options!r}. Pass a dict with any of: {listed(_OPTIONS)}."
            )
        self.wanted = run_dir is not None or options is not None
        self._run_dir = run_dir
        self._options: dict[str, Any] = dict(options or {})
        self._monitor: Monitor | None = None

    def start(
        self, model: DistributedDataParallel | None, config: SolverConfig, iteration: int
    ) -> None:
        """Collective."""
        if self.wanted and model is not None and not self._monitor:
            settings = {name: getattr(config, name) for name in field_types()}
            options: dict[str, Any] = {"norms": config.debug_info} | self._options
            self._monitor = _NetMonitor(
                model, self._run_dir, config=settings, first_step=iteration, **options
            )

    def phase(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self._monitor.phase(name) if self._monitor else contextlib.nullcontext()

    def log(self, scalars: Mapping[str, Any]) -> None:
        if self._monitor:
            self._monitor.log(**scalars)

    def next_batch(self, feed: Feed | RecordFeed) -> Any:
        if not self._monitor:
            return feed.next()
        return self._monitor._recorder.fetch(feed.next, feed.loader, feed.depth, feed.draws)

    def stop(self, error: type[BaseException] | None = None) -> None:
        monitor, self._monitor = self._monitor, None
        if monitor:
            monitor.__exit__(error)
