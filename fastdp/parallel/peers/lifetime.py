"""Keeps objects from being destroyed where their destructors would hang."""

import ctypes
import os
import weakref

_spared: "weakref.WeakSet[object]" = weakref.WeakSet()


def keep_forever(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def spare_in_forks(value: object) -> None:
    """Never destroys `value` in a forked child.

    The destructors of Gloo groups and stores wait for threads that a forked child does not have.
    """
    _spared.add(value)


def _keep_spared() -> None:
    for value in _spared:
        keep_forever(value)


os.register_at_fork(after_in_child=_keep_spared)
