"""Meeting in a store that earlier attempts have used."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from fastdp import FastdpError
from fastdp.launch.torchrun import unused_part


def attempt(store, number, late):
    def join(rank):
        time.sleep(0.1 * (rank == late))
        part = unused_part(store, rank, 3, 60)
        part.set(f"address {rank}", str(number))
        return [int(part.get(f"address {other}")) for other in range(3)]

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(join, range(3)))


def test_no_attempt_sees_what_an_earlier_one_wrote():
    store = dist.HashStore()
    for number, late in enumerate([0, 0, 1, 2]):
        assert attempt(store, number, late) == [[number] * 3] * 3


@pytest.mark.parametrize(("rank", "message"), [(0, "rank 1, rank 2 did"), (1, "rank 0 did not")])
def test_rank_that_never_comes_back_is_named(rank, message):
    store = dist.HashStore()
    attempt(store, 0, late=None)
    store.set_timeout(timedelta(seconds=0.1))
    with pytest.raises(FastdpError, match=message):
        unused_part(store, rank, 3, 0.1)
