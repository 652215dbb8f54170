"""The Data layer: Caffe's Datum records in LMDB, as pixels, as floats or as encoded images."""

import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdp import files
from fastdp.errors import InputError
from fastdp.formats import binary
from fastdp.messages import quoted
from fastdp.netfile.blob import Array
from fastdp.netfile.data.source import Source, in_parallel, library
from fastdp.netfile.data.transform import Transform, decode

# LMDB lets a process open a database only once. By device and inode.
_open: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()


class Database(Source):
    section = "data"

    def open(self) -> None:
        path = self._lmdb_path()
        self._name = files.shown(path)
        self._lmdb = library("lmdb")
        try:
            self._environment = self._environment_at(path)
            self._count: int = self._environment.stat()["entries"]
            self._cursor = self._environment.begin().cursor()
        except self._lmdb.Error as error:
            raise self._damaged(error) from None
        if not self._count:
            raise InputError(f"the database {self._name} is empty.")
        self._at = self._count  # the record under the cursor
        self._lock = threading.Lock()
        self._transform = Transform(self)
        param = self.spec.transform_param
        self._is_color = True if param.force_color else False if param.force_gray else None

    def read(self, records: range) -> list[Tensor]:
        try:
            with self._lock:
                keys, values = zip(*map(self._fetch, records), strict=True)
        except self._lmdb.Error as error:
            raise self._damaged(error) from None

        def name(index: int) -> str:
            return f"the record {quoted(keys[index].decode(errors='replace'))} of {self._name}"

        def image(index: int) -> Array:
            datum = data[index]
            if datum is not None and datum.encoded:
                return decode(datum.data, name(index), self._is_color)
            if datum is not None:
                pixels = np.frombuffer(datum.data, np.uint8)
                pixels = pixels if pixels.size else np.array(datum.float_data, np.float32)
                shape = datum.channels, datum.height, datum.width
                if min(shape) > 0 and pixels.size == shape[0] * shape[1] * shape[2]:
                    return pixels.reshape(shape)
            raise InputError(f"{name(index)} is damaged, or is not a Datum of Caffe.")

        data, indices = [binary.parse("Datum", value) for value in values], range(len(values))
        is_encoded = data[0] is not None and data[0].encoded
        images = in_parallel(image, indices) if is_encoded else list(map(image, indices))
        labels = np.array([datum.label for datum in data], np.float32)
        return [self._transform(images, records, name), torch.from_numpy(labels)]

    def _fetch(self, record: int) -> tuple[bytes, bytes]:
        """On the way there the cursor passes only keys: no other record is read."""
        index, cursor = record % self._count, self._cursor
        moved = True
        if index < self._at:
            moved, self._at = cursor.first(), 0
        while moved and self._at < index:
            moved, self._at = cursor.next(), self._at + 1
        if not moved:
            raise self._damaged(f"it ends before record {index}")
        return cursor.item()  # type: ignore[no-any-return]

    def _lmdb_path(self) -> Path:
        """What is there decides, not `backend`, so a converted database needs no other change."""
        path = None
        try:
            path = self.path()
            if path.is_dir() and not (path / "data.mdb").is_file():
                raise InputError(f"{files.shown(path)} is no LMDB database: it has no data.mdb.")
        except InputError as error:
            if self.param.backend == "LMDB" and not (path and (path / "CURRENT").exists()):
                raise
            raise InputError(
                f"{error} fastdp does not read LevelDB. Make the database again with "
                "convert_imageset --backend=lmdb, or convert it as docs/net-files.md shows."
            ) from None
        return path

    def _environment_at(self, path: Path) -> Any:
        file = path / "data.mdb" if path.is_dir() else path
        status = file.stat()
        if (environment := _open.get((status.st_dev, status.st_ino))) is None:
            environment = self._lmdb.open(
                str(path), subdir=path.is_dir(), readonly=True, lock=False
            )
            _open[status.st_dev, status.st_ino] = environment
        # The file is mapped, so reading past its end would kill the process.
        if status.st_size < (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]:
            raise self._damaged("its data.mdb is cut short")
        return environment

    def _damaged(self, cause: object) -> InputError:
        return InputError(f"cannot read the database {self._name}: {files.shown(str(cause))}.")
