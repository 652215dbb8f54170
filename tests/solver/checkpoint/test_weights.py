"""Net.copy_from, against files that are encoded here by hand from Caffe's field numbers."""

import copy
import struct
from collections import OrderedDict

import pytest
import safetensors.torch
import torch
from torch import nn

from fastdp import FastdpError, Net
from fastdp.solver.checkpoint import snapshot, weights


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def entry(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def blob(tensor, code="f"):
    data = struct.pack(f"<{tensor.numel()}{code}", *tensor.flatten().tolist())
    shape = entry(1, b"".join(map(varint, tensor.shape)))
    return entry(7, shape) + entry(5 if code == "f" else 8, data)


def old_blob(tensor):
    shape = [1] * (4 - tensor.dim()) + list(tensor.shape)
    dimensions = b"".join(entry(number, size) for number, size in enumerate(shape, 1))
    return dimensions + entry(5, tensor.numpy().tobytes())


def layer(name, kind, *tensors, code="f", shared=()):
    specs = b"".join(entry(6, entry(1, name)) for name in shared)
    blobs = b"".join(entry(7, blob(tensor, code)) for tensor in tensors)
    return entry(100, entry(1, name.encode()) + entry(2, kind.encode()) + specs + blobs)


def copy_from(model, path, content=None):
    if content is not None:
        path.write_bytes(content)
    Net(model, lambda model, batch: None, []).copy_from(path)


def named(**modules):
    return nn.Sequential(OrderedDict(modules))


WEIGHT, BIAS = torch.arange(6.0).reshape(2, 3), torch.tensor([7.0, 8.0])
OLD_BLOBS = entry(6, old_blob(WEIGHT)) + entry(6, old_blob(BIAS))


@pytest.mark.parametrize(
    "content",
    [
        layer("fc", "InnerProduct", WEIGHT, BIAS),
        layer("fc", "InnerProduct", WEIGHT, BIAS, code="d"),
        entry(2, entry(4, b"fc") + OLD_BLOBS),
        safetensors.torch.save({"fc.weight": WEIGHT, "fc.bias": BIAS, "old_head.bias": -BIAS}),
    ],
    ids=["float", "double", "old-layout", "safetensors"],
)
def test_layers_match_by_name(tmp_path, content):
    model = named(head=nn.Linear(3, 2), fc=nn.Linear(3, 2))
    head = model.head.weight.clone()
    with pytest.warns(UserWarning, match=r"no values for head\.weight, head\.bias"):
        copy_from(model, tmp_path / "w", content)
    assert torch.equal(model.fc.weight, WEIGHT) and torch.equal(model.fc.bias, BIAS)
    assert torch.equal(model.head.weight, head)


def test_batch_norm_is_two_layers_in_caffe(tmp_path):
    model = named(bn=nn.BatchNorm1d(2))
    content = layer("bn", "BatchNorm", BIAS, 2 * BIAS, torch.tensor([4.0]))
    copy_from(model, tmp_path / "w", content + layer("scale", "Scale", 3 * BIAS, 5 * BIAS))
    bn = model.bn
    loaded = torch.stack([bn.running_mean, bn.running_var, bn.weight, bn.bias])
    assert torch.equal(loaded, torch.stack([BIAS / 4, BIAS / 2, 3 * BIAS, 5 * BIAS]))


GOOD = layer("a", "InnerProduct", WEIGHT, BIAS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GOOD + layer("b", "InnerProduct", WEIGHT.T, BIAS), r'"b.weight" has shape \[3, 2\]'),
        (GOOD + layer("b", "InnerProduct", WEIGHT), 'layer "b" has 1 blobs'),
        (safetensors.torch.save({"a.bias": BIAS, "b.bias": WEIGHT}), '"b.bias" has shape'),
        (layer("c", "InnerProduct", WEIGHT, BIAS), "The file has c; the model has a, b"),
        (GOOD[:-3], "damaged"),
        (b"", "damaged"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (b"PK\x03\x04", "torch.save"),
        (None, "No such file"),
    ],
    ids=range(9),
)
def test_bad_file_leaves_the_model_untouched(tmp_path, content, message):
    model = named(a=nn.Linear(3, 2), b=nn.Linear(3, 2))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(FastdpError, match=message):
        copy_from(model, tmp_path / "w", content)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["w.caffemodel", "w.safetensors"])
@pytest.mark.filterwarnings("error")
def test_saved_weights_load_back(tmp_path, name):
    def make():
        model = named(
            block=named(conv=nn.Conv2d(2, 2, 3), bn=nn.BatchNorm2d(2)),
            attention=nn.MultiheadAttention(4, 2).bfloat16(),
        )
        model.block.bn.running_var.uniform_()
        model.register_buffer("count", torch.randint(2**40, ()))
        return model

    first, second = make(), make()
    weights.save(first, tmp_path / name)
    copy_from(second, tmp_path / name)
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_history_follows_the_order_of_caffes_net_and_counts_shared_blobs_once(tmp_path):
    model = named(b=nn.Linear(3, 2), a=nn.Linear(3, 2))
    model.a.weight = model.b.weight
    layers = [layer(name, "InnerProduct", WEIGHT, BIAS, shared=[b"w"]) for name in "ab"]
    (tmp_path / "s.caffemodel").write_bytes(b"".join(layers))
    history = b"".join(entry(3, blob(tensor)) for tensor in (-WEIGHT, 2 * BIAS, 3 * BIAS))
    (tmp_path / "s.solverstate").write_bytes(entry(1, 5) + entry(2, b"gone/x") + history)
    state = snapshot.read(tmp_path / "s.solverstate", model, "SGD", ("h",))
    torch.testing.assert_close(
        {name: entries["h"] for name, entries in state.history.items()},
        {"b.weight": -WEIGHT, "a.bias": 2 * BIAS, "b.bias": 3 * BIAS},
    )
