"""Runs a function in a fresh process per rank.

The processes come from a fork server that has imported torch, so each costs milliseconds.
"""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "torch.testing", "pytest", "fastdp"])
_DEADLINE = float(os.getenv("FASTDP_TEST_SECONDS", "240"))
_GRACE = 3  # for the other ranks to report, once one has failed


def _main(fn, rank, world_size, args, device, backend, enter, folder, pipe):
    try:
        gc.freeze()  # or each collection would walk, and so copy, all that the fork server imported
        stacks = os.open(os.path.join(folder, f"stacks{rank}"), os.O_WRONLY | os.O_CREAT)
        faulthandler.register(signal.SIGUSR2, stacks)
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        if enter:
            enter(rank)
        torch.set_num_threads(1)
        if device == "cuda":
            torch.cuda.set_device(rank % torch.cuda.device_count())
            torch.backends.cudnn.deterministic = True
            torch.backends.cudnn.allow_tf32 = False
            if torch.cuda.device_count() < world_size:  # NCCL allows one rank per host and GPU
                os.environ["NCCL_HOSTID"] = f"fastdp-test-{rank}"
        store = dist.FileStore(os.path.join(folder, "store"), world_size)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=120)
        )
        dist.barrier()  # no rank may end while another is still connecting to it
        outcome = True, fn(rank, world_size, *args)
        pipe.send_bytes(pickle.dumps(outcome))
    except BaseException:
        pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))


def _stacks_of(process, folder, rank):
    with contextlib.suppress(OSError):
        os.kill(process.pid, signal.SIGUSR2)
        time.sleep(0.3)
        return Path(folder, f"stacks{rank}").read_text()
    return ""


def run(
    fn, world_size, *args, device="cpu", backend="gloo", may_die=(), enter=None, seconds=_DEADLINE
):
    """Returns each rank's `fn(rank, world_size, *args)`, or None for one that may die and did.

    `enter(rank)` runs first, before the process group starts. Gloo carries CUDA tensors too, so by
    default the DDP reference does not depend on NCCL.
    """
    outcomes, pipes, processes = {}, {}, []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(world_size):
                reader, writer = _CONTEXT.Pipe(duplex=False)
                arguments = fn, rank, world_size, args, device, backend, enter, folder, writer
                processes.append(_CONTEXT.Process(target=_main, args=arguments))
                processes[-1].start()
                writer.close()
                pipes[reader] = rank
            deadline = time.monotonic() + seconds
            while pipes and (ready := wait(list(pipes), max(0, deadline - time.monotonic()))):
                for reader in ready:
                    rank = pipes.pop(reader)
                    try:
                        outcomes[rank] = pickle.loads(reader.recv_bytes())
                    except EOFError:
                        outcomes[rank] = (True, None) if rank in may_die else (False, "it died")
                    reader.close()
                    if not outcomes[rank][0]:
                        deadline = min(deadline, time.monotonic() + _GRACE)
            stuck = {rank: _stacks_of(processes[rank], folder, rank) for rank in pipes.values()}
        finally:
            for process in processes:
                process.join(0 if pipes else 10)
                process.kill()
                process.join()
    problems = [f"rank {rank}: {detail}" for rank, (ok, detail) in outcomes.items() if not ok]
    problems += [f"rank {rank} did not finish:\n{stacks}" for rank, stacks in stuck.items()]
    if problems:
        raise AssertionError("\n".join(problems))
    return [outcomes[rank][1] for rank in range(world_size)]
