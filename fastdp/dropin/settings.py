"""The options of `install`. They live in environment variables, where child processes find them."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from fastdp.dropin import vouching
from fastdp.errors import InputError
from fastdp.messages import did_you_mean
from fastdp.parallel.options import Averaging, Options, timeout_seconds

OPTIONS = "FASTDP_INSTALL"
# The address of a file that each wrap writes to, so that `fastdp run` can tell if there was none.
USED = "FASTDP_USED"
# The process that `fastdp run` starts takes this away, so that its children do not tell that too.
IS_SCRIPT = "FASTDP_IS_SCRIPT"
# The folder of one run of `fastdp compare`, whose script is seeded, measured and stopped.
COMPARE = "FASTDP_COMPARE"
# With this variable, `import caffe` gives fastdp.caffe: "always", or else if there is no other.
AS_CAFFE = "FASTDP_AS_CAFFE"

_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))
_ENGINE_OPTIONS = (
    *("transport", "shard", "overlap", "compress", "bucket_cap_mb"),
    *("forward_sync_buffers", "master_weights", "averaging"),
)


def check(options: dict[str, Any]) -> None:
    """Raises what `fuse` would raise for these values."""
    Options(**{name: options[name] for name in _ENGINE_OPTIONS if name in options})
    timeout_seconds(options.get("timeout"))


def variables_for(options: dict[str, Any]) -> dict[str, str]:
    """Checks the options. Returns the variables under which any new Python process uses them."""
    known = [*_ENGINE_OPTIONS, "timeout", "run_dir", "per_tensor"]
    for name in options.keys() - known:
        raise InputError(
            f"install() has no option {name!r}.{did_you_mean(name, known)} It takes: "
            f"{', '.join(known)}."
        )
    given = {name: value for name, value in options.items() if value is not None}
    if "per_tensor" in given:
        given["per_tensor"] = vouching.checked_names(given["per_tensor"], given.get("shard"))
        given["shard"] = "all"
    check(given)
    if "timeout" in given:
        given["timeout"] = timeout_seconds(given["timeout"])
    if "averaging" in given:
        given["averaging"] = dataclasses.asdict(given["averaging"])
    if "run_dir" in given:
        if not isinstance(given["run_dir"], str | os.PathLike):
            raise InputError(f"run_dir is {given['run_dir']!r}. Pass a folder's path.")
        given["run_dir"] = os.path.abspath(given["run_dir"])  # the script may change folder
    return {OPTIONS: json.dumps(given)} | startup_variables()


def startup_variables() -> dict[str, str]:
    """Under these, a new Python process runs our sitecustomize."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP_FOLDER, os.getenv("PYTHONPATH")]))}


def current() -> dict[str, Any] | None:
    """The options in force, or None if fastdp is not installed in DDP's place."""
    if OPTIONS not in os.environ:
        return None
    options: dict[str, Any] = json.loads(os.environ[OPTIONS])
    if "averaging" in options:
        options["averaging"] = Averaging(**options["averaging"])
    return options
