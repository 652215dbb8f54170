"""`spawn`: however a job ends, it says why and leaves nothing behind."""

import itertools
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fastdp
from fastdp.launch.functions import join_local_group
from tests.programs import ROOT
from tests.ranks import run

SCRIPT = """
import os, signal, sys
import torch, fastdp

def work(rank, world_size, transport, fault):
    net = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(net.parameters())
    model = fastdp.fuse(net, optimizer, transport=transport)
    for step in range(10**9):
        model(torch.ones(4)).sum().backward()
        if step == 3:
            os.write(1, b"pid %d " % os.getpid() + os.linesep.encode())
        if step == 5 and rank == 1 and fault == "raises":
            raise KeyError("the real cause")
        if step == 5 and rank == 1 and fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.step()

if __name__ == "__main__":
    fastdp.spawn(work, sys.argv[1:], devices=["cpu", "cpu"])
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def listening_addresses(pid):
    sockets = {os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir() if link.exists()}
    rows = [
        line.split()
        for table in Path("/proc/net").glob("tcp*")
        for line in table.read_text().splitlines()[1:]
    ]
    return {
        row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    }


@pytest.mark.parametrize(
    ("transport", "fault", "message"),
    [
        ("gloo", "raises", "KeyError: 'the real cause'"),
        ("peer", "dies", "rank 1 was killed by SIGKILL"),
        pytest.param("gloo", "ctrl-c", "KeyboardInterrupt", marks=pytest.mark.slow),
        pytest.param("peer", "launcher killed", "", marks=pytest.mark.slow),
        ("peer", "all killed", ""),
    ],
)
def test_how_a_job_ends(tmp_path, transport, fault, message):
    (tmp_path / "script.py").write_text(SCRIPT)
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    variables = {
        "PYTHONPATH": str(ROOT),
        "TMPDIR": str(scratch),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path),
    }
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py", transport, fault],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as launcher:
        try:
            # Gloo prints there too in torch 2.9.
            found = filter(None, (re.search(r"pid (\d+)", line) for line in launcher.stdout))
            pids = [int(match[1]) for match in itertools.islice(found, 2)]
            assert len(pids) == 2
            if fault == "launcher killed":
                assert not listening_addresses(launcher.pid)
                assert listening_addresses(pids[0]) == {"0100007F"}  # loopback
                launcher.kill()
            elif fault in ("ctrl-c", "all killed"):
                os.killpg(launcher.pid, signal.SIGINT if fault == "ctrl-c" else signal.SIGKILL)
            errors = launcher.communicate(timeout=60)[1]  # which ends when all have closed stderr
        except BaseException:
            os.killpg(launcher.pid, signal.SIGKILL)
            raise
    assert launcher.returncode != 0 and message in errors and "has exited" not in errors
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    made_by_torch_2_9 = {file.parent for file in scratch.glob("*/_remote_module_*.py")}
    assert set(scratch.iterdir()) == made_by_torch_2_9
    assert not list(Path("/dev/shm").glob("*fastdp*"))


def join_beside_a_slow_rank(rank, world_size, folder):
    dist.destroy_process_group()
    connect = dist.init_process_group

    def connect_slowly(*args, **kwargs):
        connect(*args, **kwargs)
        time.sleep(0.5 * rank)
        (folder / f"connected {rank}").touch()

    dist.init_process_group = connect_slowly
    store = dist.FileStore(str(folder / "store"), world_size)
    join_local_group(store, rank, world_size, torch.device("cpu"))
    return len(list(folder.glob("connected *")))


def test_no_rank_starts_its_work_before_all_have_connected(tmp_path):
    assert run(join_beside_a_slow_rank, 2, tmp_path) == [2, 2]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"world_size": 0}, "world_size is 0"),
        ({"world_size": 3, "devices": ["cpu"]}, "one per rank"),
        ({"devices": [0, 99]}, "only the numbers of this machine's GPUs"),
        ({"devices": ["gpu"]}, "Pass a list such as"),
    ],
)
def test_bad_arguments(options, pattern):
    with pytest.raises(fastdp.FastdpError, match=pattern):
        fastdp.spawn(print, **options)
