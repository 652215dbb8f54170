"""`fastdp compute_image_mean`: the mean image of a database."""

import argparse
import itertools
from pathlib import Path

import numpy as np

from fastdp import files
from fastdp.cli import caffe_flags
from fastdp.errors import InputError
from fastdp.formats import binary, databases
from fastdp.netfile.blob import Array
from fastdp.netfile.data.database import name_of, unpacked
from fastdp.solver.log import progress_bar

SUMMARY = "find a database's mean image, as Caffe's compute_image_mean does"

_RECORDS_AT_ONCE = 256


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="DATABASE", type=Path, help="an LMDB or a LevelDB")
    parser.add_argument(
        "output", metavar="MEAN", nargs="?", type=Path, help="a .binaryproto file to write"
    )
    caffe_flags.define_backend(parser, "has no effect: the database itself tells its kind")


def run(*, source: Path, output: Path | None, backend: str) -> None:
    if not source.exists():
        raise InputError(f"There is no database {files.shown(source)}.")
    database = databases.read(source)
    if output:
        files.prepare_folder(output.parent, "the name of the mean file")
    mean = _mean_of(database)
    if output:
        binary.write_image(output, mean.astype(np.float32))
    for channel, value in enumerate(mean.mean((1, 2))):
        print(f"mean_value channel [{channel}]: {value:g}")


def _mean_of(database: databases.Database) -> Array:
    remaining, count = iter(database), 0
    # In float32, as Caffe has it, the sum of a large set stops growing.
    total = np.zeros(unpacked(database, [database.fetch(0)], None)[0][0].shape, np.float64)
    with progress_bar(0, database.count, "image") as bar:
        while records := list(itertools.islice(remaining, _RECORDS_AT_ONCE)):
            for record, image in zip(records, unpacked(database, records, None)[0], strict=True):
                if image.shape != total.shape:
                    raise InputError(
                        f"{name_of(database, record)} is {list(image.shape)}, and the first "
                        f"{list(total.shape)}. Make the database with --resize_height and "
                        "--resize_width."
                    )
                total += image
            count += len(records)
            bar.update(len(records))
    return total / count
