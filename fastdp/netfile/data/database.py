"""The Data layer: Caffe's Datum records, as pixels, as floats or as encoded images."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastdp.errors import InputError
from fastdp.formats import binary, databases
from fastdp.messages import quoted
from fastdp.netfile.blob import Array
from fastdp.netfile.data.source import Source, in_parallel
from fastdp.netfile.data.transform import Transform, decode


class Database(Source):
    section = "data"

    def open(self) -> None:
        self._database = databases.read(self.path())
        self._lock = threading.Lock()
        self._transform = Transform(self)
        param = self.spec.transform_param
        self._is_color = True if param.force_color else False if param.force_gray else None

    def read(self, records: range) -> list[Tensor]:
        with self._lock:
            found = [self._database.fetch(record) for record in records]
        images, labels = unpacked(self._database, found, self._is_color)
        batch = self._transform(images, records, lambda i: name_of(self._database, found[i]))
        return [batch, torch.from_numpy(labels)]


def name_of(database: databases.Database, record: databases.Record) -> str:
    return f"the record {quoted(record[0].decode(errors='replace'))} of {database.name}"


def unpacked(
    database: databases.Database, records: Sequence[databases.Record], is_color: bool | None
) -> tuple[list[Array], Array]:
    """The records' images and labels."""

    def image(index: int) -> Array:
        datum = data[index]
        if datum is not None and datum.encoded:
            return decode(datum.data, name_of(database, records[index]), is_color)
        if datum is not None:
            pixels = np.frombuffer(datum.data, np.uint8)
            pixels = pixels if pixels.size else np.array(datum.float_data, np.float32)
            shape = datum.channels, datum.height, datum.width
            if min(shape) > 0 and pixels.size == shape[0] * shape[1] * shape[2]:
                return pixels.reshape(shape)
        name = name_of(database, records[index])
        raise InputError(f"{name} is damaged, or is not a Datum of Caffe.")

    data, indices = [binary.parse("Datum", value) for _, value in records], range(len(records))
    is_encoded = data[0] is not None and data[0].encoded
    images = in_parallel(image, indices) if is_encoded else list(map(image, indices))
    return images, np.array([datum.label for datum in data], np.float32)
