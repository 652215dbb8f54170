"""`fastdp compare`: checks the options, runs the script under each, and prints rank 0's result."""

import argparse
import functools
import json
import os
import shlex
import sys
from typing import Any, NoReturn

from fastdp.cli import devices, engine, script
from fastdp.cli.arguments import count
from fastdp.compare import comparison, table
from fastdp.compare.comparison import Job, Options
from fastdp.compare.runner import LEAST_STEPS
from fastdp.compare.team import Team
from fastdp.dropin import settings
from fastdp.errors import InputError
from fastdp.launch import torchrun
from fastdp.messages import printable, quoted
from fastdp.solver import signals

SUMMARY = "time an unchanged script under DDP and under fastdp, and say which options to use"

_WHAT_IT_MAY_WRITE = (
    "Each run is stopped after {} steps, and its checkpoints are discarded. The script may still "
    "make new files, append to others, write from native libraries, and log to services."
)


def define(parser: argparse.ArgumentParser) -> None:
    script.define_options(parser)
    parser.add_argument(
        "--steps", metavar="N", type=count, default=20, help="of the optimizer (default: 20)"
    )
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    parser.add_argument(
        "--try",
        metavar="FLAGS",
        dest="tries",
        action="append",
        default=[],
        help="a candidate, as in --try='--shard --compress int4'; may be repeated. The options "
        "below make one more, but --transport and --timeout hold for all.",
    )
    engine.define_options(parser, for_script=True)


def run(
    *,
    words: list[str],
    is_module: bool,
    gpus: str | None,
    ranks: int | None,
    steps: int,
    as_json: bool,
    tries: list[str],
    **flags: Any,
) -> None:
    words = script.checked(words, is_module)
    options = engine.options_of(flags)
    # These describe the cluster, and not a way to train.
    of_the_cluster = ["transport", "timeout"]
    common = {name: options.pop(name) for name in of_the_cluster if name in options}
    given = filter(None, [options, *map(_parsed, tries)])
    candidates = {_name_of(each): each for each in given}
    _check(steps, [common, *candidates.values()])
    chosen = devices.choose(gpus, ranks) if gpus or ranks else []
    os.environ.update(script.device_variables(chosen))
    command = script.command(words, is_module)
    job = Job(command, len(chosen) or None, steps, list(candidates.values()), common, _name_of)

    team = Team()
    say = functools.partial(_say, team.rank)
    say(_WHAT_IT_MAY_WRITE.format(steps))
    with signals.handled_by(_interrupt):
        result = comparison.compare(job, team, say)
    team.leave()
    if result is None:
        return
    launcher = ["torchrun", "...", "-m"] if torchrun.is_launched() else []
    where = ["--gpus", gpus] if gpus else ["--ranks", str(ranks)] if ranks else []
    where += engine.flags_of(common)
    target = ["-m"] * is_module + ["--"] * words[0].startswith("-") + words
    for row in result["runs"]:
        chosen_flags = [] if row["name"] == "fastdp" else shlex.split(row["name"])
        line = shlex.join([*launcher, "fastdp", "run", *where, *chosen_flags, *target])
        row["command"] = None if row["name"] == "ddp" else line
    print(json.dumps(result, indent=2) if as_json else table.as_text(result))


def _name_of(options: Options) -> str:
    return shlex.join(engine.flags_of(options))


class _FlagsParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"--try takes the flags of fastdp.fuse's options: {printable(message)}.")


def _parsed(text: str) -> Options:
    parser = _FlagsParser(add_help=False, allow_abbrev=False)
    engine.define_options(parser, for_script=True)
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"--try cannot read {quoted(text)}: {error}.") from None
    return engine.options_of(vars(parser.parse_args(words)))


def _check(steps: int, candidates: list[Options]) -> None:
    if steps < LEAST_STEPS:
        raise InputError(f"The first steps only warm up. Pass --steps {LEAST_STEPS} or more.")
    for options in candidates:
        settings.variables_for(options)
        averaging = options.get("averaging")
        if averaging and averaging.every > steps - comparison.warm_up_steps(steps):
            raise InputError(
                f"The timed steps must hold a whole period of --average-every {averaging.every}. "
                f"Pass --steps {2 * averaging.every + LEAST_STEPS + 1}."
            )


def _say(rank: int, text: str) -> None:
    if rank == 0:
        print(f"fastdp: {text}", file=sys.stderr, flush=True)


def _interrupt(number: int, _: object) -> None:
    """So that the script is killed, and the scratch folder removed."""
    raise KeyboardInterrupt
