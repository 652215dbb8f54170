"""What the wrapper has as its `reducer` and `logger` while the engine averages the gradients.

They answer the calls that DDP's own methods, Lightning and Accelerate make. Any other hands the
model over to torch's reducer, and goes to the real object.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor


def _nothing(*_: Any) -> None:
    return None


class _StandIn:
    name: str

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = weakref.proxy(wrapper)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._wrapper._hand_over(f"the script uses DDP's private {self.name}.{name}")
        return getattr(getattr(self._wrapper, self.name), name)


class ReducerStandIn(_StandIn):
    name = "reducer"
    prepare_for_forward = _nothing
    _check_reducer_finalized = _set_ddp_runtime_logging_sample_rate = _nothing

    def _rebuild_buckets(self) -> bool:
        return False

    def prepare_for_backward(self, outputs: Sequence[Tensor]) -> None:
        """Has the next backward pass average the gradients, whatever the forward pass asked for."""
        if coordinator := self._wrapper._coordinator:
            coordinator.expect_backward(outputs, synchronises=True)
        else:
            self.__getattr__("prepare_for_backward")(outputs)

    def _set_static_graph(self) -> None:
        if coordinator := self._wrapper._coordinator:
            coordinator.may_repeat_gradients = True


class LoggerStandIn(_StandIn):
    name = "logger"
    set_runtime_stats_and_log = set_error_and_log = _set_static_graph = _nothing
