"""Chooses an optimizer's update."""

from typing import Any

from torch.optim import Optimizer

from fastdp import torch_compat
from fastdp.parallel.update.base import Update, parameters_of, update_of
from fastdp.parallel.update.fused import Devices, FusedUpdate
from fastdp.parallel.update.masters import MASTER, NARROW_DTYPES
from fastdp.parallel.update.own import OwnUpdate
from fastdp.parallel.update.rules import rule_for


def is_local(update: Update) -> bool:
    return type(update) in (FusedUpdate, OwnUpdate)


def remove_local_update(optimizer: Optimizer) -> bool:
    """Makes way for another. Returns whether it asked for masters."""
    update = update_of(optimizer)
    if update:
        update.remove()
    return bool(update and update.master_weights)


def adopt_locally(optimizer: Optimizer, master_weights: bool, devices: Devices | None) -> Update:
    """It keeps an update that another model has given it, if that does more than a local one."""
    if (update := update_of(optimizer)) and not is_local(update):
        return update
    master_weights |= remove_local_update(optimizer)
    if rule := rule_for(optimizer):
        return FusedUpdate(optimizer, rule, master_weights, devices)
    return OwnUpdate(optimizer, master_weights)


def keep_masters(optimizer: Optimizer, state_dict: Any) -> None:
    """Before it loads this: adopts it if torch would round masters, and then ignore them."""
    if update_of(optimizer) or not torch_compat.has_step_hooks(optimizer):
        return
    is_narrow = any(parameter.dtype in NARROW_DTYPES for parameter in parameters_of(optimizer))
    entries = state_dict.get("state", {}).values()
    if is_narrow and any(isinstance(entry, dict) and MASTER in entry for entry in entries):
        adopt_locally(optimizer, master_weights=False, devices=None)
