"""Peers and Service on their own. The cases run in turn on one set of ranks."""

import gc
import os
import pickle
import signal
import threading
import time
import traceback
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from fastdp import _C
from fastdp.errors import DeadlineError, InputError, TrainingError
from fastdp.parallel.peers import Peers
from tests.ranks import run

CPU, SIZE = torch.device("cpu"), 3
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def side_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("fastdp-")]


def resources():
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def counting(peers):
    rank = peers.rank
    return peers.serve(lambda n: [torch.arange(n) + rank], "numbers")


@case
def gathers_and_broadcasts(peers):
    assert [t.item() for t in peers.all_gather(torch.tensor([peers.rank]))] == [0, 1, 2]
    assert peers.all_gather_bytes(b"x" * peers.rank) == [b"", b"x", b"xx"]
    assert peers.all_gather_json({"é": peers.rank}) == [{"é": rank} for rank in range(SIZE)]
    peers.broadcast(tensor := torch.tensor([peers.rank]), 2)
    assert tensor.item() == 2


@case
def alone_needs_no_other_rank(peers):
    if peers.rank == 1:
        alone = Peers.alone(torch.device("cpu"), peers.timeout)
        assert (alone.rank, alone.size, alone.group, alone.timeout) == (0, 1, None, peers.timeout)
        assert alone.all_gather_json("a") == ["a"] and alone.serve(None, "nothing") is None
        alone.close()
    assert counting(peers).fetch({0: 1})[0][0].tolist() == [0]


@case
def the_default_timeout_is_at_least_the_groups(peers):
    for minutes, expected in ((180, 10800), (1, 1800)):
        group = dist.new_group(timeout=timedelta(minutes=minutes))
        assert Peers(group, CPU, None).timeout == expected
        assert Peers(group, CPU, 50).timeout == 50


@case
def require_same_names_the_first_difference(peers):
    peers.require_same(["a", "b"], InputError)
    for odd, expected in (
        (["a", "c"], ("b", 2, "c")),
        (["a"], ("b", 2, "nothing more")),
        (["ab"], ("a", 2, "ab")),
        (["a", "b", ""], ("nothing more", 2, "")),
    ):
        with pytest.raises(InputError) as caught:
            peers.require_same(odd if peers.rank == 2 else ["a", "b"], InputError)
        assert caught.value.args == expected


@case
def wait_names_the_missing_rank(peers):
    hasty = Peers(dist.new_group(), CPU, 3)
    if peers.rank != 1:
        with pytest.raises(DeadlineError, match="3 s of waiting for rank 1 to reach"):
            hasty.wait(dist.all_reduce(torch.ones(1), group=hasty.group, async_op=True))
    dist.barrier()
    if peers.rank == 1:
        dist.all_reduce(torch.ones(1), group=hasty.group)


@case
def every_rank_fetches_from_all_at_once(peers):
    found = counting(peers).fetch(dict.fromkeys(range(SIZE), 1_000_000))
    assert list(found) == [0, 1, 2]
    assert all(torch.equal(row, torch.arange(1_000_000) + rank) for rank, (row,) in found.items())


@case
def tensors_of_every_form_arrive(peers):
    grid = torch.arange(12.0).view(3, 4)
    sent = [grid.t(), grid[1:, ::2], grid.bfloat16(), grid > 4, grid[0, 1], grid[:0]]
    sent += [torch.nn.Parameter(grid), (grid * 1j).conj(), *map(torch.tensor, range(1000))]
    service = peers.serve(lambda count: sent[:count], "tensors")
    for owner, found in service.fetch(dict.fromkeys(range(SIZE), len(sent))).items():
        torch.testing.assert_close(found, sent, rtol=0, atol=0, msg=f"from rank {owner}")
        assert found[6].data_ptr() != grid.data_ptr() and not found[6].requires_grad
    assert service.fetch({0: 0}) == {0: []} and service.fetch({}) == {}


@case
def requests_of_any_length_arrive(peers):
    service = peers.serve(lambda text: [torch.tensor(len(text))], "length")
    for length in (0, *range(4020, 4060), 50_000):  # around the end of a frame
        assert service.fetch({1: " " * length})[1][0].item() == length


@case
def owners_are_asked_concurrently(peers):
    store, rank = dist.distributed_c10d._get_default_store(), peers.rank

    def once_both_were_asked(_):
        store.set(f"asked {rank}", "")
        return [torch.ones(1)] if store.check(["asked 1", "asked 2"]) else None

    service = peers.serve(once_both_were_asked if rank else None, "ones")
    if rank == 0:
        assert list(service.fetch({1: None, 2: None})) == [1, 2]


