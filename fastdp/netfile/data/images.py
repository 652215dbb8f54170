"""ImageData, and ENet's DenseImageData: image files that a text file lists."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from fastdp import files
from fastdp.errors import InputError
from fastdp.extras import library
from fastdp.messages import quoted, warn
from fastdp.netfile.blob import Array
from fastdp.netfile.data.source import Source, in_parallel, listed_lines
from fastdp.netfile.data.transform import Transform, decode
from fastdp.netfile.definition import find

Label = TypeVar("Label", int, str)


_LABELLED = re.compile(r"(.*\S)\s+([+-]?\d+)(?:\.0*)?")
# Names may have spaces, so the first ends with its extension.
_PAIRED = re.compile(r"(.+?\.[A-Za-z]\w{1,3}|\S+)\s+(.+)")


def labelled(path: Path) -> list[tuple[int, str, int]]:
    """Each line's number, image and label.

    Caffe takes a list of bare names. Among lines with labels, one without is a mistake.
    """
    lines = listed_lines(path)
    if not any(len(line.split()) > 1 for _, line in lines):
        warn(f"{files.shown(path)} has no labels, so every image gets the label 0.")
        return [(number, line, 0) for number, line in lines]
    entries = _split(path, lines, _LABELLED, "images/cat.jpg 3")
    if large := next((entry for entry in entries if not abs(float(entry[2])) < 2**31), None):
        raise InputError(f"{files.shown(path)}:{large[0]}: a label must be below 2^31.")
    return [(number, name, int(label)) for number, name, label in entries]


def _split(
    path: Path, lines: list[tuple[int, str]], form: re.Pattern[str], example: str
) -> list[tuple[int, str, str]]:
    entries = []
    for number, line in lines:
        if not (match := form.fullmatch(line)):
            raise InputError(
                f"{files.shown(path)}:{number}: expected a line like {quoted(example)}, got "
                f"{quoted(line, 200)}."
            )
        entries.append((number, match[1], match[2]))
    return entries


class _Listed(Source, Generic[Label]):
    def open(self) -> None:
        param, path = self.param, self.path()
        if bool(param.new_height) != bool(param.new_width):
            raise InputError("give both new_height and new_width, or neither.")
        self._list = files.shown(path)
        self._folders = [folder.absolute() for folder in (*self.definition.folders, path.parent)]
        self.entries: list[tuple[int, str, Label]] = self.read_list(path)
        self._skipped = int(self.random(9).integers(param.rand_skip)) if param.rand_skip else 0
        self.size: tuple[int, int] = param.new_height, param.new_width
        self.transform = Transform(self)

    def read_list(self, path: Path) -> list[tuple[int, str, Label]]:
        raise NotImplementedError

    def verify(self) -> None:
        """Reads only the first bytes of each file. Decoding all of them would take an epoch."""
        is_image = library("cv2").haveImageReader

        def check(entry: tuple[int, str, Label]) -> None:
            line, *names = entry
            for name in (name for name in names if isinstance(name, str)):
                path, _ = self.fetch(line, name, 0)
                if not is_image(os.fsencode(path)):
                    raise InputError(f"{self.named(line, name)} is damaged, or is not an image.")

        in_parallel(check, self.entries)

    def chosen(self, records: Iterable[int]) -> list[tuple[int, str, Label]]:
        count = len(self.entries)
        places = (divmod(record + self._skipped, count) for record in records)
        return [
            self.entries[self.shuffled(count, epoch)[index] if self.param.shuffle else index]
            for epoch, index in places
        ]

    def fetch(self, line: int, name: str, size: int = -1) -> tuple[Path, bytes]:
        """Where a listed file is, and up to `size` of its bytes."""
        try:
            path = find(self.param.root_folder + name, self._folders)
            return path, files.read(path, size)
        except InputError as error:
            raise InputError(f"{self._list}:{line}: {error}") from None

    def named(self, line: int, name: str) -> str:
        return f"{self._list}:{line}: {quoted(name, 200)}"

    def load(self, line: int, name: str, size: tuple[int, int], is_label: bool = False) -> Array:
        data, is_color = self.fetch(line, name)[1], self.param.is_color and not is_label
        return decode(data, self.named(line, name), is_color, size, is_label)


class ImageList(_Listed[int]):
    section = "image_data"

    def read_list(self, path: Path) -> list[tuple[int, str, int]]:
        return labelled(path)

    def read(self, records: range) -> list[Tensor]:
        entries = self.chosen(records)
        images = in_parallel(lambda entry: self.load(entry[0], entry[1], self.size), entries)
        batch = self.transform(images, records, lambda index: self.named(*entries[index][:2]))
        return [batch, torch.tensor([label for _, _, label in entries], dtype=torch.float32)]


class ImagePairs(_Listed[str]):
    section = "dense_image_data"

    def open(self) -> None:
        param, transform = self.param, self.spec.transform_param
        if transform.mirror or transform.crop_size:
            raise InputError(
                "transform_param would mirror or crop the images without their labels. Use mirror, "
                "crop_height and crop_width of dense_image_data_param."
            )
        if bool(param.crop_height) != bool(param.crop_width):
            raise InputError("give both crop_height and crop_width, or neither.")
        if param.label_divide_factor != 1 and (
            param.crop_height or not param.new_height or not param.label_divide_factor
        ):
            raise InputError(
                "label_divide_factor must be 1 or more. Above 1 it needs new_height and "
                "new_width, and no crop."
            )
        super().open()

    def read_list(self, path: Path) -> list[tuple[int, str, str]]:
        return _split(path, listed_lines(path), _PAIRED, "images/street.png labels/street.png")

    def read(self, records: range) -> list[Tensor]:
        entries = self.chosen(records)
        draws = self.random(8, records.start).random((len(entries), 3))
        images, labels = zip(
            *in_parallel(self._pair, list(zip(entries, draws, strict=True))), strict=True
        )
        batch = self.transform(images, records, lambda index: self.named(*entries[index][:2]))
        return [batch, torch.from_numpy(np.array(labels, np.float32))]

    def _pair(self, job: tuple[tuple[int, str, str], Array]) -> tuple[Array, Array]:
        ((line, image_name, label_name), draw), param = job, self.param
        factor = param.label_divide_factor
        image = self.load(line, image_name, self.size)
        label = self.load(line, label_name, (self.size[0] // factor, self.size[1] // factor), True)
        if factor == 1 and label.shape[1:] != image.shape[1:]:
            raise InputError(f"{self.named(line, label_name)} has another size than its image.")
        crop = (param.crop_height, param.crop_width)
        if all(crop):
            room = np.subtract(image.shape[1:], crop)
            if room.min() < 0:
                raise InputError(f"{self.named(line, image_name)} is smaller than the crop.")
            top, left = (draw[:2] * (room + 1)).astype(int)
            image, label = (
                x[:, top : top + crop[0], left : left + crop[1]] for x in (image, label)
            )
        step = -1 if param.mirror and draw[2] < 0.5 else 1
        return image[..., ::step], label[..., ::step]
