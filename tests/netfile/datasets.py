"""Writes small data sets in Caffe's formats. The same seed gives the same values."""

import importlib.util
import shutil

import cv2
import h5py
import lmdb
import numpy as np

from fastdp.formats import schema

CAFFE = schema.classes(schema.descriptor())
# The extra `caffe` has plyvel only where that has wheels.
HAS_LEVELDB = importlib.util.find_spec("plyvel") is not None
WINDOWS = {"inside": ("2 3 6 10", "1 1 3 2"), "edge": ("0 0 7 4", "5 2 8 13")}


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


def write_leveldb(path, images, labels):
    import plyvel

    with plyvel.DB(str(path), create_if_missing=True) as db:
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            db.put(b"%08d" % index, datum(image, int(label)))
        db.compact_range(stop=b"%08d" % 5)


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
    if HAS_LEVELDB:
        write_leveldb(folder / "leveldb", images, labels)
    write_blob(folder / "mean_9.binaryproto", 100 + 50 * random.rand(1, 3, 9, 9))
    for name, boxes in WINDOWS.items():
        lines = "# 0", "plain.png", "3 14 9", "2", f"2 0.8 {boxes[0]}", f"3 0.1 {boxes[1]}"
        (folder / f"windows_{name}.txt").write_text("\n".join(lines))
    shutil.copy(folder / "images" / "image 3.png", folder / "images" / "plain.png")
