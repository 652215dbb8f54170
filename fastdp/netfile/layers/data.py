"""The layers through which data enters a net, and HDF5Output, through which it leaves."""

from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from fastdp.errors import InputError
from fastdp.netfile.data import database, hdf5, images, memory, windows
from fastdp.netfile.data.source import Source
from fastdp.netfile.layers.base import MANY, Layer, Shape

SOURCES: dict[str, type[Source]] = {
    "Data": database.Database,
    "ImageData": images.ImageList,
    "DenseImageData": images.ImagePairs,
    "WindowData": windows.Windows,
    "HDF5Data": hdf5.HDF5Files,
    "MemoryData": memory.Arrays,
    "DummyData": memory.Fillers,
    "Input": memory.Inputs,
}


class DataLayer(Layer):
    """Its tops come with each batch, from its source."""

    bottom_count, top_count = (0, 0), (1, MANY)

    def setup(self, *bottoms: Shape) -> None:
        self.source = SOURCES[self.spec.type](self.spec, self.definition, self.phase == "TRAIN")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return self.source.shapes()


class HDF5Output(Layer):
    """The first pass replaces the file, and later ones add rows. Caffe fails in the second."""

    section = "hdf5_output"
    bottom_count, top_count = (2, 2), (0, 0)

    def setup(self, *bottoms: Shape) -> None:
        if not self.param.file_name:
            raise InputError("hdf5_output_param needs a file_name.")
        if not all(bottoms) or bottoms[0][0] != bottoms[1][0]:
            raise InputError(f"its bottoms need the same number of rows; they are {bottoms}.")
        self._path = Path(self.param.file_name).expanduser().absolute()
        self._has_written = False

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return []

    def compute(self, data: Tensor, label: Tensor) -> list[Tensor]:
        rank = dist.get_rank() if dist.is_initialized() else 0
        path = self._path.with_name(f"{self._path.name}.{rank}") if rank else self._path
        arrays = {
            name: x.detach().float().cpu().numpy().reshape(*x.shape, *[1] * (4 - x.dim()))
            for name, x in (("data", data), ("label", label))
        }
        hdf5.append(path, arrays, is_first=not self._has_written)
        self._has_written = True
        return []
