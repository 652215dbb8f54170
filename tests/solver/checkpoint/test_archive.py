"""The file format under snapshots: exact, checked, and never half written."""

import errno
import os

import pytest
import safetensors.torch
import torch

from fastdp import FastdpError
from fastdp.errors import DamagedError
from fastdp.solver.checkpoint import archive


def test_round_trip_is_exact(tmp_path):
    tied = torch.randn(3, 4)
    tensors = {
        "a": tied,
        "b": tied,
        "transposed": tied.T,
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 2),
        "bf16": tied.bfloat16(),
        "mask": tied > 0,
    }
    plain = [None, True, 2**70, 0.1, "caf\u00e9\n", {"k": []}]
    archive.write(tmp_path / "a", {"model": tensors, "plain": plain})
    tree = archive.read(tmp_path / "a")
    torch.testing.assert_close(tree["model"], tensors, rtol=0, atol=0)
    assert tree["plain"] == plain
    assert torch.equal(safetensors.torch.load_file(tmp_path / "a")["model/a"], tied)


def test_what_json_would_alter_is_refused(tmp_path):
    with pytest.raises(FastdpError, match='cannot hold "extra/0", a dict'):
        archive.write(tmp_path / "a", {"extra": [{1: 2}]})
    assert not list(tmp_path.iterdir())


def test_every_changed_or_missing_byte_is_noticed(tmp_path):
    path = tmp_path / "a"
    archive.write(path, {"iteration": 7, "w": torch.arange(4.0)})
    good = path.read_bytes()
    for index in range(len(good)):
        for bad in (good[:index], good[:index] + bytes([good[index] ^ 1]) + good[index + 1 :]):
            path.write_bytes(bad)
            with pytest.raises(DamagedError):
                archive.read(path)


def test_newer_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", 2)
        archive.write(tmp_path / "a", {"w": torch.ones(1)})
    with pytest.raises(FastdpError, match=r"format version 2.* Upgrade"):
        archive.read(tmp_path / "a")


def test_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    archive.write(tmp_path / "a", {"w": torch.ones(1)})
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(FastdpError, match="No space left"):
        archive.write(tmp_path / "a", {"w": torch.zeros(1)})
    assert os.listdir(tmp_path) == ["a"]
    assert archive.read(tmp_path / "a")["w"] == 1
