import signal
import threading

import pytest

# A shell starts background jobs with Ctrl-C ignored, which all our processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def leaves_no_thread():
    """Blames the test that left one, and not whichever comes next and counts threads."""
    before = set(threading.enumerate())
    yield
    new = set(threading.enumerate()) - before
    assert not [thread for thread in new if thread.name in ("fastdp-monitor", "fastdp-prefetch")]


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    """Snapshots go to the working directory unless they are told otherwise."""
    monkeypatch.chdir(tmp_path)
