"""Carries `fastdp.install` into a new Python process, which imports this file as it starts.

It imports neither torch nor fastdp, because a script may first set variables that they read, and
most processes never wrap a model. It waits until torch defines DistributedDataParallel and
Optimizer, and gives each a method that imports fastdp when there is something for it to do.
"""

import atexit
import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import sys
import warnings
from typing import Any


def _import_fastdp(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        warnings.warn(
            f"Using torch's DistributedDataParallel, because {sys.executable} cannot import "
            f"fastdp: {error}",
            stacklevel=4,
        )
        return None


def _patch_ddp(module: Any) -> None:
    ddp, name = module.DistributedDataParallel, "_ddp_init_helper"
    original = getattr(ddp, name)

    @functools.wraps(original)
    def make_reducer(self: Any, *args: Any) -> Any:
        patch = _import_fastdp("fastdp.dropin.patch")
        return patch.make_reducer(self, original, *args) if patch else original(self, *args)

    setattr(ddp, name, make_reducer)


def _patch_optimizer(module: Any) -> None:
    """A script may load a checkpoint with fp32 masters before it wraps its model."""
    original = module.Optimizer.load_state_dict

    @functools.wraps(original)
    def load_state_dict(self: Any, state_dict: Any) -> Any:
        entries = state_dict.get("state", {}).values()
        has_masters = any(isinstance(entry, dict) and "master" in entry for entry in entries)
        if has_masters and (adoption := _import_fastdp("fastdp.parallel.update.adoption")):
            adoption.keep_masters(self, state_dict)
        return original(self, state_dict)

    module.Optimizer.load_state_dict = load_state_dict


_PATCHES = {"torch.nn.parallel.distributed": _patch_ddp, "torch.optim.optimizer": _patch_optimizer}


class _TorchFinder:
    """An import hook that patches each of those modules once it has run."""

    def find_spec(self, name: str, path: Any, target: object = None) -> Any:
        if name not in _PATCHES:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                _PATCHES[name](module)

            spec.loader.exec_module = execute_and_patch
        return spec


class _CaffeFinder:
    """An import hook that answers `import caffe` with fastdp's."""

    def __init__(self, always: bool) -> None:
        self._always = always

    def find_spec(self, name: str, path: Any, target: object = None) -> Any:
        if name != "caffe" or importlib.util.find_spec("fastdp") is None:
            return None
        others = (f.find_spec(name, path) for f in sys.meta_path if f is not self)
        # A folder of that name with no __init__.py, such as a checkout of Caffe, is no package.
        if not self._always and any(spec and spec.origin for spec in others):
            return None
        loader: Any = self
        return importlib.machinery.ModuleSpec(name, loader)

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        sys.modules["caffe"] = importlib.import_module("fastdp.caffe")


def _warn_if_unused(address: str) -> None:
    """`fastdp run` has left a file open in this process, which each wrap writes to."""
    name, owner, descriptor = address.split(":")
    path = f"/proc/self/fd/{descriptor}"
    with contextlib.suppress(OSError):
        is_ours = owner == str(os.getpid()) and name in os.readlink(path)
        is_used = os.path.getsize(path) or "fastdp.caffe" in sys.modules
        if is_ours and not is_used and not hasattr(sys, "last_value"):
            print(
                "fastdp: warning: The script made no DistributedDataParallel, so fastdp was not "
                "used. Libraries make one only for several ranks: pass --ranks or --gpus.",
                file=sys.stderr,
            )


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize")) and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _TorchFinder())
    if "FASTDP_AS_CAFFE" in os.environ:
        sys.meta_path.insert(0, _CaffeFinder(os.environ["FASTDP_AS_CAFFE"] == "always"))
    if "FASTDP_USED" in os.environ:
        atexit.register(_warn_if_unused, os.environ["FASTDP_USED"])
    _run_the_hidden_sitecustomize()
