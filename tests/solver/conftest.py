import pytest


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    """Snapshots go to the working directory unless they are told otherwise."""
    monkeypatch.chdir(tmp_path)
