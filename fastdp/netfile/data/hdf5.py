"""HDF5Data: a text file lists HDF5 files, each with a dataset for every top. HDF5Output too."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdp import files
from fastdp.errors import InputError
from fastdp.extras import library
from fastdp.messages import listed, quoted
from fastdp.netfile.blob import Array
from fastdp.netfile.data.source import Source, listed_lines
from fastdp.netfile.definition import find


class HDF5Files(Source):
    """Like Caffe, it holds one file in memory, and shuffles the files and the rows within each."""

    section = "hdf5_data"

    def open(self) -> None:
        if "transform_param" in self.spec:
            raise InputError("HDF5Data takes no transform_param.")
        source = self.path()
        folders = (*self.definition.folders, source.parent)
        self._paths: list[Path] = []
        for number, line in listed_lines(source):
            try:
                self._paths.append(find(line, folders))
            except InputError as error:
                raise InputError(f"{files.shown(source)}:{number}: {error}") from None
        shapes = []
        for path in self._paths:
            with self._datasets(path) as datasets:
                shapes.append([dataset.shape for dataset in datasets])
            rows = {shape[0] for shape in shapes[-1]}
            if len(rows) > 1 or 0 in rows:
                raise InputError(
                    f"the datasets of {files.shown(path)} need the same number of rows, and at "
                    f"least one; they have the shapes {shapes[-1]}."
                )
            if [shape[1:] for shape in shapes[-1]] != [shape[1:] for shape in shapes[0]]:
                raise InputError(
                    f"the datasets of {files.shown(path)} have the shapes {shapes[-1]}, and those "
                    f"of the first file {shapes[0]}."
                )
        self._rows = np.array([file[0][0] for file in shapes])
        self._shapes = [(self.batch_size, *shape[1:]) for shape in shapes[0]]
        self._loaded: tuple[int, list[Array]] = (-1, [])

    def shapes(self) -> list[tuple[int, ...]]:
        return self._shapes

    def read(self, records: range) -> list[Tensor]:
        parts, count, shuffles = [], len(self._paths), self.param.shuffle
        while records:
            epoch, row = divmod(records.start, int(self._rows.sum()))
            order = self.shuffled(count, epoch) if shuffles else np.arange(count)
            ends = self._rows[order].cumsum()
            place = int(ends.searchsorted(row, side="right"))
            file = int(order[place])
            size = int(self._rows[file])
            rows = np.arange(row - ends[place] + size, size, records.step)[: len(records)]
            records = records[len(rows) :]
            rows = self.shuffled(size, epoch, file)[rows] if shuffles else rows
            parts.append([array[rows] for array in self._arrays(file)])
        return [torch.from_numpy(np.concatenate(top)) for top in zip(*parts, strict=True)]

    def _arrays(self, file: int) -> list[Array]:
        if self._loaded[0] != file:
            self._loaded = (-1, [])  # frees the last file first
            with self._datasets(self._paths[file]) as datasets:
                self._loaded = file, [dataset.astype(np.float32)[()] for dataset in datasets]
        return self._loaded[1]

    @contextlib.contextmanager
    def _datasets(self, path: Path) -> Iterator[list[Any]]:
        try:
            with library("h5py").File(path, "r") as file:
                for top in self.spec.top:
                    dataset = file.get(top)
                    if not getattr(dataset, "shape", ()) or dataset.dtype.kind not in "fiub":
                        raise InputError(
                            f"{files.shown(path)} has no dataset of numbers for the top "
                            f"{quoted(top)}. It has {listed(file) or 'nothing'}."
                        )
                yield [file[top] for top in self.spec.top]
        except OSError as error:
            raise InputError(
                f"{files.shown(path)} is damaged, or is no HDF5 file: {files.shown(str(error))}."
            ) from None


def append(path: Path, arrays: Mapping[str, Array], is_first: bool) -> None:
    """Adds each array's rows to the dataset of its name."""
    try:
        with library("h5py").File(path, "w" if is_first else "a") as file:
            for name, rows in arrays.items():
                if name not in file:
                    file.create_dataset(name, data=rows, maxshape=(None, *rows.shape[1:]))
                    continue
                dataset = file[name]
                if dataset.shape[1:] != rows.shape[1:]:
                    raise InputError(
                        f"the rows of {quoted(name)} changed from the shape "
                        f"{list(dataset.shape[1:])} to {list(rows.shape[1:])}."
                    )
                dataset.resize(len(dataset) + len(rows), 0)
                dataset[len(dataset) - len(rows) :] = rows
    except OSError as error:
        raise InputError(f"cannot write {files.shown(path)}: {files.shown(str(error))}.") from None
