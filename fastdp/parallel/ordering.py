"""Orders the script's own collectives against our transfers on a GPU.

Two NCCL communicators can deadlock if their kernels start in a different order on different GPUs.
So a collective waits for the transfers that are queued, and later transfers wait for it: the order
that they would have on DDP's single communicator. Only streams wait, and never the host.
"""

import atexit
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from fastdp import _C, torch_compat
from fastdp.parallel.plan import Plan

_HAS_HOOKS = hasattr(dist.ProcessGroup, "register_pre_hook")  # older versions of torch lack them


class _Sender(NamedTuple):
    engine: _C.Engine
    stream: Callable[[], int]
    is_under_way: Callable[[], bool]


_senders: weakref.WeakKeyDictionary[object, _Sender] = weakref.WeakKeyDictionary()
# The hooks stay until exit, since a model may be collected while torch is running them.
_groups: "weakref.WeakSet[Any]" = weakref.WeakSet()
_HOOK_ID = id(_groups)


def _is_ordered_by_nccl(plan: Plan) -> bool:
    return plan.backend.transport == "nccl" and os.getenv("NCCL_LAUNCH_ORDER_IMPLICIT") == "1"


def can_order(plan: Plan) -> bool:
    return _HAS_HOOKS or _is_ordered_by_nccl(plan)


def watch_collectives(groups: Iterable[dist.ProcessGroup | None]) -> None:
    """Those of these groups, where None is the default one."""
    for group in {group or dist.group.WORLD for group in groups}:
        if _HAS_HOOKS and isinstance(group, dist.ProcessGroup) and group not in _groups:
            _groups.add(group)
            group.register_pre_hook(_HOOK_ID, _before_collective)
            group.register_post_hook(_HOOK_ID, _after_collective)


def watch_transfers(owner: object, plan: Plan, is_under_way: Callable[[], bool]) -> None:
    """Those of the plan, for as long as `owner` lives. `is_under_way` must not refer to it."""
    if plan.backend.device.type == "cuda" and not _is_ordered_by_nccl(plan):
        _senders[owner] = _Sender(plan.engine, plan.backend.stream, is_under_way)


def _under_way() -> Iterator[_Sender]:
    return (sender for sender in list(_senders.values()) if sender.is_under_way())


@torch_compat.never_compiled
def _before_collective(_: Any) -> None:
    for sender in _under_way():
        sender.engine.lead(sender.stream())


@torch_compat.never_compiled
def _after_collective(_: Any) -> None:
    for sender in _under_way():
        sender.engine.follow(sender.stream())


@atexit.register
def _remove_hooks() -> None:
    """A group may outlive the interpreter."""
    for group in list(_groups):
        group.unregister_pre_hook(_HOOK_ID)
        group.unregister_post_hook(_HOOK_ID)
