"""Writes small data sets in Caffe's formats. The same seed gives the same values."""

import cv2
import h5py
import lmdb
import numpy as np

from fastdp.formats import schema

CAFFE = schema.classes(schema.descriptor())


def datum(image, label, encoded=False):
    """`image` is (channels, height, width)."""
    Datum = CAFFE["Datum"]
    if encoded:
        return Datum(data=png(image), label=label, encoded=True).SerializeToString()
    shape = dict(zip(("channels", "height", "width"), image.shape, strict=True))
    values = {"data": image.tobytes()} if image.dtype == np.uint8 else {"float_data": image.ravel()}
    return Datum(**shape, **values, label=label).SerializeToString()


def png(image):
    return cv2.imencode(".png", image.transpose(1, 2, 0))[1].tobytes()


def write_records(path, records):
    path.mkdir(parents=True)
    with lmdb.open(str(path), map_size=1 << 30, sync=False) as db, db.begin(write=True) as writer:
        for index, record in enumerate(records):
            writer.put(b"%08d" % index, record)


def write_lmdb(path, images, labels, encoded=False):
    write_records(path, (datum(x, int(y), encoded) for x, y in zip(images, labels, strict=True)))


def write_blob(path, array):
    sides = dict(zip(("num", "channels", "height", "width"), array.shape, strict=True))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(CAFFE["BlobProto"](**sides, data=array.ravel()).SerializeToString())


def write_hdf5(path, **datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)


def write_all(folder):
    """What the recorded nets read."""
    random = np.random.RandomState(0)
    images, labels = random.randint(256, size=(11, 3, 6, 7), dtype=np.uint8), np.arange(11) % 4
    write_lmdb(folder / "raw", images, labels)
    write_lmdb(folder / "encoded", images, labels, encoded=True)
    write_lmdb(folder / "gray", images[:, :1], labels, encoded=True)
    write_lmdb(folder / "floats", random.randn(5, 4, 1, 1).astype(np.float32), labels[:5])
    write_lmdb(folder / "square", images[..., :6], labels)
    write_blob(folder / "mean.binaryproto", 100 + 50 * random.rand(1, 3, 6, 7))
    write_blob(folder / "gains.binaryproto", random.rand(1, 1, 4, 4))
    (folder / "images").mkdir()
    for index in range(5):
        image = random.randint(256, size=(3, 5 + 3 * index, 12 - index), dtype=np.uint8)
        (folder / "images" / f"image {index}.png").write_bytes(png(image))
    (folder / "images.txt").write_text("".join(f"image {i}.png {i % 4}\n" for i in range(5)))
    for name, rows in (("a.h5", 5), ("b.h5", 3)):
        x, y = random.randn(rows, 2, 3), random.randint(4, size=rows)
        write_hdf5(folder / name, x=x, label=y, target=random.randn(rows, 2).astype(np.float32))
    (folder / "files.txt").write_text("a.h5\nb.h5\n")
