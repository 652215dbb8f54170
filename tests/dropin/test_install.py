"""`fastdp.install`: what it reaches, what it leaves to torch, and undoing it."""

import collections
import copy
import io
import logging
import os
import re
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import fastdp
from fastdp.monitor import diagnosis
from fastdp.monitor.run import read_runs
from tests.dropin.frameworks import regression_data, small_net
from tests.programs import python
from tests.ranks import run
from tests.twins import assert_close, weights


class Forwarding(DDP):
    """As scripts write it, to reach the model's own attributes through the wrapper."""

    def __init__(self, module, scale):
        super().__init__(module, find_unused_parameters=True)
        self.scale = scale

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.module, name)

    def forward(self, inputs):
        return self.scale * super().forward(inputs)


class Meddling(DDP):
    def forward(self, inputs):
        self.reducer._rebuild_buckets()
        return super().forward(inputs)


def train(model, make_input=lambda: torch.randn(4, 8)):
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(make_input()).square().mean().backward()
        optimizer.step()
    return weights(model)


def reaches_every_way_to_make_one(rank, world_size):
    makers = [
        lambda: DDP(small_net()),
        lambda: torch.nn.parallel.DistributedDataParallel(module=small_net(), bucket_cap_mb=1),
        lambda: DDP(small_net(), None, None, 0, False),
        lambda: Forwarding(small_net(), 2),
    ]
    expected = [train(make()) for make in makers]
    patched, variables = DDP._ddp_init_helper, dict(os.environ)
    with fastdp.install(transport="gloo", bucket_cap_mb=2, timeout=timedelta(seconds=60)):
        for make, reference in zip(makers, expected, strict=True):
            assert_close(train(model := make()), reference)
            assert isinstance(model, fastdp.DistributedDataParallel) and isinstance(model, DDP)
            assert (model.stats()["fused_steps"], model.stats()["transport"]) == (3, "gloo")
        torch.save(model, file := io.BytesIO())
        file.seek(0)
        for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
            assert isinstance(twin, Forwarding) and twin.scale == 2
            assert_close(weights(twin), reference)
        with fastdp.install(averaging=fastdp.Averaging(3, "keep")):
            train(inner := DDP(small_net()))
        assert inner.stats()["averages"] == 1
        assert DDP(small_net()).stats()["transport"] == "gloo"
    assert DDP._ddp_init_helper is patched and dict(os.environ) == variables
    assert type(DDP(small_net())) is DDP
    train(model)  # which is still fused
    assert model.stats()["fused_steps"] == 6


def test_it_reaches_earlier_imports_and_subclasses_until_it_is_undone():
    run(reaches_every_way_to_make_one, 2)


def wraps_a_model_again(rank, world_size):
    def twice():
        net = small_net()
        train(first := DDP(net))
        return train(second := DDP(net)), first, second

    expected, *_ = twice()
    with fastdp.install(), warnings.catch_warnings():
        warnings.simplefilter("error")
        actual, _, second = twice()
    assert_close(actual, expected)
    assert second.stats()["fused_steps"] == 3


def test_a_model_can_be_wrapped_again_while_its_first_wrapper_lives():
    run(wraps_a_model_again, 2)


def falls_back(rank, world_size):
    def sparse():
        torch.manual_seed(0)
        return DDP(nn.Embedding(8, 4, sparse=True))

    said, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("fastdp").addHandler(handler)
    cases = [
        (sparse, lambda: torch.randint(8, (4,)), "this Embedding.*sparse"),
        (lambda: Meddling(small_net()), lambda: torch.randn(4, 8), "Meddling relies on .*reducer"),
    ]
    for make, make_input, reason in cases:
        expected = train(make(), make_input)
        with fastdp.install():
            assert_close(train(model := make(), make_input), expected)
        assert model.stats()["transport"] == "torch"
        assert sum(bool(re.search(reason, line)) for line in said) == (rank == 0)
        with fastdp.install(shard=True), pytest.raises(fastdp.FastdpError, match=reason):
            make()


def test_a_model_that_the_engine_cannot_take_gets_torchs_reducer_and_one_line():
    run(falls_back, 2)