@case
def not_yet_ends_at_the_timeout(peers):
    rank = peers.rank
    hasty = Peers(None, CPU, 3)
    service = hasty.serve(lambda _: None if rank == 2 else [], "buffers")
    if rank == 0:
        with pytest.raises(DeadlineError, match="3 s of waiting for rank 2 to send its buffers"):
            service.fetch({1: 0, 2: 0})


@case
def errors_reach_the_asker_and_the_service_goes_on(peers):
    answers = {"dense": [torch.ones(1)], "sparse": [torch.ones(1).to_sparse()], "number": [1]}
    service = peers.serve(None if peers.rank == 2 else answers.__getitem__, "rows")
    for owner, request, message in (
        (1, "absent", "KeyError"),
        (1, "sparse", "cannot be sent"),
        (1, "number", "int"),
        (2, "dense", "no provider"),
    ):
        with pytest.raises(TrainingError, match=f"rank {owner} could not read its rows.*{message}"):
            service.fetch({owner: request})
    with pytest.raises(TypeError, match="JSON"):
        service.fetch({1: object()})
    with pytest.raises(InputError, match="no rank 3"):
        service.fetch({3: "dense"})
    assert service.fetch({1: "dense"})[1][0].item() == 1


@case
def nothing_is_unpickled(peers):
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((pickle, "loads"), (pickle, "Unpickler"), (torch, "load")):
            patch.delattr(owner, name)
        assert counting(Peers(None, CPU, 60)).fetch({2: 2})[2][0].tolist() == [2, 3]


@case
def an_answer_is_freed_once_it_has_arrived(peers):
    sent = []

    def provide(_):
        sent.append(weakref.ref(tensor := torch.ones(1000)))
        return [tensor]

    service = peers.serve(provide, "ones")
    received = weakref.ref(service.fetch({(peers.rank + 1) % SIZE: 0}).popitem()[1][0])
    eventually(lambda: sent and sent[0]() is None and received() is None)
    dist.barrier()


@case
def a_signal_handler_may_fetch_inside_a_fetch(peers):
    rank, inner = peers.rank, []
    seen = set()
    service = peers.serve(lambda n: seen.add(n) or ([torch.tensor(n)] if 2 in seen else None), "n")
    if rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: inner.extend(service.fetch({1: 2})[1]))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        assert service.fetch({1: 1})[1][0].item() == 1 and inner[0].item() == 2


@case
def an_interrupted_fetch_does_not_spoil_the_next(peers):
    service = peers.serve(lambda n: time.sleep(0.6 / n) or [torch.full((100_000,), n)], "rows")
    if peers.rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            service.fetch({1: 1})
        assert service.fetch({1: 7})[1][0].unique().tolist() == [7]


@case
def a_forked_child_cannot_fetch_or_close(peers):
    service = counting(peers)
    if (child := os.fork()) == 0:
        try:
            peers.close()
            service.fetch({0: 1})
        except TrainingError as error:
            os._exit(7 if "forked process" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert service.fetch({1: 1})[1][0].tolist() == [1]


@case
def a_provider_serves_until_every_rank_has_closed(peers):
    service = counting(peers)
    if peers.rank:
        peers.close()
        with pytest.raises(TrainingError, match=r"after close\(\)"):
            service.fetch({0: 1})
    dist.barrier()
    time.sleep(0.3)
    if peers.rank == 0:
        assert service.fetch({2: 1})[2][0].tolist() == [2]
        peers.close()
    eventually(lambda: not side_threads())


@case
def closed_and_dropped_peers_leave_nothing(peers):
    before, kept = resources(), []
    for number in range(200):
        other = Peers(None, CPU, 60)
        service = counting(other)
        if number % 20 == 0:
            communicator = other.communicator(_C.CpuDevice())
            service.fetch({0: 1})
            del communicator
        if (number + peers.rank) % 2:
            other.close()
            kept.append((other, service))
    del other, service
    eventually(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))


def run_cases(rank, size):
    problems = {}
    for name, function in CASES.items():
        peers = Peers(None, CPU, 30)
        try:
            function(peers)
            dist.barrier()
            peers.close()
            gc.collect()
            eventually(lambda: not side_threads())
        except (Exception, pytest.fail.Exception):
            problems[name] = traceback.format_exc()
            break  # the ranks may now be out of step
        problems[name] = None
    return problems


@pytest.fixture(scope="module")
def results():
    return run(run_cases, SIZE)


@pytest.mark.parametrize("name", CASES)
def test_peers(results, name):
    problems = [of_rank.get(name, "an earlier case failed") for of_rank in results]
    assert not any(problems), "\n".join(filter(None, problems))
