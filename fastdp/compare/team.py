"""The copies of the command that a launcher has started. Without a launcher there is one."""

import itertools
import json
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fastdp.errors import DeadlineError, TrainingError
from fastdp.launch import torchrun
from fastdp.parallel.options import DEFAULT_TIMEOUT

_POLL_SECONDS = 0.02


class Team:
    """They talk through the launcher's store, and leave process groups and GPUs to the script."""

    def __init__(self) -> None:
        self.rank, self.size = torchrun.rank_and_size() if torchrun.is_launched() else (0, 1)
        self._rounds = itertools.count()
        self._store: dist.Store = dist.HashStore()
        if self.size > 1:
            limit = timedelta(seconds=DEFAULT_TIMEOUT)
            store = next(dist.rendezvous("env://", timeout=limit))[0]
            store.set_timeout(limit)
            self._store = torchrun.unused_part(store, self.rank, self.size, DEFAULT_TIMEOUT)

    def raise_flag(self, name: str) -> None:
        self._store.set(f"flag/{name}", "")

    def has_flag(self, name: str) -> bool:
        return self._has([f"flag/{name}"])

    def _has(self, keys: list[str]) -> bool:
        try:
            return self._store.check(keys)
        except dist.DistError as error:
            raise TrainingError(f"The launcher's store has gone: {error}") from None

    def gather(self, value: Any) -> list[Any]:
        """Collective."""
        number, deadline = next(self._rounds), time.monotonic() + DEFAULT_TIMEOUT
        keys = [f"{number}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], json.dumps(value))
        while not self._has(keys):  # a wait in the store would not hear Ctrl-C
            if time.monotonic() > deadline:
                late = next(rank for rank, key in enumerate(keys) if not self._has([key]))
                raise DeadlineError(
                    f"Rank {late} has not finished its run {DEFAULT_TIMEOUT:g} s after rank "
                    f"{self.rank}. Give every rank the same number of batches."
                )
            time.sleep(_POLL_SECONDS)
        return [json.loads(found) for found in self._store.multi_get(keys)]

    def leave(self) -> None:
        """Collective. Rank 0 goes last, since the store may be in it or end with its launcher."""
        self.gather(None)
        self.raise_flag(f"left/{self.rank}")
        if self.rank == 0:
            self._store.wait([f"flag/left/{rank}" for rank in range(self.size)])
