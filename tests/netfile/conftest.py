import sys
from pathlib import Path

import pytest

from tests.netfile import datasets


@pytest.fixture(scope="session")
def data_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    datasets.write_all(folder)
    return folder


@pytest.fixture
def in_data_folder(data_folder, monkeypatch):
    monkeypatch.chdir(data_folder)
    return data_folder


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """A Python layer adds to it."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parent)])
