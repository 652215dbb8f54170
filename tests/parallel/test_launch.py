from pathlib import Path

import pytest

import fastdp
from tests.programs import python

SCRIPT = """
import os, sys, time
import fastdp

def work(rank, world_size, folder):
    open(os.path.join(folder, f"{os.getpid()}.pid"), "w").close()
    import torch.distributed as dist
    dist.barrier()
    if rank == 1:
        raise KeyError("the real cause")
    time.sleep(600)

if __name__ == "__main__":
    fastdp.spawn(work, (sys.argv[1],), devices=["cpu", "cpu"])
"""


def test_a_failing_rank_ends_the_others_and_shows_its_traceback(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = python(tmp_path / "script.py", tmp_path, check=False, TMPDIR=str(tmp_path))
    assert result.returncode != 0
    assert "rank 1 failed" in result.stderr and "KeyError: 'the real cause'" in result.stderr
    pids = [path.stem for path in tmp_path.glob("*.pid")]
    assert len(pids) == 2 and not any(Path("/proc", pid).exists() for pid in pids)
    assert not list(tmp_path.glob("fastdp-*"))


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"world_size": 0}, "world_size is 0"),
        ({"world_size": 3, "devices": ["cpu"]}, "one per rank"),
        ({"devices": [0, 99]}, "this machine has"),
        ({"devices": ["gpu"]}, "Pass a list such as"),
    ],
)
def test_bad_arguments(options, pattern):
    with pytest.raises(fastdp.FastdpError, match=pattern):
        fastdp.spawn(print, **options)
