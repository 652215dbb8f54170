"""torch.distributed.checkpoint saves and loads each rank's piece."""

import copy
import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import AdamW, NAdam

from fastdp.parallel.sharding.checkpoint import blocks_of
from tests.parallel.sharding.helpers import common_folder, fetches, fused_only, sharded
from tests.parallel.update.exact import cloned_state
from tests.twins import SETTINGS, Job, assert_close, compare_each, run_fused, weights

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("order", [(), (0,), (1, 0), (0, 2, 3, 1), (0, 1, 2, 3)], ids=str)
def test_the_blocks_of_any_piece_are_its_elements(order):
    like = torch.empty_permuted((3, 2, 1, 4)[: len(order)], order)
    numbers = like.as_strided((like.numel(),), (1,)).copy_(torch.arange(like.numel()))
    for start, end in itertools.combinations_with_replacement(range(like.numel() + 1), 2):
        blocks = blocks_of(like, start, numbers[start:end])
        for offsets, block in blocks:
            place = tuple(slice(o, o + n) for o, n in zip(offsets, block.shape, strict=True))
            assert torch.equal(like[place], block)
        found = [number for _, block in blocks for number in block.flatten().tolist()]
        assert sorted(found) == list(range(start, end))


class Probe(nn.Module):
    """Its gradients are the same on every rank, and exact in bf16 after any averaging."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        shapes = (7, 5, 3, 3), (31, 17), (129,), ()
        self.parts = nn.ParameterList(torch.randn(s, generator=generator) for s in shapes)

    def forward(self, step):
        generator = torch.Generator().manual_seed(step)
        slopes = (torch.randint(1, 9, p.shape, generator=generator) * 3 / 16 for p in self.parts)
        return sum((p * slope.to(p)).sum() for p, slope in zip(self.parts, slopes, strict=True))


def start(job, kind=AdamW, layout=torch.contiguous_format, dtype=torch.float32, **options):
    net = Probe().to(job.device, dtype, memory_format=layout)
    optimizer = kind(net.parameters(), lr=0.01)
    job.options = {"shard": "all"} | options
    return (job.wrap(net, optimizer) if job.fused else net), optimizer


def train(model, optimizer, steps):
    for step in steps:
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()


def contents(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(model, optimizer, folder):
    dcp.load(state := contents(model, optimizer), checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def result(model, optimizer):
    return {"weights": weights(model), "state": cloned_state(optimizer)}


CASES = {
    "adamw": {},
    "channels_last": {"layout": torch.channels_last},
    "split": {"kind": NAdam},
    "masters": {"dtype": torch.bfloat16, "master_weights": True},
    "split_masters": {"kind": NAdam, "dtype": torch.bfloat16, "master_weights": True},
}


def goes_on(job, folder, steps):
    """Returns how it ends, and how a run without a break does."""
    ends = {}
    for name, case in CASES.items():
        # The files do not depend on the layout.
        case = case | {"layout": torch.contiguous_format} if steps.start else case
        model, optimizer = start(job, **case)
        if steps.start:
            train(model, optimizer, range(steps.stop))
            ends["unbroken", name] = result(model, optimizer)
            train(model, optimizer, [99])
        with fetches() as sizes:
            if steps.start:
                resume(model, optimizer, folder / f"{name}-{steps.start}")
            train(model, optimizer, steps)
            dcp.save(contents(model, optimizer), checkpoint_id=folder / f"{name}-{steps.stop}")
        assert not sizes, name
        ends["resumed", name] = result(model, optimizer)
        model.close()
    return ends


@sharded
def test_pieces_load_at_another_world_size_and_in_plain_torch_with_no_gather(setting, tmp_path):
    run_fused(goes_on, setting, tmp_path, range(2), world_size=3)
    for ends in run_fused(goes_on, setting, tmp_path, range(2, 4)):
        for name in CASES:
            assert_close(ends["resumed", name], ends["unbroken", name], 0)
    for name in ("adamw", "channels_last", "split"):
        plain, restored = (start(Job(0, 1, SETTINGS[0], False), **CASES[name]) for _ in range(2))
        train(*plain, range(4))
        resume(*restored, tmp_path / f"{name}-4")
        assert_close(result(*restored), result(*plain))
    dcp_to_torch_save(tmp_path / "masters-4", tmp_path / "whole.pt")
    saved = torch.load(tmp_path / "whole.pt", weights_only=True)["optimizer"]["state"]
    assert_close(saved["parts.1"], ends["resumed", "masters"]["state"][1], 0)


def into_a_new_optimizer(job, saves_masters, wants_masters):
    first = start(job, dtype=torch.bfloat16, master_weights=saves_masters)
    train(*first, range(2))
    second = start(job, dtype=torch.bfloat16, master_weights=wants_masters)
    with common_folder() as folder:
        dcp.save(contents(*first), checkpoint_id=folder)
        with fetches() as sizes:
            resume(*second, folder)
    assert not sizes or saves_masters > wants_masters
    return first, second


@fused_only
def a_new_optimizer_loads_with_no_gather(job):
    runs = into_a_new_optimizer(job, False, False)
    for run in runs:
        train(*run, range(2, 4))
    assert_close(*(result(*run) for run in runs), 0)


@fused_only
def saved_masters_are_kept_without_the_option(job):
    runs = into_a_new_optimizer(job, True, False)
    for run in runs:
        train(*run, range(2, 4))
    assert "master" in result(*runs[1])["state"][0]
    assert_close(*(result(*run) for run in runs), 0)


@fused_only
def masters_begin_where_the_files_have_none(job):
    first, second = into_a_new_optimizer(job, False, True)
    for saved, found in zip(
        *(result(*run)["state"].values() for run in (first, second)), strict=True
    ):
        assert_close(found, {key: tensor.float() for key, tensor in saved.items()}, 0)
    train(*second, [2])
    for parameter, entry in second[1].state.items():
        assert torch.equal(entry["master"].bfloat16(), parameter)


@fused_only
def async_save_writes_the_state_as_it_was(job):
    model, optimizer = start(job)
    train(model, optimizer, range(2))
    expected = copy.deepcopy(result(model, optimizer))
    group = torch.distributed.new_group(backend="gloo")
    with common_folder() as folder:
        saving = dcp.async_save(
            contents(model, optimizer), checkpoint_id=folder, process_group=group
        )
        train(model, optimizer, range(2, 4))
        saving.result()
        resume(model, optimizer, folder)
    assert_close(result(model, optimizer), expected, 0)


SCRIPTS = [
    a_new_optimizer_loads_with_no_gather,
    saved_masters_are_kept_without_the_option,
    masters_begin_where_the_files_have_none,
    async_save_writes_the_state_as_it_was,
]


@sharded
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_distributed_checkpoint(setting, script):
    compare_each(SCRIPTS, setting, script)
