"""A rank exits, fails or stalls while the others' GPUs wait for it.

Nothing here is timed. An error at `timeout` names no rank under "nccl", so the message shows that
the loss was noticed rather than waited out.
"""

import logging
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import fastdp
from fastdp.parallel.wrapper import coordinator_of
from tests.cuda.simulation import SIMULATED, configure, needs_simulation
from tests.cuda.toolkit import needs_gpu
from tests.network import NoNamespacesError, limited_link
from tests.ranks import run
from tests.twins import Job, Setting, run_fused, settings

NCCL = Setting("cuda", "nccl", False)
each_transport = settings(lambda s: s.device == "cuda" and s.shard == (s.transport == "peer"))


def train_until_blocked(job, model, optimizer):
    """Ends up blocked in torch, as in `loss.item()`, where only another thread can help."""
    job.train(model, optimizer, 1)
    job.notice_errors(model)


def outlive(job, *ranks):
    """Keeps this process alive until all of `ranks` have got here, without a collective."""
    store = dist.distributed_c10d._get_default_store()
    store.set(f"done {job.rank}", "")
    store.wait([f"done {rank}" for rank in ranks])


def loses_a_rank(job, victim, nccl_reports=False):
    if SIMULATED:
        configure(nccl_reports_lost_ranks=nccl_reports)
    model, optimizer = job.start()
    train_until_blocked(job, model, optimizer)
    if job.rank == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(fastdp.FastdpError, match=f"rank {victim} has exited"):
        train_until_blocked(job, model, optimizer)


@pytest.mark.cuda_core
@each_transport
def test_a_killed_rank_is_named(setting):
    run_fused(loses_a_rank, setting, 1, world_size=3, may_die=[1])


@needs_simulation
def test_it_is_also_named_if_nccl_reports_an_error_first():
    run_fused(loses_a_rank, NCCL, 0, True, may_die=[0])


def on_two_hosts(rank, size):
    loses_a_rank(Job(rank, size, NCCL), 1)


@needs_simulation
def test_a_killed_rank_on_another_host_is_named():
    try:
        with limited_link("1gbit") as link:
            run(on_two_hosts, 2, device="cuda", may_die=[1], enter=link.enter)
    except NoNamespacesError as error:
        pytest.skip(f"needs network namespaces: {error}")


def one_rank_fails(job):
    model, optimizer = job.start()
    train_until_blocked(job, model, optimizer)
    if job.rank == 1:
        coordinator_of(model).plan.engine.fail("its own reason")
    else:
        with pytest.raises(fastdp.FastdpError, match="rank 1 failed: its own reason"):
            train_until_blocked(job, model, optimizer)
    outlive(job, 0)


@each_transport
def test_a_rank_that_fails_and_lives_on_is_named(setting):
    run_fused(one_rank_fails, setting)


def one_rank_stalls(job):
    model, optimizer = job.start()
    train_until_blocked(job, model, optimizer)
    if job.rank == 0:
        with pytest.raises(TimeoutError, match="rank 0 gave up after"):
            train_until_blocked(job, model, optimizer)
    outlive(job, 0)


@pytest.mark.cuda_core
@each_transport
def test_a_stalled_rank_is_an_error_at_the_timeout(setting):
    # The timeout also covers the set-up, which takes real NCCL some seconds.
    run_fused(one_rank_stalls, setting, timeout=6 if SIMULATED else 20)


def one_rank_is_slow(job):
    model, optimizer = job.start()
    time.sleep(5 * job.rank)  # through several probes, and longer than the grace after one
    train_until_blocked(job, model, optimizer)


@needs_gpu
def test_a_slow_rank_is_no_fault():
    run_fused(one_rank_is_slow, NCCL)


def without_gloo(job):
    lines = []
    logging.getLogger("fastdp").addFilter(lambda record: lines.append(record.getMessage()))
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    model, optimizer = job.start()
    train_until_blocked(job, model, optimizer)
    torch.cuda.synchronize()
    return [line for line in lines if "noticed only at fuse(timeout=)" in line]


@needs_gpu
def test_training_goes_on_with_a_warning_where_gloo_cannot_connect():
    (warning,), silence = run_fused(without_gloo, NCCL)
    assert "GLOO_SOCKET_IFNAME" in warning and not silence
