"""Runs one training script twice on the same ranks, under DDP and under fastdp, and compares."""

import gc
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fastdp
from fastdp.parallel.wrapper import coordinator_of
from tests.cuda.toolkit import needs_gpu
from tests.ranks import run

_known_outcomes = {}


@dataclass(frozen=True)
class Setting:
    device: str
    transport: str
    shard: bool

    def __str__(self):
        return f"{self.device}-{self.transport}-{'sharded' if self.shard else 'whole'}"

    @property
    def lone_reads(self):
        """Whether one rank alone may read `.grad`."""
        return not self.shard or (self.device, self.transport) == ("cpu", "peer")


SETTINGS = [
    Setting(device, transport, shard)
    for device, transport in [("cpu", "peer"), ("cpu", "gloo"), ("cuda", "nccl"), ("cuda", "peer")]
    for shard in (True, False)
]


def settings(wanted=lambda setting: True):
    """Parametrizes a test's `setting`."""
    return pytest.mark.parametrize(
        "setting",
        [
            pytest.param(s, id=str(s), marks=[needs_gpu] if s.device == "cuda" else [])
            for s in SETTINGS
            if wanted(s)
        ],
    )


@dataclass
class Job:
    """What a script gets: its rank, data for that rank, and the line that differs."""

    rank: int
    world_size: int
    setting: Setting
    fused: bool = True
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        torch.manual_seed(100 + self.rank)  # so the start-up broadcast matters
        self._data = torch.Generator().manual_seed(self.rank)
        self.device = torch.empty(0, device=self.setting.device).device

    def wrap(self, model, optimizer, **ddp_options):
        if not self.fused:
            return DistributedDataParallel(model, **ddp_options)
        # Small buckets, so that even a toy model has several.
        options = {"shard": self.setting.shard, "bucket_cap_mb": 0.001, "timeout": 60}
        fused = fastdp.fuse(
            model, optimizer, transport=self.setting.transport, **options | self.options
        )
        # After a fall-back, the test would pass without having run what it names.
        if self.setting.transport != "auto":
            assert fused.stats()["transport"] in (self.setting.transport, "none", "torch")
        return fused

    def randn(self, *shape):
        return torch.randn(shape, generator=self._data).to(self.device)

    def mlp(self):
        layers = nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 17), nn.Tanh(), nn.Linear(17, 3)
        return nn.Sequential(*layers).to(self.device)

    def start(self, optimizer_class=torch.optim.SGD, model=None, **ddp_options):
        """A wrapped model and its optimizer. SGD shows a wrongly scaled gradient; Adam hides it."""
        model = self.mlp() if model is None else model.to(self.device)
        extra = (
            {"lr": 0.05, "momentum": 0.9} if optimizer_class is torch.optim.SGD else {"lr": 0.01}
        )
        optimizer = optimizer_class(model.parameters(), weight_decay=0.01, **extra)
        return self.wrap(model, optimizer, **ddp_options), optimizer

    def wait(self):
        """So that what a GPU has found by now is known to its host."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def notice_errors(self, model):
        """A GPU reports a disagreement at the first call after its work has run."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            coordinator_of(model).backend.native_device.check()

    def loss(self, model, **kwargs):
        inputs = self.randn(5, 8).to(next(model.parameters()).dtype)
        return (model(inputs, **kwargs).float() - 1).square().mean()

    def train(self, model, optimizer, steps, between=lambda: None, **kwargs):
        for _ in range(steps):
            optimizer.zero_grad()
            self.loss(model, **kwargs).backward()
            between()
            optimizer.step()


def weights(model):
    module = getattr(model, "module", model)
    return {name: p.detach().cpu().clone() for name, p in module.named_parameters()}


def saved_state(optimizer):
    getattr(optimizer, "consolidate_state_dict", lambda: None)()
    return optimizer.state_dict()["state"]


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_device=False)


def _both(rank, world_size, script, setting, args, options):
    expected = script(Job(rank, world_size, setting, fused=False), *args)
    actual = script(Job(rank, world_size, setting, options=options), *args)
    assert_close(actual, expected)
    return actual["weights"]


def compare(script, setting, *args, world_size=2, **options):
    """`script(job, *args)` returns a dict of tensors, with "weights" the same on every rank."""
    first, *others = run(_both, world_size, script, setting, args, options, device=setting.device)
    for other in others:
        assert_close(other, first, tolerance=0)


def _each(rank, world_size, scripts, setting, options, prepare, folder):
    """Leaves a file for each script that has passed. A failure leaves the ranks out of step."""
    prepare()
    for position, script in scripts:
        gc.collect()  # an earlier model on the same group would change the default overlap
        ours = _both(rank, world_size, script, setting, (), options)
        torch.save(ours, Path(folder, f"{position}-{rank}.part"))
        Path(folder, f"{position}-{rank}.part").rename(Path(folder, f"{position}-{rank}"))
        dist.barrier()


def _outcomes(scripts, setting, world_size, prepare, options):
    """For each script, None or its error. After a failure, the rest get new ranks."""
    outcomes, waiting = {}, list(enumerate(scripts))
    while waiting:
        with tempfile.TemporaryDirectory() as folder:
            failure = None
            try:
                arguments = waiting, setting, options, prepare, folder
                run(_each, world_size, *arguments, device=setting.device)
            except AssertionError as error:
                failure = error
            while waiting:
                position, _ = waiting.pop(0)
                files = [Path(folder, f"{position}-{rank}") for rank in range(world_size)]
                if not all(file.exists() for file in files):
                    outcomes[position] = failure
                    break
                outcomes[position] = _unequal([torch.load(f, weights_only=False) for f in files])
    return outcomes


def _unequal(results):
    try:
        for other in results[1:]:
            assert_close(other, results[0], tolerance=0)
    except AssertionError as error:
        return error
    return None


def compare_each(scripts, setting, script, world_size=2, prepare=int, **options):
    """Like `compare` for `script`, but the first call runs all of `scripts` in one set of ranks."""
    key = id(scripts), setting, world_size, prepare, repr(options)
    if key not in _known_outcomes:
        _known_outcomes[key] = scripts, _outcomes(scripts, setting, world_size, prepare, options)
    if error := _known_outcomes[key][1][scripts.index(script)]:
        raise error


def compare_all(scripts, setting, world_size=2, prepare=int, **options):
    """For scripts that are one case, such as the seeds of a random one."""
    for position, error in _outcomes(scripts, setting, world_size, prepare, options).items():
        if error:
            raise AssertionError(f"in {scripts[position]}") from error


def _fused(rank, world_size, script, setting, args, options):
    return script(Job(rank, world_size, setting, options=options), *args)


def run_fused(script, setting, *args, world_size=2, may_die=(), **options):
    """Runs `script(job, *args)` under fastdp alone, and returns each rank's result."""
    arguments = script, setting, args, options
    return run(_fused, world_size, *arguments, device=setting.device, may_die=may_die)
