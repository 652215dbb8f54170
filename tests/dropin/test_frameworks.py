"""Trainer, Accelerate and Lightning reach DDP's weights under `install`, with fused steps."""

import importlib
import importlib.util

import pytest
import torch

from tests.dropin.frameworks import compare
from tests.programs import TORCHRUN, python
from tests.twins import SETTINGS, assert_close, settings

# A last bit of difference in a weight can round to another 16-bit number.
HALF = {"tolerance": 2e-3}
PACKAGES = {"accelerate": "accelerate", "trainer": "transformers", "lightning": "lightning"}
QUICK = {
    "accelerate": [{}, {"order": "optimizer first", "scaler": True}],
    "trainer": [{"load_best_model_at_end": True}],
    "lightning": [{}, {"manual": True}],
}
WIDE = {
    "accelerate": [
        {"order": "model first"},
        {"order": "optimizer first"},
        {"scaler": True},
        {"precision": "bf16"} | HALF,
    ],
    "trainer": [
        {"calls": 2, "resumes": False},
        {"gradient_checkpointing": True},
        {"optim": "adamw_torch"},
        {"bf16": True} | HALF,
        {"load_best_model_at_end": True, "greater_is_better": True},
    ],
    "lightning": [
        {"extra": "swa", "resumes": False},
        {"extra": "ema"},
        {"fits": 2, "resumes": False},
        {"gradient_clip_algorithm": "value", "gradient_clip_val": 0.02},
        {"precision": "bf16-mixed"} | HALF,
        {"scaler": True} | HALF,
    ],
}


@pytest.fixture(params=PACKAGES)
def framework(request):
    if not importlib.util.find_spec(PACKAGES[request.param]):
        pytest.skip(f"needs {PACKAGES[request.param]}")
    return request.param


class Script:
    """Imports the framework in the ranks only, since that takes seconds."""

    def __init__(self, framework):
        self.module = f"tests.dropin.with_{framework}"

    def __call__(self, *args, **kwargs):
        return importlib.import_module(self.module).train(*args, **kwargs)


def test_weights_and_checkpoints_match_ddp(framework, tmp_path):
    compare(Script(framework), tmp_path, SETTINGS[0], *QUICK[framework])


@pytest.mark.slow
@settings(lambda setting: setting.lone_reads)
def test_more_options_on_each_transport(framework, tmp_path, setting):
    compare(Script(framework), tmp_path, setting, *QUICK[framework], *WIDE[framework])


COMMAND = """
import os, pathlib, sys, torch
from tests.dropin.with_{} import train

folder = pathlib.Path(sys.argv[1])
result = train(folder, None, "cpu")
if torch.distributed.get_rank() == 0:
    torch.save(tuple(result), folder / "outcome.pt")
"""


@pytest.mark.slow
def test_an_unchanged_script_under_the_command(framework, tmp_path):
    """Lightning starts the second rank itself."""
    (script := tmp_path / "script.py").write_text(COMMAND.format(framework))

    python(*TORCHRUN, "--nproc-per-node=2", script, tmp_path / "ddp", ACCELERATE_USE_CPU="true")
    ranks = [] if framework == "lightning" else ["--ranks", 2]
    python(
        "-m", "fastdp", "run", *ranks, "--run-dir", tmp_path / "run", script, tmp_path / "fastdp"
    )
    expected, _, _ = torch.load(tmp_path / "ddp" / "outcome.pt")
    weights, steps, stats = torch.load(tmp_path / "fastdp" / "outcome.pt")
    assert_close(weights, expected)
    assert stats["fused_steps"] == steps and not stats["shard"]
    assert "Bottleneck" in python("-m", "fastdp", "diagnose", tmp_path / "run").stdout
