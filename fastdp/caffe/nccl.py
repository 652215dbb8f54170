"""caffe.NCCL: where the processes of a script meet."""

import os
import shutil
import tempfile
from multiprocessing.util import Finalize
from typing import TYPE_CHECKING

import torch.distributed as dist

from fastdp.errors import InputError
from fastdp.parallel.launch import join_local_group
from fastdp.parallel.ranks import collective_error

if TYPE_CHECKING:
    from fastdp.caffe.solvers import CaffeSolver


class NCCL:
    """Joins `solver` to those of the other processes that pass the same `uid`, on CPUs too.

    From then on the engine averages gradients by itself. Passing this object to `add_callback` or
    `after_backward`, as Caffe requires, is allowed and changes nothing.
    """

    def __init__(self, solver: "CaffeSolver", uid: str | bytes) -> None:
        self._solver = solver
        folder = os.fsdecode(uid)
        if not os.path.isdir(folder):
            raise InputError(
                "uid must come from NCCL.new_uid(), in a process on this machine that is still "
                "running."
            )
        if dist.is_initialized() or solver._trainer.fused:
            raise InputError(
                "This process has already joined a group, or its solver has trained alone. Call "
                "NCCL(solver, uid) once in each process, before the first step."
            )
        _start_group(folder, solver)
        solver._join()

    @staticmethod
    def new_uid() -> str:
        """A private folder to meet in, which is removed when this process ends."""
        folder = tempfile.mkdtemp(prefix="fastdp-")
        # Unlike atexit, this runs in the process that made it only, even if that is a child.
        Finalize(None, shutil.rmtree, (folder, True), exitpriority=-1)
        return folder

    def bcast(self) -> None:
        """Gives every process the weights of rank 0."""
        self._solver._broadcast()


def _start_group(folder: str, solver: "CaffeSolver") -> None:
    rank, count = solver._rank, solver._world_size
    store = dist.FileStore(os.path.join(folder, "store"), count)
    if store.add(f"rank {rank}", 1) > 1:
        raise InputError(
            f"Two processes have joined this uid as rank {rank}. Give each its own with "
            "set_solver_rank, before making the solver, and take a new uid for each run."
        )
    try:
        join_local_group(store, rank, count, solver._trainer.device)
    except RuntimeError as error:
        raise collective_error("NCCL(solver, uid)", error) from error
