import sys
from pathlib import Path

import pytest
import torch

from fastdp.caffe.process import settings
from tests.netfile import datasets

_NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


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


@pytest.fixture(params=["cpu-mode", pytest.param("cuda-mode", marks=_NEEDS_GPU)])
def mode(request, monkeypatch):
    """pycaffe's. Returns the device."""
    monkeypatch.setattr(settings, "on_gpu", request.param == "cuda-mode")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return settings.device()
