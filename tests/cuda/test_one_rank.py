"""One rank on a GPU, through the public interface. What a CPU can rehearse also runs on one."""

import copy

import pytest
import torch
from torch import nn

import fastdp
from tests.cuda.simulation import SIMULATED, claiming_to_capture
from tests.cuda.toolkit import needs_gpu
from tests.twins import assert_close, weights

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def mlp(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 515), nn.Tanh(), nn.Linear(515, 3)).to(device)


def train(model, optimizer, inputs, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.01)


@devices
@pytest.mark.parametrize("skew", [0, 1])
def test_foreign_arrays_drive_the_kernel_through_dlpack(device, skew):
    """CuPy's on a GPU, NumPy's on a CPU. A skew of one element leaves them unaligned."""
    if device == "cuda" and SIMULATED:
        pytest.skip("needs a real GPU: the simulation lacks CuPy's kernels")
    arrays = pytest.importorskip("cupy" if device == "cuda" else "numpy")
    count = 100_003
    weight = arrays.linspace(-1, 1, count + 2, dtype=arrays.float32)
    gradient = arrays.cos(weight * 50)
    inside = slice(skew, skew + count)
    want, momentum = weight.copy(), arrays.zeros(count, arrays.float32)

    model = nn.ParameterList([nn.Parameter(torch.from_dlpack(weight[inside]))])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)
    fused = fastdp.fuse(model, optimizer)
    model[0].grad = torch.from_dlpack(gradient[inside])
    for _ in range(3):
        optimizer.step()
        momentum = 0.5 * momentum + gradient[inside]
        want[inside] -= 0.25 * momentum
    assert fused.stats()["steps"] == 3
    assert bool((weight == want).all())  # in place, bit for bit, and nothing beside it


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("master_weights", [False, True])
def test_the_gpu_gives_the_bits_of_the_cpu(dtype, master_weights):
    results = []
    for device in ("cpu", "cuda"):
        model = mlp(device).to(dtype)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, amsgrad=True)
        fused = fastdp.fuse(model, optimizer, master_weights=master_weights)
        for _ in range(5):
            for parameter in model.parameters():
                parameter.grad = torch.randn(parameter.shape).to(device, dtype)
            optimizer.step()
        results.append(weights(fused))
    assert_close(*results, tolerance=0)


@devices
@pytest.mark.parametrize("overlap", ["reduce", "update"])
def test_training_on_a_busy_stream_of_the_scripts_own(device, overlap):
    model, inputs = mlp(device), torch.randn(64, 8, device=device)
    twin = copy.deepcopy(model)
    train(twin, sgd(twin), inputs, 5)
    backend = getattr(torch, device)
    backend.synchronize()
    with backend.stream(backend.Stream()):
        optimizer = sgd(model)
        fused = fastdp.fuse(model, optimizer, overlap=overlap)
        for _ in range(5):
            if device == "cuda":
                torch.cuda._sleep(20_000_000)  # an update that did not wait would now come first
            train(fused, optimizer, inputs, 1)
        assert_close(weights(fused), weights(twin))


@needs_gpu
def test_a_step_with_masters_refuses_to_be_captured():
    model = mlp("cuda").bfloat16()
    optimizer = sgd(model)
    fused = fastdp.fuse(model, optimizer, master_weights=True)
    train(fused, optimizer, torch.randn(4, 8, device="cuda").bfloat16(), 1)
    torch.cuda.synchronize()
    capture = claiming_to_capture() if SIMULATED else torch.cuda.graph(torch.cuda.CUDAGraph())
    refusal = pytest.raises(fastdp.FastdpError, match="CUDA graph capture")
    with torch.cuda.stream(torch.cuda.Stream()), capture, refusal:
        model[0].bias.detach().add_(0)  # torch objects to an empty graph
        optimizer.step()
