"""The README's code and the examples, run as their instructions say."""

import re
import runpy
import sys
from contextlib import redirect_stdout
from io import StringIO

import pytest
import torch.distributed as dist

from tests.programs import ROOT, TORCHRUN, python
from tests.ranks import run

EXAMPLES = ROOT / "examples"


def test_the_readme_script_trains_alone_and_under_torchrun(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1])
    for launcher, ranks in [((), 1), ((*TORCHRUN, "--nproc-per-node=2"), 2)]:
        losses = re.findall(r"loss (\d\.\d+)", python(*launcher, script).stdout)
        assert len(losses) == ranks and all(float(loss) < 0.05 for loss in losses)


@pytest.mark.slow
def test_the_demo():
    output = python(EXAMPLES / "digits.py").stdout
    accuracies = dict(re.findall(r"(\w+): test accuracy ([\d.]+), [\d.]+ ms per step", output))
    assert accuracies.keys() == {"fastdp", "DDP"} and float(accuracies["fastdp"]) >= 0.95


def _example(rank, world_size, name, runs):
    """Runs an example several times in the same processes, which saves importing torch for each."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_RANK", str(rank))
        patch.setenv("LOCAL_WORLD_SIZE", str(world_size))
        patch.setattr("torch.cuda.device_count", lambda: 0)
        patch.setattr(dist, "init_process_group", lambda *args, **kwargs: None)
        patch.setattr(dist, "destroy_process_group", dist.barrier)
        curves = []
        for arguments in runs:
            patch.setattr(sys, "argv", [name, *map(str, arguments)])
            with redirect_stdout(StringIO()) as output:
                runpy.run_path(str(EXAMPLES / name), run_name="__main__")
            curves.append([float(x) for x in re.findall(r"\d+\.\d+", output.getvalue())])
        return curves


def test_the_language_model_has_one_curve_under_both_engines_and_across_a_resume(tmp_path):
    common = ["--steps", 20, "--every", 5, "--checkpoint", tmp_path / "model.pt"]
    extras = [["--engine", "ddp"], [], ["--stop-at", 10], ["--resume"]]
    ddp, fused, start, rest = run(_example, 2, "language_model.py", [common + x for x in extras])[0]
    assert len(ddp) == 12 and ddp[-1] < ddp[2]
    assert fused == pytest.approx(ddp, abs=2e-4)  # they are printed to four places
    assert start + rest == fused


@pytest.mark.slow
def test_the_fine_tune_has_one_curve_under_both_engines(tmp_path):
    runs = [["--steps", 4], ["--steps", 4, "--engine", "fastdp", "--output", tmp_path]]
    ddp, fused = run(_example, 2, "fine_tune.py", runs)[0]
    assert len(ddp) == 8 and (tmp_path / "model.safetensors").exists()
    assert fused[::2] == pytest.approx(ddp[::2], abs=2e-4)
