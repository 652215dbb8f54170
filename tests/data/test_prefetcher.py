"""Prefetcher: what it yields, how far it runs ahead, and that its thread always ends."""

import collections
import dataclasses
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import fastdp
from fastdp import FastdpError, Prefetcher
from fastdp.data import prefetcher
from fastdp.data.batches import count_samples
from tests.cuda.toolkit import needs_gpu
from tests.ranks import run

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Sample:
    pixels: torch.Tensor
    name: str


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "fastdp-prefetch"]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_order_is_kept_on_every_pass():
    batches = Prefetcher(range(100), "cpu", capacity=3)
    assert list(batches) == list(batches) == list(range(100))
    assert len(batches) == 100
    assert list(Prefetcher([], "cpu")) == []


def test_shuffles_as_the_loader_alone_would():
    loader = DataLoader(torch.arange(50), 5, shuffle=True)

    def two_epochs(batches):
        torch.manual_seed(0)
        return [(b.tolist(), torch.rand(()).item()) for _ in range(2) for b in batches]

    assert two_epochs(Prefetcher(loader, "cpu")) == two_epochs(loader)


def test_nested_batches_move_and_keep_their_types():
    x = torch.ones(2)
    batch = collections.OrderedDict(
        a=[x, (x, 3)],
        b=Pair(x, None),
        c=Sample(x, "cat"),
        d=collections.UserDict(ids=x),
        e=pack_sequence([x]),
    )
    (moved,) = Prefetcher([batch], "meta")
    assert [type(value) for value in moved.values()] == [type(value) for value in batch.values()]
    tensors = moved["a"][0], moved["a"][1][0], moved["b"].left, moved["c"].pixels, moved["d"]["ids"]
    assert all(tensor.is_meta for tensor in tensors)
    assert moved["e"].data.is_meta and moved["e"].batch_sizes.is_cpu
    assert (moved["a"][1][1], moved["c"].name) == (3, "cat")
    assert batch["a"][0] is x and batch["c"].pixels is x and batch["d"]["ids"] is x
    assert count_samples({"name": "a", "step": torch.tensor(1), "x": [torch.ones(7, 2), x]}) == 7


def test_runs_ahead_by_its_capacity_and_no_further():
    loaded = []
    batches = Prefetcher((loaded.append(i) for i in range(99)), "cpu", capacity=3)
    iterator = iter(batches)
    for consumed in range(3):
        until(lambda: batches.depth == 3)
        time.sleep(0.02)
        assert len(loaded) == consumed + 3
        next(iterator)


def broken_loader():
    yield from range(3)
    raise KeyError("no such image")


def test_an_error_follows_the_good_batches_with_its_traceback():
    seen = []
    with pytest.raises(KeyError, match="no such image") as caught:
        seen.extend(Prefetcher(broken_loader(), "cpu"))
    assert seen == [0, 1, 2]
    assert "in broken_loader" in "".join(traceback.format_tb(caught.tb))
    assert not threads()


def _train_until_a_loader_breaks(rank, world_size):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model = fastdp.fuse(model, optimizer)
    for _ in Prefetcher(broken_loader() if rank else itertools.count(), "cpu"):
        model(torch.ones(2)).sum().backward()
        optimizer.step()


def test_one_loaders_error_ends_every_rank():
    with pytest.raises(AssertionError) as caught:
        run(_train_until_a_loader_breaks, 2)
    assert "no such image" in str(caught.value) and "did not finish" not in str(caught.value)
    assert "TrainingError: rank 1 has exited" in str(caught.value)


def test_breaking_out_ends_the_thread_and_the_loaders_workers():
    others = set(multiprocessing.active_children())
    for _ in Prefetcher(DataLoader(range(99), num_workers=1), "cpu"):
        assert threads() and set(multiprocessing.active_children()) - others
        break
    assert not threads()
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.parametrize("while_waiting", [True, False])
def test_ctrl_c_ends_the_thread(while_waiting):
    def loader():
        time.sleep(0.1)
        if while_waiting:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.1)
        yield from itertools.count()

    with pytest.raises(KeyboardInterrupt) as caught:
        for _ in Prefetcher(loader(), "cpu"):
            os.kill(os.getpid(), signal.SIGINT)
    assert caught.tb and not threads()