def wraps_unlike_models(rank, world_size):
    """DDP compares only shapes."""
    with fastdp.install(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = DDP(nn.Sequential(collections.OrderedDict({f"rank{rank}": nn.Linear(8, 2)})))
    assert type(model) is DDP and len(caught) == (rank == 0)
    return list(train(model))


def test_ranks_that_only_ddp_accepts_get_ddp():
    assert len(set(map(len, run(wraps_unlike_models, 2)))) == 1


def under_another_librarys_patch(rank, world_size):
    original = DDP.__init__

    def patched(wrapper, net, **options):
        original(wrapper, net, find_unused_parameters=True, **options)

    DDP.__init__ = patched
    with fastdp.install():
        model = DDP(small_net())
    assert model.find_unused_parameters and model.stats()["transport"] == "peer"


def test_an_earlier_patch_of_the_constructor_still_runs():
    run(under_another_librarys_patch, 2)


RESUMES_BEFORE_THE_WRAP = """
import sys, torch
torch.distributed.init_process_group("gloo")
net = torch.nn.Linear(4, 1, bias=False).bfloat16()
torch.nn.init.ones_(net.weight)
optimizer = torch.optim.SGD(net.parameters(), lr=2**-12)
saved = optimizer.state_dict() | {"state": {0: {"master": torch.full((1, 4), 1 + 2**-10)}}}
optimizer.load_state_dict(saved)
model = torch.nn.parallel.DistributedDataParallel(net)
model(torch.ones(4).bfloat16()).sum().backward()
optimizer.step()
master = optimizer.state[net.weight]["master"]
assert torch.equal(master, torch.full((1, 4), 1 + 2**-10 - 2**-12)), master
"""


def test_masters_that_are_loaded_before_the_wrap_stay_exact(tmp_path):
    (script := tmp_path / "train.py").write_text(RESUMES_BEFORE_THE_WRAP)
    python("-m", "fastdp", "run", "--ranks", "2", script)


def records_a_loop(rank, world_size, folder):
    def slow_loader(seconds, count):
        def collate(samples):
            time.sleep(seconds)
            return torch.utils.data.default_collate(samples)

        return torch.utils.data.DataLoader(regression_data(count), 4, collate_fn=collate)

    with fastdp.install(run_dir=folder):
        model = DDP(small_net())
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            model.train()
            for inputs, _ in slow_loader(0.05, 40):
                optimizer.zero_grad()
                model(inputs).square().mean().backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                for inputs, _ in slow_loader(0.02, 8):
                    model.module(inputs)
                    time.sleep(0.02)


def test_run_dir_times_the_loader_and_the_evaluation_of_a_plain_loop(tmp_path):
    run(records_a_loop, 2, tmp_path)
    (recorded,) = read_runs(tmp_path)
    intervals = recorded.first.intervals
    assert recorded.status == "finished" and sum(record["steps"] for record in intervals) == 20
    # A sleep never ends early.
    assert sum(record["split"]["data"] for record in intervals) >= 20 * 0.05
    assert sum(record["split"]["test"] for record in intervals) >= 4 * 0.04
    samples = sum((record["samples_per_second"] or 0) * record["seconds"] for record in intervals)
    assert samples == pytest.approx(80)
    assert intervals[-1]["optimizers"] == [{"class": "Adam", "fused": True}]
    assert intervals[5]["loader"]["workers"] == 0
    assert diagnosis.diagnose(recorded)["shares"]["input"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shards": True}, 'no option .shards.. Did you mean "shard"'),
        ({"transport": "mpi"}, "transport is 'mpi'"),
        ({"timeout": 0}, "timeout is 0"),
        ({"run_dir": 3}, "run_dir is 3"),
    ],
)
def test_a_bad_option_changes_nothing(options, message):
    patched, variables = DDP._ddp_init_helper, dict(os.environ)
    with pytest.raises(fastdp.FastdpError, match=message):
        fastdp.install(**options)
    assert DDP._ddp_init_helper is patched and dict(os.environ) == variables
    assert not hasattr(patched, "__wrapped__")  # nor did importing fastdp patch it


def two_models_share_a_layer(rank, world_size):
    def in_turn():
        torch.manual_seed(0)
        shared = nn.Linear(8, 8)
        models = [Forwarding(nn.Sequential(shared, nn.Linear(8, n)), scale=n) for n in (2, 3)]
        return [train(model) for model in models]

    expected = in_turn()
    with fastdp.install():
        assert_close(in_turn(), expected)


def test_models_that_share_a_layer_both_average_it():
    run(two_models_share_a_layer, 2)
