"""Prefetcher: loads the next batches while the device works on this one."""

import queue
import threading
import weakref
from collections.abc import Iterable, Iterator
from multiprocessing.util import Finalize
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from fastdp.data.batches import CudaMover, Mover
from fastdp.errors import InputError, TrainingError
from fastdp.messages import warn

T = TypeVar("T")

_STOP_SECONDS = 5


class Prefetcher(Generic[T]):
    """Yields `iterable`'s batches in order, on `device`, loaded ahead by a thread.

    Each `iter()` starts a new pass and ends the one before. A pass's thread also ends when the
    loop over it does, for whatever reason. The loader's errors are raised in the consumer, after
    the batches that came before them.

    Args:
        iterable: Its batches may be tensors, dicts, lists, tuples, dataclasses and objects with a
            `to(device)`, nested at will. It must not overwrite a batch that it has yielded.
        capacity: The most batches that are loaded and not yet consumed.
    """

    def __init__(
        self, iterable: Iterable[T], device: torch.device | str | int, capacity: int = 4
    ) -> None:
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            raise InputError(
                f"iterable is a {type(iterable).__name__}. Pass something that yields batches, "
                "such as a DataLoader."
            )
        if type(capacity) is not int or capacity < 1:
            raise InputError(f"capacity is {capacity!r}. Pass a number of batches, 1 or more.")
        self.iterable = iterable
        self._capacity = capacity
        device = _resolve(device)
        self._mover = CudaMover(device) if device.type == "cuda" else Mover(device)
        self._pass: weakref.ref[_Pass[T]] | None = None

    def __len__(self) -> int:
        return len(self.iterable)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[T]:
        self.close()
        # Opened on this thread: a DataLoader draws its seed and forks its workers there.
        started: _Pass[T] = _Pass(_LoadingThread(iter(self.iterable), self._mover, self._capacity))
        self._pass = weakref.ref(started)
        return started

    @property
    def depth(self) -> int:
        """How many batches are ready."""
        current = self._pass and self._pass()
        return current.thread.ready.qsize() if current else 0

    def close(self) -> None:
        """Ends the current pass. Only a caller that holds on to its iterator needs this."""
        if current := self._pass and self._pass():
            current.stop()


def _resolve(device: torch.device | str | int) -> torch.device:
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(f"device is {device!r}. Pass 'cpu', 'cuda' or a GPU's number.") from None
    if chosen.type != "cuda":
        return chosen
    if (chosen.index or 0) >= (gpus := torch.cuda.device_count()):
        raise InputError(
            f"device is {chosen}, and torch finds {gpus} GPUs. Pass the model's device."
        )
    return torch.device("cuda", torch.cuda.current_device()) if chosen.index is None else chosen


class _End(NamedTuple):
    """The last item in the queue, with what the consumer is to raise."""

    error: BaseException


class _LoadingThread(threading.Thread):
    # A daemon, or Python would wait for it before running the finalizer that stops it.
    def __init__(self, batches: Iterator[Any], mover: Mover, capacity: int) -> None:
        super().__init__(name="fastdp-prefetch", daemon=True)
        self.mover = mover
        self.ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # One token for each batch that may still be loaded. Unlike a Semaphore's, this queue's
        # calls are safe in a finalizer and under Ctrl-C.
        self.free_slots: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(capacity):
            self.free_slots.put(None)
        self.stopped = False
        self._batches = batches

    def run(self) -> None:
        try:
            self.mover.enter_thread()
            while True:
                self.free_slots.get()
                if self.stopped:
                    break
                self.ready.put(self.mover.send(next(self._batches)))
        except BaseException as error:
            self.ready.put(_End(error))
        finally:
            del self._batches  # which ends a DataLoader's workers

    def stop(self) -> None:
        self.stopped = True
        self.free_slots.put(None)
        if threading.current_thread() is not self:  # the garbage collector may run on any
            self.join(_STOP_SECONDS)
            if self.is_alive():
                warn(
                    f"The loader has been stuck in one batch for {_STOP_SECONDS} s. Its thread "
                    "will end when that returns, and will not keep Python from exiting."
                )
        self.ready.put(_End(StopIteration()))  # for a consumer that waits on another thread


class _Pass(Iterator[T]):
    """The thread has no reference to this, so dropping it stops the thread."""

    def __init__(self, thread: _LoadingThread) -> None:
        self.thread = thread
        self._finished = False
        # Unlike atexit, this also runs when a multiprocessing child ends, and not in forks.
        self.stop = Finalize(self, thread.stop, exitpriority=20)
        thread.start()

    def __next__(self) -> T:
        if self._finished:
            raise StopIteration
        try:
            item = None if self.thread.stopped else self.thread.ready.get()
        except BaseException:  # Ctrl-C, whose traceback would keep this object alive
            self.stop()
            raise
        if self.thread.stopped:
            raise TrainingError(
                "This pass over the Prefetcher was ended by close() or by a newer pass. Use a "
                "Prefetcher for each loop that runs at the same time."
            )
        if isinstance(item, _End):
            self._finished = True
            self.stop()
            raise item.error
        self.thread.free_slots.put(None)
        batch: T = self.thread.mover.receive(item)
        return batch