def test_exit_in_mid_pass_is_clean():
    script = """
import atexit, threading
atexit.register(lambda: print(threading.active_count()))
import torch, fastdp
held = iter(fastdp.Prefetcher(iter(lambda: torch.ones(99, 99) @ torch.ones(99, 99), None), "cpu"))
next(held)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"1\n", b"")


def test_a_stuck_loader_does_not_hold_up_the_consumer(monkeypatch):
    monkeypatch.setattr(prefetcher, "_STOP_SECONDS", 0.05)
    stuck, freed = threading.Event(), threading.Event()
    batches = Prefetcher(iter(lambda: (stuck.set(), freed.wait()), None), "cpu")
    held = iter(batches)
    stuck.wait()
    with pytest.warns(UserWarning, match="stuck"):
        batches.close()
    freed.set()
    until(lambda: not threads())
    del held


def test_a_pass_that_was_replaced_does_not_pose_as_finished():
    batches = Prefetcher(range(9), "cpu")
    old = iter(batches)
    assert list(batches) == list(range(9))
    with pytest.raises(FastdpError, match="newer pass"):
        next(old)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((3, "cpu"), "iterable is a int"),
        (([], "gpu"), "device is 'gpu'"),
        (([], None), "device is None"),
        (([], 99), "cuda:99"),
        (([], "cpu", 0), "capacity is 0"),
        (([], "cpu", 2.5), "capacity is 2.5"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(FastdpError, match=message):
        Prefetcher(*arguments)


def behind_a_slow_gpu(rank, size):
    """Batches are neither read before they arrive, nor overwritten while they are being read."""
    sums = []
    loader = [{"x": torch.full((1,), float(i)).expand(1 << 16)} for i in range(16)]
    for batch in Prefetcher(loader, "cuda", capacity=2):
        sums.append(batch["x"].mean())
        torch.cuda._sleep(20_000_000)
        sums.append(batch["x"].mean())
    assert torch.stack(sums).tolist() == [i for i in range(16) for _ in range(2)]


def beside_a_long_step(rank, size):
    """The copy ends while the default stream is still busy."""
    batches = Prefetcher([torch.ones(1 << 16)], "cuda")
    list(batches)  # the allocations of a first pass may wait for the GPU
    torch.cuda.synchronize()
    torch.cuda._sleep(4_000_000_000)
    step_done = torch.cuda.current_stream().record_event()
    list(batches)
    batches._mover._stream.synchronize()
    assert not step_done.query()


def made_on_the_gpu(rank, size):
    """A consumer on a stream of its own still waits for the loader's work."""
    ones, target = torch.ones(4).pin_memory(), torch.zeros(4, device="cuda")

    def loader():
        torch.cuda._sleep(400_000_000)
        yield target.copy_(ones, non_blocking=True)

    with torch.cuda.stream(torch.cuda.Stream()):
        assert [batch.sum().item() for batch in Prefetcher(loader(), "cuda")] == [4]


def on_another_gpu(rank, size):
    """Pinning must not start GPU 0."""
    (batch,) = Prefetcher([torch.ones(4)], "cuda")
    assert batch.device.index == rank % torch.cuda.device_count()
    assert torch._C._cuda_hasPrimaryContext(0) == (batch.device.index == 0)


@needs_gpu
@pytest.mark.cuda_core
@pytest.mark.parametrize(
    "case, ranks",
    [(behind_a_slow_gpu, 1), (beside_a_long_step, 1), (made_on_the_gpu, 1), (on_another_gpu, 2)],
)
def test_on_a_gpu(case, ranks):
    run(case, ranks, device="cuda")
