"""Ctrl-Z stops the ranks with their launcher, and they continue with it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.parallel.peers.test_peers import eventually
from tests.programs import ROOT

SCRIPT = """
import os, subprocess, sys

def work(*_):
    worker = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    os.write(1, b"pids %d %d\\n" % (os.getpid(), worker.pid))
    open(sys.argv[1]).read()  # until the test closes its end

if __name__ == "__main__":
    if "RANK" in os.environ:
        work()
    else:
        import fastdp
        fastdp.spawn(work, devices=["cpu", "cpu"])
"""


def are_stopped(pids):
    states = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] for pid in pids]
    return {state == "T" for state in states}


@pytest.mark.parametrize(
    "words", [["-m", "fastdp", "run", "--ranks", "2"], []], ids=["run", "spawn"]
)
def test_ctrl_z_stops_every_process_until_the_job_is_continued(tmp_path, words):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    os.mkfifo(fifo := tmp_path / "fifo")
    with subprocess.Popen(
        [sys.executable, *words, script, fifo],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        preexec_fn=lambda: (os.setpgid(0, 0), signal.signal(signal.SIGTSTP, signal.SIG_DFL)),
    ) as launcher:
        try:
            with open(fifo, "r+b", buffering=0):
                lines = (line.split()[1:] for line in launcher.stdout if line.startswith(b"pids"))
                pids = [launcher.pid, *map(int, next(lines) + next(lines))]
                for _ in range(2):
                    os.killpg(launcher.pid, signal.SIGTSTP)  # as a terminal does
                    eventually(lambda: are_stopped(pids) == {True})
                    os.killpg(launcher.pid, signal.SIGCONT)
                    eventually(lambda: are_stopped(pids) == {False})
            assert launcher.wait(60) == 0
        except BaseException:
            os.killpg(launcher.pid, signal.SIGKILL)
            raise
