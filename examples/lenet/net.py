"""LeNet on Fashion-MNIST, a data set by Zalando Research (MIT licence).

The four IDX files come from Debian's dataset-fashion-mnist, or from the folder in $FASHION_MNIST.
"""

import gzip
import os
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import fastdp

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
TOTAL_BATCH, TEST_BATCH = 64, 100


def read_idx(name):
    plain, packed = FOLDER / name, FOLDER / f"{name}.gz"
    if not plain.is_file() and not packed.is_file():
        raise FileNotFoundError(
            f"{packed} is missing. Run `sudo apt install dataset-fashion-mnist`, or set "
            "FASHION_MNIST to a folder with the four IDX files."
        )
    data = plain.read_bytes() if plain.is_file() else gzip.decompress(packed.read_bytes())
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return torch.tensor(np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape))


def batches(split, size):
    images = read_idx(f"{split}-images-idx3-ubyte").unsqueeze(1)
    labels = read_idx(f"{split}-labels-idx1-ubyte").long()
    return list(zip(images.split(size), labels.split(size), strict=True))


def lenet():
    # With these names, `--weights` can load a .caffemodel of Caffe's LeNet.
    layers = OrderedDict(
        conv1=nn.Conv2d(1, 20, 5),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(20, 50, 5),
        pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        ip1=nn.Linear(800, 500),
        relu1=nn.ReLU(),
        ip2=nn.Linear(500, 10),
    )
    for name in ("conv1", "conv2", "ip1", "ip2"):
        # What Caffe calls Xavier: uniform, with variance 1 / fan_in.
        nn.init.kaiming_uniform_(layers[name].weight, nonlinearity="linear")
        nn.init.zeros_(layers[name].bias)
    return nn.Sequential(layers)


def loss(model, batch):
    images, labels = batch
    scores = model(images / 256)
    accuracy = (scores.argmax(1) == labels).float().mean()
    return {"accuracy": accuracy, "loss": F.cross_entropy(scores, labels)}


def net(rank, world_size):
    # Each rank takes its rows of every training batch, and its turn of the test batches.
    rows = slice(rank, None, world_size)
    return fastdp.Net(
        model=lenet(),
        loss=loss,
        train=[(images[rows], labels[rows]) for images, labels in batches("train", TOTAL_BATCH)],
        tests=[batches("t10k", TEST_BATCH)[rank::world_size]],
        lr_mult={"*.bias": 2},
    )
