"""`fastdp convert_imageset`: from a list of images and labels to a database."""

import argparse
import os
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fastdp import files
from fastdp.cli import caffe_flags
from fastdp.errors import InputError
from fastdp.extras import library
from fastdp.formats import databases, dialects
from fastdp.messages import quoted, warn
from fastdp.netfile.data import images
from fastdp.netfile.data.source import in_parallel
from fastdp.netfile.data.transform import decode
from fastdp.solver.log import progress_bar

SUMMARY = "make a database of listed images, as Caffe's convert_imageset does"

_IMAGES_AT_ONCE = 256


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", metavar="ROOT/", help="the folder where the list's paths start")
    parser.add_argument("listed", metavar="LIST", type=Path, help="lines like: cats/1.jpg 3")
    parser.add_argument("database", metavar="DATABASE", type=Path, help="a folder to make")
    caffe_flags.define_backend(parser, "the kind of database (default: lmdb)")
    for side in ("height", "width"):
        parser.add_argument(
            f"--resize_{side}", metavar="N", type=int, default=0, help=f"each image's new {side}"
        )
    for name, meaning in (
        ("gray", "store one channel"),
        ("shuffle", "store the images in a random order, which is the same in every run"),
        ("check_size", "stop if the images differ in size"),
        ("encoded", "store each image compressed, in the format of its file"),
    ):
        parser.add_argument(f"--{name}", action="store_true", help=meaning)
    parser.add_argument("--encode_type", metavar="png", default="", help="compress to this format")


@dataclass
class Converter:
    root: str
    size: tuple[int, int]
    is_color: bool
    encoded: bool
    encode_type: str

    def datum(self, name: str, label: int) -> tuple[bytes, tuple[int, ...]]:
        """Also returns the image's shape."""
        # Caffe puts the two side by side, so the root may end with the start of a name.
        is_folder = os.path.isdir(self.root) and not self.root.endswith("/")
        path = Path(self.root + "/" * is_folder + name)
        data = files.read(path)
        image = decode(data, files.shown(path), self.is_color, self.size)
        message = dialects.binary()["Datum"](label=label, encoded=self.encoded)
        if not self.encoded:
            message.channels, message.height, message.width = image.shape
            message.data = image.tobytes()
            return message.SerializeToString(), image.shape
        suffix = f".{self.encode_type.lstrip('.')}" if self.encode_type else path.suffix
        # Where nothing changes, a second compression would only lose detail.
        is_same = not all(self.size) and _format(suffix) == _format(path.suffix)
        if not (is_same and len(decode(data, files.shown(path), None)) == len(image)):
            cv2 = library("cv2")
            if not cv2.haveImageWriter(suffix):
                raise InputError(f"{quoted(suffix)} is no format to write. Pass --encode_type=png.")
            data = cv2.imencode(suffix, image.transpose(1, 2, 0))[1].tobytes()
        message.data = data
        return message.SerializeToString(), image.shape


def run(
    *,
    root: str,
    listed: Path,
    database: Path,
    backend: str,
    resize_height: int,
    resize_width: int,
    gray: bool,
    shuffle: bool,
    check_size: bool,
    encoded: bool,
    encode_type: str,
) -> None:
    size = max(resize_height, 0), max(resize_width, 0)
    if any(size) and not all(size):
        raise InputError("Give both --resize_height and --resize_width, or neither.")
    if not library("cv2").haveImageWriter(f".{encode_type.lstrip('.') or 'png'}"):
        raise InputError(
            f"--encode_type takes a format like png or jpg; got {quoted(encode_type)}."
        )
    entries = images.labelled(listed)
    if shuffle:
        random.Random(0).shuffle(entries)
    converter = Converter(root, size, not gray, encoded or bool(encode_type), encode_type)
    skipped: list[str] = []

    def convert(entry: tuple[int, str, int]) -> tuple[bytes, tuple[int, ...]] | str:
        try:
            return converter.datum(*entry[1:])
        except InputError as error:
            return f"{files.shown(listed)}:{entry[0]}: {error}"

    def results() -> Iterator[tuple[bytes, tuple[int, ...]] | str]:
        with progress_bar(0, len(entries), "image") as bar:
            for first in range(0, len(entries), _IMAGES_AT_ONCE):
                part = entries[first : first + _IMAGES_AT_ONCE]
                yield from in_parallel(convert, part)
                bar.update(len(part))

    def records() -> Iterator[databases.Record]:
        first_shape = None
        for index, ((line, name, _), result) in enumerate(zip(entries, results(), strict=True)):
            if isinstance(result, str):
                skipped.append(result)
                continue
            first_shape = first_shape or result[1]
            if check_size and result[1] != first_shape:
                raise InputError(
                    f"{files.shown(listed)}:{line}: {quoted(name)} is {list(result[1])}, and the "
                    f"first image {list(first_shape)}. Pass --resize_height and --resize_width."
                )
            yield b"%08d_%s" % (index, os.fsencode(name)), result[0]
        if len(skipped) == len(entries):
            raise InputError(f"No image could be read. {skipped[0]} Is the root folder right?")

    databases.write(database, backend, records())
    for problem in skipped:
        warn(f"{problem} Like Caffe, fastdp leaves it out.")
    written = len(entries) - len(skipped)
    print(f"Wrote {written:,} of {len(entries):,} images to {files.shown(database)}.")


def _format(suffix: str) -> str:
    return suffix.lower().replace("jpeg", "jpg")
