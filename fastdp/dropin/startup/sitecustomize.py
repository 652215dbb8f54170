"""Carries `fastdp.install` into a new Python process, which imports this file as it starts.

It imports neither torch nor fastdp, because a script may first set variables that they read, and
most processes never wrap a model. It waits until torch defines DistributedDataParallel, and gives
that class a constructor which imports fastdp when it is first called.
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

_DDP_MODULE = "torch.nn.parallel.distributed"


def _patch_on_first_use(ddp: Any) -> None:
    original = ddp.__init__

    @functools.wraps(original)
    def first_use(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            from fastdp.dropin.patch import construct
        except ImportError as error:
            warnings.warn(
                f"Using torch's DistributedDataParallel, because {sys.executable} cannot import "
                f"fastdp: {error}",
                stacklevel=2,
            )
            return original(self, *args, **kwargs)
        return construct(original, self, *args, **kwargs)

    ddp.__init__ = first_use


class _DdpFinder:
    """An import hook that calls `_patch_on_first_use` once DDP's module has run."""

    def find_spec(self, name: str, path: Any, target: object = None) -> Any:
        if name != _DDP_MODULE:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                _patch_on_first_use(module.DistributedDataParallel)

            spec.loader.exec_module = execute_and_patch
        return spec


class _CaffeFinder:
    """An import hook that answers `import caffe` with fastdp's."""

    def find_spec(self, name: str, path: Any, target: object = None) -> Any:
        loader: Any = self
        return importlib.machinery.ModuleSpec(name, loader) if name == "caffe" else None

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
    sys.meta_path.insert(0, _DdpFinder())
    if "FASTDP_AS_CAFFE" in os.environ:
        sys.meta_path.insert(0, _CaffeFinder())
    if "FASTDP_USED" in os.environ:
        atexit.register(_warn_if_unused, os.environ["FASTDP_USED"])
    _run_the_hidden_sitecustomize()
