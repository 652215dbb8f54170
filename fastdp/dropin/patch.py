"""`install`: torch's DistributedDataParallel builds fastdp's wrapper.

It patches the constructor of torch's class, and not the names that lead to it. So it also reaches
names that were imported earlier and subclasses, and `isinstance` tests hold as before.
"""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from fastdp.dropin import recording, rewrapping, settings, subclasses
from fastdp.errors import InputError, UnavailableError
from fastdp.launch import torchrun
from fastdp.launch.anonymous_file import AnonymousFile
from fastdp.messages import warn
from fastdp.parallel.wrapper import DistributedDataParallel


class Installation:
    """What `install` returns. `remove()`, or the end of a `with` block, undoes it."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._earlier_variables = {name: os.getenv(name) for name in variables}
        self._earlier_constructor: Any = TorchDDP.__init__
        original = inspect.unwrap(TorchDDP.__init__)

        @functools.wraps(original)
        def constructor(wrapper: TorchDDP, *args: Any, **kwargs: Any) -> None:
            construct(original, wrapper, *args, **kwargs)

        os.environ.update(variables)
        TorchDDP.__init__ = constructor  # type: ignore[method-assign,assignment]

    def remove(self) -> None:
        """Models that are already wrapped stay as they are."""
        if self._earlier_constructor is None:
            return
        TorchDDP.__init__ = self._earlier_constructor  # type: ignore[method-assign]
        self._earlier_constructor = None
        for name, value in self._earlier_variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        recording.stop()

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def install(**options: Any) -> Installation:
    """From now on, torch's DistributedDataParallel is fastdp's, here and in child processes.

    A model that fastdp cannot take gets torch's own, and a warning with the reason.

    Args:
        options: `transport`, `shard`, `overlap`, `compress`, `bucket_cap_mb`,
            `forward_sync_buffers`, `master_weights`, `timeout` and `averaging`, as for `fuse`. They
            replace what the script passes to DDP. `run_dir` records statistics there, for
            `fastdp diagnose`.
    """
    return Installation(settings.variables_for(options))


def construct(original: Callable[..., None], wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    """Runs in place of `original`, the constructor of torch's class, on the new `wrapper`."""
    options = settings.current()
    if options is None:
        return original(wrapper, *args, **kwargs)
    _note_use()
    arguments = inspect.signature(original).bind(wrapper, *args, **kwargs).arguments
    del arguments["self"]
    if "forward_sync_buffers" in options:
        arguments.pop("broadcast_buffers", None)  # its older name
    run_dir = options.pop("run_dir", None)
    script_class: Any = type(wrapper)
    attributes = set(vars(wrapper))

    def use_torchs(wrapper: Any, added: Collection[str]) -> None:
        wrapper.__class__ = script_class
        for name in added:
            del vars(wrapper)[name]
        original(wrapper, *args, **kwargs)

    recording.stop()
    rewrapping.close_replaced(arguments["module"])
    try:
        if isinstance(arguments["module"], nn.ParameterList):
            raise InputError("it is a list of parameters, whose owner drives DDP's internals.")
        if rewrapping.hand_sharers_to_torch(arguments["module"]):
            raise InputError("it shares a parameter with another model, which now gets it too.")
        wrapper.__class__ = subclasses.on_fastdp(script_class)
        DistributedDataParallel.__init__(wrapper, **arguments | options)
    except (InputError, UnavailableError) as error:  # which every rank gets alike
        if torchrun.rank_and_size(arguments.get("process_group"))[0] == 0:
            name = type(arguments["module"]).__name__
            warn(f"This {name} gets torch's DistributedDataParallel, not fastdp's: {error}")
    else:
        added = vars(wrapper).keys() - attributes
        rewrapping.remember(wrapper, functools.partial(use_torchs, added=added))
        if run_dir:
            recording.start(wrapper, run_dir)
        return
    use_torchs(wrapper, vars(wrapper).keys() - attributes)


def _note_use() -> None:
    if file := AnonymousFile.at(os.getenv(settings.USED, "")):
        with contextlib.closing(file):
            Path(file.path).write_text("used")
