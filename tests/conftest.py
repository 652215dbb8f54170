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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Sends the cases that share a set of ranks, through twins.compare_each, to one worker."""
    for item in items:
        parameters = (getattr(item, "callspec", None) and item.callspec.params) or {}
        if "script" in parameters and "compare_each" in item.function.__code__.co_names:
            others = [str(value) for name, value in parameters.items() if name != "script"]
            name = "-".join([item.module.__name__, item.originalname, *others])
            item.add_marker(pytest.mark.xdist_group(name))
