"""Carries `fastdp.install` into a new Python process, which imports this file as it starts.

It imports neither torch nor fastdp, because a script may first set variables that they read, and
most processes never wrap a model. It waits until torch defines DistributedDataParallel and
Optimizer, and gives each a method that imports fastdp when there is something for it to do.
"""

import atexit
import dis
import functools
import importlib.machinery
import importlib.util
import os
import random
import sys
import warnings
import zlib
from collections.abc import Callable
from types import FrameType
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


_PATCHES: dict[str, Callable[[Any], None]] = {
    "torch.nn.parallel.distributed": _patch_ddp,
    "torch.optim.optimizer": _patch_optimizer,
}


def _seed(torch: Any) -> None:
    """Alike in every run, and not on every rank. A script's own seeds come later, and win."""
    import multiprocessing

    import numpy

    place = os.getenv("RANK"), os.getenv("LOCAL_RANK"), multiprocessing.current_process().name
    for seed in (torch.manual_seed, numpy.random.seed):
        seed(zlib.crc32(repr(place).encode()))


def _prepare_comparison(folder: str) -> None:
    """For a run of `fastdp compare`."""

    def patch_ddp(module: Any) -> None:
        _patch_ddp(module)
        ddp = module.DistributedDataParallel
        original = ddp.__init__

        @functools.wraps(original)
        def construct(*args: Any, **kwargs: Any) -> None:
            importlib.import_module("fastdp.compare.probe").construct(original, *args, **kwargs)

        ddp.__init__ = construct

    guard = importlib.import_module("fastdp_file_guard").Guard(folder)
    guard.install()
    _PATCHES.update(guard.patches(), torch=_seed)
    _PATCHES["torch.nn.parallel.distributed"] = patch_ddp
    random.seed(os.getenv("RANK", ""))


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


class _Ending:
    """Tells an exit handler whether the script has succeeded, which Python does not."""

    def __init__(self) -> None:
        self._script: FrameType | None = None
        self._exits_with_zero = False
        original = sys.exit

        @functools.wraps(original)
        def exit(status: Any = None, /) -> Any:
            self._exits_with_zero = status in (None, 0)
            original(status)

        sys.exit = exit
        sys.setprofile(self._find_script)

    def _find_script(self, frame: FrameType, *_: object) -> None:
        if frame.f_globals.get("__name__") == "__main__":
            self._script = frame
            sys.setprofile(None)

    def is_success(self) -> bool:
        if self._script is None or hasattr(sys, "last_value"):
            return False
        last = self._script.f_code.co_code[self._script.f_lasti]
        return self._exits_with_zero or dis.opname[last].startswith("RETURN")


def _warn_if_unused(address: str, process: int, ending: _Ending) -> None:
    """`fastdp run` has left a file open, which each wrap writes to."""
    name, owner, descriptor = address.split(":")
    path = f"/proc/{owner}/fd/{descriptor}"
    try:
        is_used = name not in os.readlink(path) or os.path.getsize(path)
    except OSError:  # the script has closed it
        return
    if is_used or os.getpid() != process or not ending.is_success():
        return
    if getattr(sys.modules.get("fastdp.parallel.tally"), "kept", None):
        has_options = os.getenv("FASTDP_INSTALL", "{}") != "{}"
        warning = "The script calls fastdp itself, so it did not get these options." * has_options
    elif "fastdp.caffe" in sys.modules:
        warning = ""
    else:
        warning = "The script made no DistributedDataParallel, so fastdp was not used."
        if os.getenv("WORLD_SIZE", "1") == "1":
            warning += " Libraries make one only for several ranks: pass --ranks or --gpus."
    if warning:
        print(f"fastdp: warning: {warning}", file=sys.stderr)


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
    if "FASTDP_COMPARE" in os.environ:
        _prepare_comparison(os.environ["FASTDP_COMPARE"])
    if os.environ.pop("FASTDP_IS_SCRIPT", "") and os.getenv("RANK", "0") == "0":
        atexit.register(_warn_if_unused, os.environ["FASTDP_USED"], os.getpid(), _Ending())
    _run_the_hidden_sitecustomize()
