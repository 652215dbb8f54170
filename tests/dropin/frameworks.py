"""Runs a framework's script on two real ranks, with and without `fastdp.install`, and compares.

A script is a function of a folder for its checkpoint, a folder to resume from or None, and its own
options. It knows nothing of fastdp, and returns an Outcome.
"""

import contextlib
import os
from typing import NamedTuple

import torch
import torch.distributed as dist

import fastdp
from fastdp.launch.torchrun import rank_variables
from tests.ranks import run
from tests.twins import assert_close


class Outcome(NamedTuple):
    weights: dict
    steps: int  # how often the script's optimizers stepped under the latest wrapper
    stats: dict | None  # that wrapper's, if it is fastdp's


def outcome(model, wrapper, steps):
    weights = {name: value.detach().cpu().clone() for name, value in model.state_dict().items()}
    return Outcome(weights, steps, wrapper.stats() if hasattr(wrapper, "stats") else None)


def regression_data(count=64):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(count, 8, generator=generator)
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].sin())


def small_net():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 3))


def _check_case(script, folder, setting, options):
    options = dict(options)
    tolerance, resumes = options.pop("tolerance", 1e-5), options.pop("resumes", True)

    def train(name, fused, resume=None):
        engine = {"transport": setting.transport, "shard": setting.shard, "timeout": 60}
        with fastdp.install(**engine) if fused else contextlib.nullcontext():
            result = script(folder / name, resume and folder / resume, setting.device, **options)
        dist.barrier()  # the checkpoint is whole
        assert (result.stats is not None) == fused
        if fused:  # a run that is not fused would match too
            assert result.stats["fused_steps"] == result.steps > 0
            assert result.stats["transport"] == setting.transport
            assert (result.stats["sharded_state_bytes"] > 0) == setting.shard
        return result

    expected = train("ddp", fused=False)
    assert_close(train("fastdp", fused=True).weights, expected.weights, tolerance)
    if resumes:
        resumed = train("ddp-ddp", fused=False, resume="ddp")
        assert resumed.steps < expected.steps
        for other in train("ddp-fastdp", True, "ddp"), train("fastdp-ddp", False, "fastdp"):
            assert_close(other.weights, resumed.weights, tolerance)


def _check_cases(rank, world_size, script, folder, setting, cases):
    os.environ.update(rank_variables(rank, world_size), OMP_NUM_THREADS="1")
    # The group has started, so nothing connects to these. The frameworks only read them.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    os.environ.update(HF_HUB_OFFLINE="1", ACCELERATE_USE_CPU=str(setting.device == "cpu"))
    for number, options in enumerate(cases):
        try:
            _check_case(script, folder / str(number), setting, options)
        except Exception as error:
            raise AssertionError(f"with {options}") from error


def compare(script, folder, setting, *cases):
    """Each case is a dict of the script's options, and of `tolerance` and `resumes` if needed.

    Checkpoints are also resumed crosswise: DDP's under fastdp, and fastdp's under DDP.
    """
    backend = "nccl" if setting.device == "cuda" else "gloo"  # as the frameworks assume
    run(_check_cases, 2, script, folder, setting, cases, device=setting.device, backend=backend)
