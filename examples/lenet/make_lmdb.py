"""Writes Fashion-MNIST into the two LMDB databases that lenet.prototxt reads, under ./data."""

from pathlib import Path

import lmdb
from net import read_idx

# A record is Caffe's Datum message. This is how it begins: 1 channel, 28 x 28, then 784 bytes.
HEAD, BEFORE_LABEL = b"\x08\x01\x10\x1c\x18\x1c\x22\x90\x06", b"\x28"


def write(split, folder):
    images = read_idx(f"{split}-images-idx3-ubyte").numpy()
    labels = read_idx(f"{split}-labels-idx1-ubyte").tolist()
    folder.mkdir(parents=True, exist_ok=True)
    with lmdb.open(str(folder), map_size=1 << 30) as database, database.begin(write=True) as writer:
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            writer.put(b"%08d" % index, HEAD + image.tobytes() + BEFORE_LABEL + bytes([label]))
    print(f"Wrote {len(labels)} images to {folder}")


if __name__ == "__main__":
    write("train", Path("data/fashion_train_lmdb"))
    write("t10k", Path("data/fashion_test_lmdb"))
