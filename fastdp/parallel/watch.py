"""Tells, without running Python for each tensor, whether the script has changed something."""

from typing import Any

from torch import nn

from fastdp import _C, torch_compat

Containers = list[dict[Any, Any] | list[Any]]


class Contents:
    """Remembers which objects some dicts and lists hold."""

    def __init__(self, containers: Containers) -> None:
        self._containers = containers
        self._items = _C.items_in(containers)  # held, so that no new object gets an old address

    def changed(self, containers: Containers | None = None) -> bool:
        """Looks at the same containers, unless others have taken their places."""
        return not _C.has_same_items(containers or self._containers, self._items)


def watch_structure(module: nn.Module) -> Contents:
    """Changes when a submodule or a parameter is added, removed or replaced."""
    tables = map(torch_compat.parameters_and_children, module.modules())
    return Contents([table for pair in tables for table in pair])
