"""DDP's communication hooks. fastdp runs torch's three stock ones itself, and never calls one."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from fastdp.errors import InputError

BUILTIN_HOOKS = {
    dist.BuiltinCommHookType.ALLREDUCE: default_hooks.allreduce_hook,
    dist.BuiltinCommHookType.FP16_COMPRESS: default_hooks.fp16_compress_hook,
}
_COMPRESSIONS: dict[Callable[..., Any], str | None] = {
    default_hooks.allreduce_hook: None,
    default_hooks.bf16_compress_hook: "bf16",
    default_hooks.fp16_compress_hook: "fp16",
}


def compression_of(hook: object, state: object, group: dist.ProcessGroup | None) -> str | None:
    """The hook as a value of fuse's `compress`. `group` is the model's."""
    name = getattr(hook, "__qualname__", None) or repr(hook)
    stock = next((known for known in _COMPRESSIONS if known is hook), None)
    if stock is None:
        raise InputError(
            f"fastdp does its own communication, and cannot run the comm hook {name}. Of torch's "
            "default_hooks it runs allreduce_hook, bf16_compress_hook and fp16_compress_hook."
        )
    if not isinstance(state, dist.ProcessGroup | None):
        raise InputError(f"the state of {name} is {state!r}. Pass None or the process group.")
    if group is not None and _members(state or dist.group.WORLD) != _members(group):
        raise InputError(
            f"{name} was given other ranks than the model's, and None stands for all ranks. Pass "
            "the model's process_group as the hook's state."
        )
    return _COMPRESSIONS[stock]


def _members(group: Any) -> set[int]:
    return set(dist.get_process_group_ranks(group))
