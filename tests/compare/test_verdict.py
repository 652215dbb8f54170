"""What a comparison concludes from given times, and how it says so."""

import json
from pathlib import Path

import pytest
import torch

from fastdp.bench import race
from fastdp.bench.race import Times
from fastdp.compare import comparison, table, weights
from fastdp.compare.folder import RunFolder

STEPS = [10, 30, 12, 50, 11, 20, 40, 15]  # as batches of different lengths give


def scaled(*factors):
    return Times([ms * factors[step % len(factors)] for step, ms in enumerate(STEPS)])


@pytest.mark.parametrize(
    ("times", "second_ddp", "verdict"),
    [
        (scaled(0.9), scaled(1), "faster"),
        (scaled(1.1), scaled(1), "slower"),
        (scaled(0.99), scaled(1), "same"),
        (scaled(0.6, 1.1), scaled(1), "same"),  # only in every other step
        (scaled(0.95), scaled(1.3), "same"),  # DDP differs from itself by more
    ],
)
def test_a_difference_within_the_noise_is_none(times, second_ddp, verdict):
    assert comparison._against(times, [scaled(1), second_ddp])["verdict"] == verdict


@pytest.fixture
def result():
    """With no gain, so that each test can add its own."""
    stored = json.loads((Path(__file__).parent / "data/result_version_1.json").read_text())
    for row in stored["runs"]:
        row.update(verdict="same", speed_up=1.0, peak_bytes=1 << 30)
    stored["repeat"]["peak_bytes"] = 1 << 30
    return stored


def commands_in(result):
    lines = table.as_text(result).splitlines()
    by_command = {f"    {row['command']}": row["name"] for row in result["runs"]}
    return [by_command[line] for line in lines if line in by_command]


def test_no_command_is_given_if_nothing_gains(result):
    shares = {"communication": 0.02, "update": 0.03}
    result["diagnosis"] = {"shares": shares, "summary": "It is all passes."}
    text = " ".join(table.as_text(result).split())
    assert commands_in(result) == [] and text.count(" none ") == 3
    assert "Nothing here is faster" in text and "take 5% of its step. It is all passes." in text


def test_more_flags_must_earn_their_place_and_other_numbers_are_set_apart(result):
    _, default, sharded, lossy = result["runs"]
    for row, gain in [(default, 1.5), (sharded, 1.51), (lossy, 1.4)]:
        row.update(verdict="faster", speed_up=gain)
    assert commands_in(result) == ["fastdp"]
    lossy["speed_up"], sharded["peak_bytes"] = 3.0, 1 << 29
    assert commands_in(result) == ["fastdp", "--compress int8", "--shard"]
    assert "check your loss" in table.as_text(result) and "50% of DDP's" in table.as_text(result)
    lossy["error"] = "the weights are no longer finite."
    assert commands_in(result) == ["fastdp", "--shard"]


def test_a_gap_is_blamed_on_nobody_if_ddp_has_it_too(result):
    result["runs"][1]["weight_gap"] = 0.4
    assert "With fastdp, the weights end 40%" in table.as_text(result)
    result["repeat"]["weight_gap"] = 0.3
    assert "not repeatable" in table.as_text(result) and "With fastdp" not in table.as_text(result)


def test_a_sample_of_a_large_model_gives_the_gap_of_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_MOST_ELEMENTS", 1 << 14)
    torch.manual_seed(0)
    start, moves = torch.randn(2, 4096, 64)
    theirs, ours = start + moves, start + moves
    ours[:, 5] += 1  # a stride of 16 would never meet that column
    folders = [RunFolder(tmp_path / name) for name in ("ddp", "other")]
    for folder, end in zip(folders, (theirs, ours), strict=True):
        folder.path.mkdir()
        weights.save([start], folder.weights(0, "start"))
        weights.save([end], folder.weights(0, "end"))
    assert folders[0].weights(0, "end").stat().st_size <= 4 << 14
    expected = race.local_gap([start], [ours], [theirs])
    assert weights.gap(*folders, 0) == pytest.approx(expected, rel=0.05)
