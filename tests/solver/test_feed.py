"""Returning to a position in the training data, for the kinds of loader that people use."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from fastdp import FastdpError
from fastdp.solver import randomness
from fastdp.solver.checkpoint import archive
from fastdp.solver.feed import Feed

CPU = torch.device("cpu")
ITEMS = torch.arange(10.0)


class Augmented:
    def __len__(self):
        return len(ITEMS)

    def __getitem__(self, index):
        return ITEMS[index] + torch.rand(()) + random.random() + np.random.rand()


class CountsItsEpochs:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter((ITEMS + 100 * self.epoch).split(3))


LOADERS = {
    "list": lambda: list(ITEMS.split(3)),
    "shuffled": lambda: DataLoader(ITEMS, 3, shuffle=True),
    "augmented": lambda: DataLoader(Augmented(), 3, shuffle=True),
    "workers": lambda: DataLoader(Augmented(), 3, shuffle=True, num_workers=1),
    "persistent": lambda: DataLoader(
        ITEMS, 3, shuffle=True, num_workers=1, persistent_workers=True
    ),
    "own-generator": lambda: DataLoader(ITEMS, 3, shuffle=True, generator=torch.Generator()),
    "distributed": lambda: DataLoader(ITEMS, 2, sampler=DistributedSampler(ITEMS, 2, 1)),
    "counts-its-epochs": CountsItsEpochs,
}


def take(feed, count):
    # The extra draw stands for dropout, which shares the generator with the loader.
    return [(feed.next().tolist(), torch.rand(()).item()) for _ in range(count)]


@pytest.mark.parametrize("consumed", [0, 4, 10])
@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_new_feed_goes_on_where_the_old_one_was(tmp_path, name, consumed):
    randomness.seed(1)
    feed = Feed(LOADERS[name](), CPU)
    take(feed, consumed)
    archive.write(tmp_path / "a", {"data": feed.position(), "random": randomness.capture(CPU)})
    expected = take(feed, 6)

    randomness.seed(2)
    feed, stored = Feed(LOADERS[name](), CPU), archive.read(tmp_path / "a")
    feed.seek(stored["data"])
    randomness.restore(stored["random"], CPU)
    assert take(feed, 6) == expected


def test_distributed_sampler_shuffles_anew_each_epoch():
    feed = Feed(DataLoader(ITEMS, 10, sampler=DistributedSampler(ITEMS, 1, 0)), CPU)
    assert feed.next().tolist() != feed.next().tolist()


def test_other_ranks_go_on_from_the_same_fraction_of_the_epoch():
    old = Feed(list(ITEMS.split(1)), CPU)
    take(old, 16)
    new = Feed(list(ITEMS.split(2)), CPU)
    new.seek(old.position(), same_ranks=False)
    assert new.next().tolist() == [6, 7]


def test_data_that_does_not_repeat_warns():
    old = Feed(DataLoader(ITEMS, 3), CPU)
    take(old, 2)
    new = Feed(DataLoader(ITEMS + 1, 3), CPU)
    new.seek(old.position())
    with pytest.warns(UserWarning, match="not exact"):
        assert new.next().tolist() == [7, 8, 9]


def test_generator_that_runs_out_is_an_error():
    feed = Feed(iter([ITEMS]), CPU)
    feed.next()
    with pytest.raises(FastdpError, match=r"no batch in epoch 1.* re-iterable"):
        feed.next()
