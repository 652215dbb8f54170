"""WindowData: boxes in images, drawn at random and warped to squares, as R-CNN trains on them."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdp import files
from fastdp.errors import InputError
from fastdp.extras import library
from fastdp.formats import binary
from fastdp.messages import quoted
from fastdp.netfile.blob import Array
from fastdp.netfile.data.source import Source, in_parallel, listed_lines
from fastdp.netfile.data.transform import decode
from fastdp.netfile.definition import find

_FORM = "# index, the image's path, its channels, height and width, and its number of windows"


class Window(NamedTuple):
    line: int
    image: str
    label: int
    overlap: float
    # Left, top, right and bottom, all inside the box.
    box: tuple[int, ...]


class Windows(Source):
    """Each batch has the background's windows first, with the label 0, and then the objects'."""

    section = "window_data"

    def open(self) -> None:
        param, path = self.param, self.path()
        self._list = files.shown(path)
        self._folders = [folder.absolute() for folder in (*self.definition.folders, path.parent)]
        self._size: int = self.spec.transform_param.crop_size
        if self._size <= 2 * param.context_pad:
            raise InputError("transform_param needs a crop_size above twice the context_pad.")
        if not 0 <= param.fg_fraction <= 1:
            raise InputError(f"fg_fraction must be from 0 to 1; got {param.fg_fraction:g}.")
        self._mean = self._read_mean()
        windows = list(self._read_windows(path))
        objects = [x for x in windows if x.overlap >= param.fg_threshold]
        threshold = min(param.bg_threshold, param.fg_threshold)
        background = [x._replace(label=0) for x in windows if x.overlap < threshold]
        if wrong := next((x for x in objects if x.label < 1), None):
            raise InputError(f"{self._list}:{wrong.line}: an object needs a class of 1 or more.")
        count = int(np.float32(self.batch_size) * np.float32(param.fg_fraction))
        self._pools = [background] * (self.batch_size - count) + [objects] * count
        if not all(self._pools):
            lacking = "reaches fg_threshold" if self._pools[0] and not objects else "is background"
            raise InputError(f"no window of {self._list} {lacking}.")
        self._cache: dict[str, bytes] = {}

    def read(self, records: range) -> list[Tensor]:
        draws = self.random(0, records.start).random((len(records), 2))
        chosen = [
            pool[int(x * len(pool))] for pool, x in zip(self._pools, draws[:, 0], strict=False)
        ]
        flips = (draws[:, 1] < 0.5) & self.spec.transform_param.mirror
        batch = np.zeros((len(chosen), 3, self._size, self._size), np.float32)
        in_parallel(lambda i: self._warp(chosen[i], flips[i], batch[i]), range(len(chosen)))
        return [torch.from_numpy(batch), torch.tensor([float(x.label) for x in chosen])]

    def _read_mean(self) -> Array:
        param, size = self.spec.transform_param, self._size
        if param.mean_file and param.mean_value:
            raise InputError("transform_param takes mean_file or mean_value, not both.")
        if not param.mean_file:
            if len(param.mean_value) not in (0, 1, 3):
                raise InputError("give one mean_value, or one for each of 3 channels.")
            values = np.array(param.mean_value or [0], np.float32)
            return np.broadcast_to(values[:, None, None], (3, size, size))
        mean = binary.read_blob(self.definition.find(param.mean_file))
        start = (mean.shape[-1] - size) // 2 if mean.ndim > 2 else -1
        if start < 0 or mean.shape[-3] != 3 or mean.shape[-2] < start + size:
            raise InputError(
                f"the mean file is {list(mean.shape)}, and the crop [3, {size}, {size}]."
            )
        return mean.reshape(-1, *mean.shape[-2:])[:3, start : start + size, start : start + size]

    def _read_windows(self, path: Path) -> Iterator[Window]:
        words = [(n, word) for n, line in listed_lines(path) for word in line.split()]
        at = 0

        def take(count: int) -> list[str]:
            nonlocal at
            at += count
            return [word for _, word in words[at - count : at]]

        try:
            while at < len(words):
                line, expected = words[at][0], _FORM
                mark, _, image, *_, count = take(7)
                if mark != "#" or at > len(words):
                    raise ValueError
                for _ in range(int(count)):
                    line = words[min(at, len(words) - 1)][0]
                    expected = "a window: class, overlap, left, top, right and bottom"
                    label, overlap, left, top, right, bottom = take(6)
                    box = tuple(map(int, (left, top, right, bottom)))
                    yield Window(line, image, int(label), float(overlap), box)
        except ValueError:
            raise InputError(f"{self._list}:{line}: expected {expected}.") from None

    def _load(self, window: Window) -> Array:
        place = f"{self._list}:{window.line}"
        if (data := self._cache.get(window.image)) is None:
            try:
                data = files.read(find(self.param.root_folder + window.image, self._folders))
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            if self.param.cache_images:
                self._cache[window.image] = data
        return decode(data, f"{place}: {quoted(window.image, 200)}", True).transpose(1, 2, 0)

    def _warp(self, window: Window, flips: bool, out: Array) -> None:
        """What the context needs from beyond the image stays 0."""
        image, param = self._load(window), self.param
        left, top, right, bottom = window.box
        width, height = right - left + 1, bottom - top + 1
        reach = (max(width, height),) * 2 if param.crop_mode == "square" else (width, height)
        span = functools.partial(self._span, grows=param.context_pad or param.crop_mode == "square")
        columns, out_x = span(left, width, reach[0], image.shape[1], flips)
        rows, out_y = span(top, height, reach[1], image.shape[0], False)
        cut, size = image[rows, columns], (out_x.stop - out_x.start, out_y.stop - out_y.start)
        if not cut.size or min(*size, width, height) < 1:
            raise InputError(f"{self._list}:{window.line}: the window lies outside its image.")
        warped = library("cv2").resize(cut, size)[:, :: -1 if flips else 1].transpose(2, 0, 1)
        # Caffe takes the scale of window_data_param here, and not that of transform_param.
        out[:, out_y, out_x] = (warped - self._mean[:, out_y, out_x]) * np.float32(param.scale)

    def _span(
        self, start: int, length: int, reach: int, extent: int, flips: bool, grows: bool
    ) -> tuple[slice, slice]:
        """Along one axis: which pixels of the image go to which of the square."""
        size, first, last = np.float32(self._size), start, start + length - 1
        if grows:
            half = np.float32(reach / 2) * (size / (size - np.float32(2 * self.param.context_pad)))
            centre = np.float32(start + length / 2)
            first, last = _rounded(centre - half), _rounded(centre + half)
        scale = size / np.float32(max(last - first + 1, 1))
        before, after = max(-first, 0), max(last + 1 - extent, 0)
        inside = slice(first + before, max(last + 1 - after, 0))
        offset = _rounded(np.float32(after if flips else before) * scale)
        end = offset + _rounded(np.float32(inside.stop - inside.start) * scale)
        return inside, slice(offset, min(end, self._size))


def _rounded(value: np.floating) -> int:
    """As in C: a half goes away from zero."""
    return math.trunc(float(value) + math.copysign(0.5, value))
