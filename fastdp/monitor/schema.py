"""What a record must hold to be read: every key that the diagnosis or the report uses.

Records are checked here, as they are read, so the code that uses them can trust them. A new use of
a key needs its entry. Other keys and other kinds are allowed, since a version may gain some.
"""

from collections.abc import Callable
from typing import Any

# The parts of a step. "other" is whatever the script does outside the rest.
PARTS = (
    *("data", "forward", "backward", "waiting", "communication", "update"),
    *("test", "snapshot", "other"),
)

# A check gets `...` for a key that is missing.
Check = Callable[[Any], bool]


def _of_type(*kinds: type) -> Check:
    return lambda value: type(value) in kinds


def _within(least: float, most: float, *kinds: type) -> Check:
    return lambda value: type(value) in (int, *kinds) and least <= value <= most


def _or_null(check: Check) -> Check:
    return lambda value: value is None or check(value)


def _optional(check: Check) -> Check:
    return lambda value: value is ... or check(value)


def _list_of(check: Check) -> Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _object(checks: dict[str, Check] | None = None, **more: Check) -> Check:
    every = (checks or {}) | more
    return lambda value: (
        isinstance(value, dict) and all(check(value.get(key, ...)) for key, check in every.items())
    )


def _are_scalars(value: Any) -> bool:
    return isinstance(value, dict) and all(
        _within(-1.7e308, 1.7e308, float)(scalar) or scalar in ("nan", "inf", "-inf")
        for scalar in value.values()
    )


# The upper bounds are far above any real value, and keep sums and dates from overflowing.
_COUNT = _within(0, 2**63)
_AMOUNT = _within(0, 1e15, float)
_READING = _optional(_or_null(_AMOUNT))
_TEXT = _of_type(str)
_TEXT_OR_NULL = _or_null(_TEXT)
_SIZE = _or_null(_COUNT)

_ENVIRONMENT = _object(
    dict.fromkeys(("host", "os", "python", "torch"), _TEXT),
    cpu=_object(name=_TEXT, cores=_COUNT, torch_threads=_COUNT, vector_path=_TEXT_OR_NULL),
    memory_bytes=_SIZE,
    shared_memory_bytes=_SIZE,
    cuda=_object(
        dict.fromkeys(("driver", "driver_cuda", "torch_cuda", "cudnn", "nccl"), _TEXT_OR_NULL)
    ),
    gpus=_list_of(
        _object(index=_COUNT, name=_TEXT_OR_NULL, memory_bytes=_SIZE, capability=_TEXT_OR_NULL)
    ),
    build=_object(
        fastdp=_TEXT_OR_NULL,
        cpu_kernels=_list_of(_TEXT),
        cuda=_TEXT_OR_NULL,
        cuda_architectures=_list_of(_TEXT),
    ),
    problems=_list_of(_TEXT),
    nvidia_smi=_optional(_TEXT_OR_NULL),
)
_OPTIMIZERS = _optional(_list_of(_object({"class": _TEXT}, fused=_of_type(bool))))

_HEAD = _object(
    version=_COUNT,
    kind=_TEXT,
    run=_TEXT,
    rank=_COUNT,
    seq=_COUNT,
    time=_within(0, 1e11, float),
    step=_COUNT,
)
_BODIES = {
    "start": _object(
        world_size=_within(1, 2**31),
        device=_TEXT,
        engine=_object(),
        optimizers=_OPTIMIZERS,
        environment=_ENVIRONMENT,
        config=_object(),
        model=_object(
            {"class": _TEXT},
            count=_COUNT,
            parameters=_list_of(_object(name=_TEXT, shape=_list_of(_COUNT))),
        ),
    ),
    "interval": _object(
        steps=_COUNT,
        seconds=_within(1e-12, 1e15, float),
        scalars=_are_scalars,
        split=_object(dict.fromkeys(PARTS, _AMOUNT)),
        least_waiting=_AMOUNT,
        samples_per_second=_READING,
        queue_depth=_READING,
        loader=_optional(_object()),
        optimizers=_OPTIMIZERS,
        gpu=_optional(
            _object(
                utilization=_READING, power_watts=_READING, launch_bound_seconds=_optional(_AMOUNT)
            )
        ),
    ),
    "test": _object(scalars=_are_scalars),
    "end": _object(status=_TEXT),
}


def is_valid(record: Any) -> bool:
    return _HEAD(record) and _BODIES.get(record["kind"], _object())(record)
