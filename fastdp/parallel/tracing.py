"""Ranges for torch.profiler, and NVTX ranges for Nsight. Unless one records, none is made."""

import contextlib
import functools
import os
from collections.abc import Iterator

import torch

from fastdp import torch_compat
from fastdp.parallel.plan import Plan

# Nsight's tools set this in the programs that they trace.
_UNDER_NSIGHT = bool(os.getenv("NVTX_INJECTION64_PATH") and torch.version.cuda)
_NOTHING = contextlib.nullcontext()


def is_recording() -> bool:
    return _UNDER_NSIGHT or torch_compat.is_profiling()


def span(name: str) -> contextlib.AbstractContextManager[None]:
    return _recorded(name) if is_recording() else _NOTHING


@contextlib.contextmanager
def _recorded(name: str) -> Iterator[None]:
    # Under emit_nvtx, torch makes the NVTX range itself.
    if torch_compat.is_profiling():
        with torch.profiler.record_function(name):
            yield
    else:
        with torch.cuda.nvtx.range(name):  # type: ignore[no-untyped-call]
            yield


class Passes:
    """The ranges of a model's forward pass, and of its buckets in the backward pass after it.

    The engine's hooks are native and know nothing of torch. So while something records, Python
    hooks go around them, and mark the one that fills each bucket and may then send it.
    """

    def __init__(self) -> None:
        self._open = contextlib.ExitStack()
        self._hooks = contextlib.ExitStack()
        self._is_tracing = False

    def begin_forward(self, plan: Plan | None, synchronises: bool) -> None:
        if self._is_tracing:
            self._open.close()  # a pass may have raised
            self._hooks.close()
        self._is_tracing = is_recording()
        if not (self._is_tracing and torch.is_grad_enabled()):
            return
        if plan and synchronises:
            self._watch_buckets(plan)
        self._open.enter_context(span("fastdp.forward"))

    def end_forward(self) -> None:
        if self._is_tracing:
            self._open.close()

    def _watch_buckets(self, plan: Plan) -> None:
        for number, bucket in enumerate(plan.layout.buckets):
            members = {index: plan.parameters[index].parameter for index in bucket.parameters}
            awaited = {index for index, parameter in members.items() if parameter.requires_grad}
            for index in awaited:
                node = torch.autograd.graph.get_gradient_edge(members[index]).node
                begin = functools.partial(_begin_bucket, self._open, number, awaited, index)
                self._hooks.enter_context(node.register_prehook(begin))
                self._hooks.enter_context(node.register_hook(functools.partial(_end, self._open)))


def _begin_bucket(
    spans: contextlib.ExitStack, number: int, awaited: set[int], index: int, _: object
) -> None:
    if awaited == {index}:
        spans.enter_context(span(f"fastdp.bucket {number}"))
    awaited.discard(index)


def _end(spans: contextlib.ExitStack, *_: object) -> None:
    spans.close()
