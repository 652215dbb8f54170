"""caffe.NCCL: where the processes of a script meet."""

import contextlib
import os
import re
import secrets
from typing import TYPE_CHECKING

import torch.distributed as dist

from fastdp.errors import InputError
from fastdp.parallel.cluster.launch import join_local_group
from fastdp.parallel.cluster.waiting import collective_error

if TYPE_CHECKING:
    from fastdp.caffe.solvers import CaffeSolver


class NCCL:
    """Joins `solver` to those of the other processes that pass the same `uid`, on CPUs too.

    From then on the engine averages gradients by itself. Passing this object to `add_callback` or
    `after_backward`, as Caffe requires, is allowed and changes nothing.
    """

    def __init__(self, solver: "CaffeSolver", uid: str | bytes) -> None:
        self._solver = solver
        path = _open_store(os.fsdecode(uid))
        if dist.is_initialized() or solver._trainer.fused:
            raise InputError(
                "This process has already joined a group, or its solver has trained alone. Call "
                "NCCL(solver, uid) once in each process, before the first step."
            )
        _start_group(path, solver)
        solver._join()

    @staticmethod
    def new_uid() -> str:
        """Names a file to meet in. It is in no folder, so it ends with those who use it."""
        name = f"fastdp-{secrets.token_hex(16)}"
        descriptor = os.memfd_create(name)
        os.fchmod(descriptor, 0o600)
        return f"{name}:{os.getpid()}:{descriptor}"

    def bcast(self) -> None:
        """Gives every process the weights of rank 0."""
        self._solver._broadcast()


def _open_store(uid: str) -> str:
    """Returns a path to the uid's file that holds for as long as this process runs."""
    if parts := re.fullmatch(r"(fastdp-[0-9a-f]+):(\d+):(\d+)", uid):
        name, maker, descriptor = parts.groups()
        # A fork has inherited it. The name is checked since both numbers may have been reused.
        for process in ("self", maker):
            link = f"/proc/{process}/fd/{descriptor}"
            with contextlib.suppress(OSError):
                if os.readlink(link).startswith(f"/memfd:{name} "):
                    return f"/proc/self/fd/{os.open(link, os.O_RDWR)}"
    raise InputError(
        "uid must come from NCCL.new_uid(), in a process of this user and machine that is still "
        "running."
    )


def _start_group(path: str, solver: "CaffeSolver") -> None:
    rank, count = solver._rank, solver._world_size
    store = dist.FileStore(path, count)
    if store.add(f"rank {rank}", 1) > 1:
        raise InputError(
            f"Two processes have joined this uid as rank {rank}. Give each its own with "
            "set_solver_rank, before making the solver, and take a new uid for each run."
        )
    try:
        join_local_group(store, rank, count, solver._trainer.device)
    except RuntimeError as error:
        raise collective_error("NCCL(solver, uid)", error) from error
