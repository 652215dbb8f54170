"""The side channel's tree: what it costs at 4, 16 and 64 ranks, and faults beyond a neighbour."""

import contextlib
import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fastdp.errors import DeadlineError, TrainingError
from fastdp.parallel.peers import Peers, Service, tree
from fastdp.parallel.peers.private_group import private_gloo_group
from fastdp.parallel.peers.side_channel import SideChannel
from fastdp.parallel.peers.status import Progress
from tests.parallel.peers.test_failures import loses_a_rank
from tests.parallel.peers.test_peers import CPU, eventually, side_threads
from tests.ranks import run
from tests.twins import Job, Setting


def test_a_path_follows_connections_and_visits_no_rank_twice():
    size = 100
    for start, end in itertools.product(range(size), repeat=2):
        ranks = [start, *tree.path(start, end)]
        assert ranks[-1] == end and len(set(ranks)) == len(ranks)
        assert all(b in tree.neighbours_of(a, size) for a, b in itertools.pairwise(ranks))


def connections():
    """The ends of this process's established TCP connections, as the system lists them."""
    ours = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            ours.add(os.readlink(descriptor))
    tables = [path for name in ("tcp", "tcp6") if (path := Path("/proc/self/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return sum(row[3] == "01" and f"socket:[{row[9]}]" in ours for row in rows)


class Counting:
    """A Gloo group that notes every use."""

    def __init__(self, gloo):
        self.gloo, self.rank, self.size, self.uses = gloo, gloo.rank, gloo.size, []

    def send(self, tensors, other, tag):
        self.uses.append(other)
        return self.gloo.send(tensors, other, tag)

    def recv(self, tensors, other, tag):
        self.uses.append(other)
        return self.gloo.recv(tensors, other, tag)


def connect_threads(size):
    store, barrier, states = dist.HashStore(), threading.Barrier(size), [None] * size

    def connect(rank):
        def all_gather(state):
            barrier.wait(60)
            states[rank] = state
            barrier.wait(60)
            return list(states)

        neighbours = tree.neighbours_of(rank, size)
        return Counting(private_gloo_group(store, rank, size, 60, all_gather, neighbours))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(connect, range(size)))


def costs_at(size):
    before, groups = connections(), connect_threads(size)
    channels = [SideChannel(gloo, Progress(dist.group.WORLD), CPU, 60) for gloo in groups]
    services = []
    for channel in channels:
        services.append(Service(channel, lambda n, r=channel.rank: [torch.tensor(n + r)], "sums"))
        channel.start(services[-1])
    eventually(lambda: all(len(g.uses) == len(tree.neighbours_of(g.rank(), size)) for g in groups))
    time.sleep(0.7)  # through many polls, and a turn to probe
    while_idle = sum(len(gloo.uses) for gloo in groups) - 2 * (size - 1)

    last = channels[-1]
    found = services[-1].fetch(dict.fromkeys(range(size), 100))
    assert [tensor.item() for (tensor,) in found.values()] == list(range(100, 100 + size))
    asked = last.ask_for_statuses()
    eventually(lambda: last.statuses_since(asked).keys() == set(last.others))
    channels[size // 2].announce_failure("its reason")
    eventually(lambda: all(channel.failure == (size // 2, "its reason") for channel in channels))
    costs = {
        "connections": (connections() - before) // 2,
        "most on one rank": max(len(set(gloo.uses)) for gloo in groups),
        "calls while idle": while_idle,
    }
    for service in services:
        service.close()
    eventually(lambda: not side_threads())
    for gloo in groups:
        del gloo.gloo
    return costs


def costs(rank, size):
    return {size: costs_at(size) for size in (4, 16, 64)}


def test_a_rank_has_few_connections_at_any_size_and_they_are_silent():
    assert run(costs, 1)[0] == {
        size: {"connections": size - 1, "most on one rank": most, "calls while idle": 0}
        for size, most in ((4, 3), (16, 8), (64, 9))
    }


def in_a_chain(rank):
    """So that four ranks are as far apart as thousands."""
    tree._CHILDREN = 1


def trains_without(rank, size, victim):
    loses_a_rank(Job(rank, size, Setting("cpu", "gloo", False)), victim, "between")


@pytest.mark.alone
@pytest.mark.parametrize("victim", [1, 3])
def test_a_killed_rank_is_named_from_afar(victim):
    run(trains_without, 4, victim, enter=in_a_chain, may_die=[victim])


def rank_2_is_lost(rank, size, how):
    peers = Peers(None, CPU, 4)
    pids = peers.all_gather_json(os.getpid())
    service = peers.serve(lambda _: [torch.ones(1)], "ones")
    store = dist.distributed_c10d._get_default_store()
    store.set(f"ready {rank}", "")
    if rank == 0:
        store.wait([f"ready {other}" for other in range(size)])
        assert service.fetch({3: 0})[3][0].item() == 1
        os.kill(pids[2], how)
        if how == signal.SIGKILL:
            with pytest.raises(TrainingError, match="rank 2 has exited, and rank 0 needs it"):
                service.fetch({3: 0})
        else:
            with pytest.raises(DeadlineError, match="waiting for rank 2 to send"):
                service.fetch(dict.fromkeys(range(size), 0))
            assert peers._waiter.channel.survey()[1] == {2}
            os.kill(pids[2], signal.SIGKILL)
        store.set("done", "")
    elif rank == 2:
        time.sleep(60)  # and not in the store, whose lock it must not be stopped with
    store.wait(["done"])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_rank_is_named_and_not_those_behind_it(how):
    run(rank_2_is_lost, 4, how, enter=in_a_chain, may_die=[2])


def only_the_last_rank_goes_on(rank, size):
    provider = (lambda _: [torch.ones(1)]) if rank == 0 else None
    service = only_the_last_rank_goes_on.kept = Peers(None, CPU, 60).serve(provider, "ones")
    if rank == size - 1:
        time.sleep(1)
        assert service.fetch({0: 0})[0][0].item() == 1


def test_ranks_whose_script_has_ended_still_pass_requests_on():
    run(only_the_last_rank_goes_on, 4, enter=in_a_chain)
