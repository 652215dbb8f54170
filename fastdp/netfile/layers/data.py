"""A data layer's place in the graph. Its tops come with each batch, from its source."""

from fastdp.netfile.data import database, hdf5, images, memory
from fastdp.netfile.data.source import Source
from fastdp.netfile.layers.base import MANY, Layer, Shape

SOURCES: dict[str, type[Source]] = {
    "Data": database.Database,
    "ImageData": images.ImageList,
    "DenseImageData": images.ImagePairs,
    "HDF5Data": hdf5.HDF5Files,
    "MemoryData": memory.Arrays,
    "DummyData": memory.Fillers,
    "Input": memory.Inputs,
}


class DataLayer(Layer):
    bottom_count, top_count = (0, 0), (1, MANY)

    def setup(self, *bottoms: Shape) -> None:
        self.source = SOURCES[self.spec.type](self.spec, self.definition, self.phase == "TRAIN")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return self.source.shapes()
