"""Ranks that do not share a machine."""

import ctypes
import logging
import os
import resource
import signal

import pytest
import torch.distributed as dist

import fastdp
from tests.network import NoNamespacesError, limited_link
from tests.parallel.update.test_rules import adam_and_momentum
from tests.ranks import run
from tests.twins import Job, Setting, assert_close

_CLONE_NEWNS, _MS_REC_PRIVATE = 0x20000, 0x44000


def hide_the_other_rank(rank):
    """As in a container of its own: a private mount covers the other rank's entry in /proc."""
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.unshare(_CLONE_NEWNS) == 0
    assert libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC_PRIVATE), None) == 0
    other = f"/proc/{pids[1 - rank]}".encode()
    assert libc.mount(b"none", other, b"tmpfs", ctypes.c_ulong(0), None) == 0


def falls_back(rank, world_size, prepare):
    prepare(rank)
    lines = []
    logging.getLogger("fastdp").addFilter(lambda record: lines.append(record.getMessage()))
    with pytest.raises(fastdp.FastdpError, match=r"peer transport cannot start.*transport='auto'"):
        Job(rank, world_size, Setting("cpu", "peer", None)).start()
    auto = Setting("cpu", "auto", None)
    stats = Job(rank, world_size, auto).start()[0].stats()
    assert (stats["transport"], stats["shard"]) == ("gloo", False)
    expected = adam_and_momentum(Job(rank, world_size, auto, fused=False))
    for setting in (auto, Setting("cpu", "auto", True)):
        assert_close(adam_and_momentum(Job(rank, world_size, setting)), expected)
    return lines[:1]


def test_two_hosts_agree_on_gloo_and_train_as_ddp_does():
    try:
        with limited_link("100mbit") as link:
            (line,), silence = run(falls_back, 2, hide_the_other_rank, enter=link.enter)
    except NoNamespacesError as error:
        pytest.skip(f"needs network namespaces: {error}")
    assert "transport gloo" in line and "cannot see the memory of rank 1" in line and not silence


def run_short_of_shared_memory(rank):
    if rank == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))


def test_a_shortage_of_shared_memory_is_found_at_the_start():
    (line,), _ = run(falls_back, 2, run_short_of_shared_memory)
    assert "transport gloo" in line and "rank 1 cannot reserve" in line
