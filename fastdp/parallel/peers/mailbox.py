"""Messages of JSON and tensors between any two ranks of a Gloo group. No call blocks.

Gloo's sends and receives cannot be polled, and a wait for one cannot be interrupted. But its own
thread fills a posted receive whether or not anyone waits. So the JSON travels in frames of a fixed
size whose last byte is not zero, and the receiver looks at that byte. Tensors follow their JSON,
and an empty frame follows them: a connection keeps the order, so that frame shows that they are in.
"""

import collections
import json
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp.parallel.peers.gloo_thread import is_connected

Message = dict[str, Any]

_TAG = 0
_TEXT_BYTES = 4095
_MORE, _LAST = b"\1", b"\2"
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def _frames(text: bytes) -> list[Tensor]:
    parts = [text[i : i + _TEXT_BYTES] for i in range(0, max(len(text), 1), _TEXT_BYTES)]
    frames = [*(part + _MORE for part in parts[:-1]), parts[-1].ljust(_TEXT_BYTES) + _LAST]
    return [torch.frombuffer(bytearray(frame), dtype=torch.uint8) for frame in frames]


class Mailbox:
    """The connection to one other rank, for one thread. Tensors are contiguous and on the CPU."""

    def __init__(self, gloo: Any, other: int) -> None:
        self.is_open = True
        self._gloo, self._other = gloo, other
        # Gloo reads a send's memory at a time of its choosing. So each message says how many have
        # come the other way, and a message's sends are kept until it has been counted.
        self._unconfirmed: collections.deque[list[Any]] = collections.deque()
        self._confirmed = self._received = 0
        self._reader = self._read_messages()

    def send(self, message: Message | None, tensors: Sequence[Tensor] = ()) -> None:
        """Dropped if the connection has closed."""
        forms = [(str(tensor.dtype), tensor.shape) for tensor in tensors]
        parts = _frames(json.dumps([self._received, message, forms]).encode())
        if tensors:
            parts += [*(tensor for tensor in tensors if tensor.numel()), *_frames(b"")]
        sends: list[Any] = []
        self._unconfirmed.append(sends)
        try:
            sends.extend(self._gloo.send([part], self._other, _TAG) for part in parts)
        except RuntimeError:
            self.is_open = False

    def receive(self) -> Iterator[tuple[Message, list[Tensor]]]:
        """The messages that have arrived whole."""
        try:
            while arrived := next(self._reader, None):
                yield arrived
        except RuntimeError:
            self.is_open = False

    def probe(self) -> None:
        """Updates `is_open`. Call `receive` afterwards, for what the other rank sent last."""
        self.is_open = self.is_open and is_connected(self._gloo, self._other)

    def close(self) -> None:
        """Lets go of the group. The connection closes when the last mailbox has."""
        self._reader.close()
        self._unconfirmed.clear()
        self._gloo = None

    def _read_messages(self) -> Generator[tuple[Message, list[Tensor]] | None, None, None]:
        """Yields None whenever it would have to wait."""
        while True:
            confirmed, message, forms = json.loads((yield from self._read_text()))
            tensors = yield from self._read_tensors(forms)
            self._received += 1
            while self._confirmed < confirmed and self._unconfirmed:
                self._unconfirmed.popleft()
                self._confirmed += 1
            if tensors:
                self.send(None)  # so that the sender frees them now
            if message is not None:
                yield message, tensors
            del tensors

    def _read_tensors(self, forms: list[Any]) -> Generator[None, None, list[Tensor]]:
        tensors = [torch.empty(shape, dtype=_DTYPES[name], device="cpu") for name, shape in forms]
        if tensors:
            receives = [self._gloo.recv([t], self._other, _TAG) for t in tensors if t.numel()]
            yield from self._read_text()
            for receive in receives:
                receive.wait()
        return tensors

    def _read_text(self) -> Generator[None, None, bytes]:
        text, frame = b"", bytearray()
        while not frame.endswith(_LAST):
            frame = bytearray(_TEXT_BYTES + 1)
            data = torch.frombuffer(frame, dtype=torch.uint8)
            receive = self._gloo.recv([data], self._other, _TAG)
            while not frame[-1]:
                yield None
            receive.wait()  # returns at once, and makes the other bytes visible to this thread
            text += frame[:-1]
        return text
