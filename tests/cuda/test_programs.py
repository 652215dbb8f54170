"""Whole programs on two GPUs, started as people start them, on each transport."""

import re

import pytest
import torch

from fastdp.solver.checkpoint import archive
from tests.cuda.toolkit import needs_gpu
from tests.programs import ROOT, TORCHRUN, python
from tests.solver import nets

pytestmark = [
    needs_gpu,
    pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs"),
]
transports = pytest.mark.parametrize("transport", ["nccl", "peer"])

ON_A_GPU = """
import os, sys, torch
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
"""
# A second run, from the same seed, has DDP in fastdp's place.
COMPARE = """
import fastdp
fuse, results = fastdp.fuse, []
for wrap in (
    lambda model, optimizer: fuse(model, optimizer, transport=sys.argv[1]),
    lambda model, optimizer: torch.nn.parallel.DistributedDataParallel(model),
):
    fastdp.fuse = wrap
    torch.manual_seed(rank)
    exec(SCRIPT)
    results.append((model, loss.item()))
(ours, loss), (theirs, _) = results
assert ours.stats()["transport"] == sys.argv[1] and loss < 0.05
torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()), rtol=0, atol=1e-4)
torch.distributed.destroy_process_group()
"""
PLAIN_DDP = """
torch.distributed.init_process_group("nccl")
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for _ in range(5):
    model(torch.randn(4, 8).cuda()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
weights = [weight.detach().cpu() for weight in model.parameters()]
fused_steps = model.stats()["fused_steps"] if hasattr(model, "stats") else 0
torch.save((weights, fused_steps), f"{sys.argv[1]}.{rank}")
torch.distributed.destroy_process_group()
"""


def replace_once(text, old, new):
    assert text.count(old) == 1, old
    return text.replace(old, new)


@transports
def test_the_readme_script_matches_ddp(tmp_path, transport):
    script = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    script = replace_once(script, "Linear(16, 1)", "Linear(16, 1).cuda()")
    script = replace_once(script, "randn(32, 16)", "randn(32, 16).cuda()")
    (file := tmp_path / "train.py").write_text(f"{ON_A_GPU}SCRIPT = {script!r}{COMPARE}")
    python(*TORCHRUN, "--nproc-per-node=2", file, transport)


@pytest.mark.cuda_core
def test_the_run_command_fuses_an_unchanged_script(tmp_path):
    (file := tmp_path / "train.py").write_text(ON_A_GPU + PLAIN_DDP)
    python(*TORCHRUN, "--nproc-per-node=2", file, tmp_path / "ddp", NCCL_SOCKET_IFNAME="lo")
    python("-m", "fastdp", "run", "--gpus", "0,1", file, tmp_path / "ours", NCCL_SOCKET_IFNAME="lo")
    expected, _ = torch.load(tmp_path / "ddp.0")
    for rank in range(2):
        weights, fused_steps = torch.load(tmp_path / f"ours.{rank}")
        assert fused_steps == 5
        torch.testing.assert_close(weights, expected)


@transports
def test_the_demo_matches_ddp(tmp_path, transport):
    script = (ROOT / "examples" / "digits.py").read_text()
    script = replace_once(script, "EPOCHS = 15", "EPOCHS = 2")
    script = replace_once(script, "(net, optimizer)", f"(net, optimizer, transport={transport!r})")
    (file := tmp_path / "digits.py").write_text(script)
    result = python(file)
    assert "2 ranks on cuda" in result.stdout and "cannot start" not in result.stderr
    ours, theirs = map(float, re.findall(r"test accuracy ([\d.]+)", result.stdout))
    assert ours > 0.9 and ours == pytest.approx(theirs, abs=0.01)


@pytest.mark.parametrize("transport", [pytest.param("nccl", marks=pytest.mark.cuda_core), "peer"])
def test_the_train_command_reaches_caffes_weights(tmp_path, transport):
    case, net = "adam_legacy_big_delta", ROOT / "tests" / "solver" / "golden_net.py"
    (file := tmp_path / "solver.prototxt").write_text(
        f'net: "{net}"\nsnapshot_prefix: "{tmp_path}/a"\n{nets.CASES[case]["solver"]}'
    )
    log = python("-m", "fastdp", "train", file, "--gpus", "0,1", TRANSPORT=transport).stderr
    assert f"2 ranks, transport {transport}" in log
    nets.assert_as_in_caffe(archive.read(tmp_path / "a_iter_20.safetensors")["model"], case)
