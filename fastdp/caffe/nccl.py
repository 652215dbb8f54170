"""caffe.NCCL: where the processes of a script meet."""

import os
from typing import Protocol

from fastdp.errors import InputError
from fastdp.launch.anonymous_file import AnonymousFile


class _Solver(Protocol):
    def _join_group(self, store_path: str) -> None: ...

    def _broadcast(self) -> None: ...


def has_nccl() -> bool:
    """Scripts ask before they use several devices. fastdp's `NCCL` needs no such library."""
    return True


class NCCL:
    """Joins `solver` to those of the other processes that pass the same `uid`, on CPUs too.

    From then on the engine averages gradients by itself. Passing this object to `add_callback` or
    `after_backward`, as Caffe requires, is allowed and changes nothing.
    """

    def __init__(self, solver: _Solver, uid: str | bytes) -> None:
        self._solver = solver
        file = AnonymousFile.at(os.fsdecode(uid))
        if file is None:
            raise InputError(
                "uid must come from NCCL.new_uid(), in a process of this user and machine that is "
                "still running."
            )
        solver._join_group(file.path)

    @staticmethod
    def new_uid() -> str:
        """The address of a file in memory, where the processes will meet."""
        return AnonymousFile().address

    def bcast(self) -> None:
        """Gives every process the weights of rank 0."""
        self._solver._broadcast()
