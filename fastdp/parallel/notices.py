"""Tells the user, once for each model, what fastdp cannot do for their script."""

from fastdp import messages
from fastdp.parallel.peers import log


class Notices:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._given: set[str] = set()
        self.logged: list[str] = []

    def _is_new(self, key: str) -> bool:
        is_new = key not in self._given
        self._given.add(key)
        return is_new

    def log(self, message: str, key: str = "") -> None:
        """From rank 0, of a loss of speed or memory. Of messages with one `key`, only the first."""
        if self._rank == 0 and self._is_new(key or message):
            self.logged.append(message)
            log.warning("%s", message)

    def warn(self, message: str, key: str = "") -> None:
        """From this rank, of a likely mistake in the script."""
        if self._is_new(key or message):
            messages.warn(message)
