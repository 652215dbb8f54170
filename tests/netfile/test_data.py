"""The data layers: who gets which record, what is random, and what bad data says."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from fastdp import netfile
from fastdp.errors import InputError
from fastdp.netfile.batches import Batches
from tests.netfile import datasets
from tests.netfile.cases import data, layer, shape, windows

IMAGES = 'source: "images.txt" root_folder: "images/" new_height: 4 new_width: 4'
SOURCES = {
    "lmdb": lambda size: data("x label", "raw", batch=size),
    "encoded": lambda size: data("x label", "encoded", batch=size),
    "images": lambda size: layer(
        "ImageData", "", "x label", f"{IMAGES} shuffle: true rand_skip: 4 batch_size: {size}"
    ),
    "hdf5": lambda size: layer(
        "HDF5Data", "", "x label", f'source: "files.txt" shuffle: true batch_size: {size}'
    ),
}
if datasets.HAS_LEVELDB:
    SOURCES["leveldb"] = lambda size: data("x label", "leveldb", batch=size)
needs_leveldb = pytest.mark.skipif(not datasets.HAS_LEVELDB, reason="needs plyvel")


@pytest.fixture(autouse=True)
def own_data(data_folder, tmp_path, monkeypatch):
    shutil.copytree(data_folder, tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")


def batches(text, rank=0, world_size=1, phase="TRAIN"):
    Path("net.prototxt").write_text(text)
    return Batches(netfile.load("net.prototxt", phase), rank, world_size)


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_ranks_take_records_in_turn_and_can_start_anywhere(source):
    whole, parts = batches(source(6)), [batches(source(2), rank, 3) for rank in range(3)]
    for _ in range(5):
        expected = whole.next()
        for rank, part in enumerate(parts):
            torch.testing.assert_close(part.next(), {k: x[rank::3] for k, x in expected.items()})
    late = batches(source(6))
    late.used = dict(parts[0].used)
    torch.testing.assert_close(late.next(), whole.next())


@pytest.mark.parametrize(("source", "count"), [("images", 5), ("hdf5", 8)])
def test_each_epoch_has_every_record_in_a_new_order(source, count):
    stream = batches(SOURCES[source](count).replace("rand_skip: 4", ""))
    epochs = [tuple(stream.next()["x"].flatten(1).sum(1).tolist()) for _ in range(4)]
    assert len(set(epochs)) > 2 and len({frozenset(epoch) for epoch in epochs}) == 1
    assert len(set(epochs[0])) == count


def test_records_before_the_place_are_not_read():
    image = np.ones((1, 2, 2), np.uint8)
    datasets.write_records(
        Path("holes"), [datasets.datum(image, 0), b"\xff", datasets.datum(image, 2)]
    )
    stream = batches(data("x label", "holes", batch=1))
    stream.advance(2)
    assert stream.next()["label"].tolist() == [2]


def test_training_crops_anywhere_and_mirrors_half_after_taking_off_the_mean():
    image, mean = (
        np.arange(16, dtype=np.uint8).reshape(1, 4, 4) * 3,
        np.arange(16.0).reshape(1, 1, 4, 4),
    )
    datasets.write_lmdb(Path("one"), [image], [0])
    datasets.write_blob(Path("m"), mean)
    crops = batches(
        data("x", "one", 'crop_size: 3 mirror: true mean_file: "m" scale: 0.5', 400)
    ).next()["x"]
    windows = [
        torch.arange(16.0).view(1, 4, 4)[:, r : r + 3, c : c + 3] for r in (0, 1) for c in (0, 1)
    ]
    counts = [(crops == x).flatten(1).all(1).sum() for w in windows for x in (w, w.flip(2))]
    assert sum(counts) == 400 and min(counts) > 25


def test_random_dummy_data_differs_by_batch_and_rank():
    text = layer("DummyData", "", "x", f'{shape(3)} data_filler {{ type: "gaussian" }}')
    streams = [batches(text, rank, 2) for rank in (0, 1)]
    assert len({stream.next()["x"].sum().item() for stream in streams * 2}) == 4


def test_dense_images_keep_their_labels_in_place():
    label = np.arange(48, dtype=np.uint8).reshape(1, 6, 8)
    Path("a street.png").write_bytes(datasets.png(label.repeat(3, 0)))
    Path("its labels.png").write_bytes(datasets.png(label))
    Path("pairs.txt").write_text("a street.png its labels.png\n")

    def read(settings):
        section = f'dense_image_data_param {{ source: "pairs.txt" batch_size: 20 {settings} }}'
        return (
            batches(
                layer("DenseImageData", "", "x y", more=f"{section} transform_param {{ scale: 2 }}")
            )
            .next()
            .values()
        )

    images, labels = read("mirror: true crop_height: 3 crop_width: 4")
    assert images.equal(2 * labels.expand(20, 3, 3, 4)) and len(labels.unique(dim=0)) > 10
    images, labels = read("new_height: 6 new_width: 8 label_divide_factor: 2")
    assert images.shape == (20, 3, 6, 8) and (labels.numpy() == label[:, ::2, ::2]).all()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", " \r\r"),
        lambda text: text.replace("png ", "png\t").rstrip(),
        lambda text: text.replace("png ", "png   ").replace("\n", ".0\n"),
    ],
)
def test_a_list_as_people_save_it(saved):
    clean = batches(SOURCES["images"](5)).next()
    Path("images.txt").write_bytes(saved(Path("images.txt").read_text()).encode())
    torch.testing.assert_close(batches(SOURCES["images"](5)).next(), clean)


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_paths_start_in_the_working_directory_and_then_beside_the_file(source):
    expected = batches(source(2)).next()
    os.chdir("..")
    torch.testing.assert_close(Batches(netfile.load("project/net.prototxt")).next(), expected)
    datasets.write_lmdb(Path("raw"), [np.ones((1, 1, 1), np.uint8)], [0])
    shape = Batches(netfile.load("project/net.prototxt")).next()["x"].shape
    assert (shape == (2, 1, 1, 1)) == (source is SOURCES["lmdb"])


def write(name, content):
    return lambda: Path(name).write_bytes(content)


def records(*values):
    return lambda: (shutil.rmtree("raw"), datasets.write_records(Path("raw"), values))


def zero_the_tail():
    records(*[datasets.datum(np.ones((3, 20, 20), np.uint8), 1)] * 40)()
    content = Path("raw/data.mdb").read_bytes()
    Path("raw/data.mdb").write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


SMALL, LARGE = (datasets.datum(np.ones((1, n, n), np.uint8), 0) for n in (2, 3))


@pytest.mark.parametrize(
    ("source", "damage", "cause"),
    [
        ("lmdb", lambda: shutil.rmtree("raw"), '"raw" does not exist. Tried /'),
        ("lmdb", lambda: os.remove("raw/data.mdb"), "raw is no LMDB database"),
        pytest.param(
            "lmdb",
            lambda: os.rename("raw/data.mdb", "raw/CURRENT"),
            "cannot read the database .*raw: .*CURRENT",
            marks=needs_leveldb,
        ),
        ("lmdb", write("raw/data.mdb", b"x" * 9000), "cannot read the database .*raw"),
        ("lmdb", write("raw/data.mdb", b""), "cannot read the database .*raw"),
        ("lmdb", lambda: os.truncate("raw/data.mdb", 8192), "cut short"),
        ("lmdb", zero_the_tail, "its data.mdb ends in zeros"),
        pytest.param(
            "leveldb",
            lambda: os.truncate(next(Path("leveldb").glob("*.ldb")), 99),
            "cannot read the",
            marks=needs_leveldb,
        ),
        ("lmdb", records(), "raw is empty"),
        ("lmdb", records(SMALL, b"\xff\xff"), 'record "00000001" of .*raw is damaged'),
        (
            "lmdb",
            records(SMALL, LARGE),
            r'"00000001" .* is \[1, 3, 3\], and the first .* \[1, 2, 2\]',
        ),
        ("images", write("images/image 3.png", b"text"), 'images.txt:4: "image 3.png" is damaged'),
        ("images", lambda: os.remove("images/image 3.png"), "images.txt:4: .* does not exist"),
        (
            "images",
            write("images.txt", b"a.png 1\n\nb.png\n"),
            "images.txt:3: expected a line like",
        ),
        ("images", write("images.txt", b"a.png 1.5"), "images.txt:1: expected a line like"),
        ("images", write("images.txt", "a.png 1".encode("utf-16")), "saved as UTF-16"),
        ("images", write("images.txt", b"\n"), "images.txt is empty"),
        ("hdf5", lambda: os.remove("b.h5"), 'files.txt:2: "b.h5" does not exist'),
        ("hdf5", write("b.h5", b"text"), "b.h5 is damaged"),
        (
            "hdf5",
            lambda: datasets.write_hdf5("b.h5", x=np.ones((2, 2, 3))),
            'no dataset .* "label"',
        ),
        (
            "hdf5",
            lambda: datasets.write_hdf5("b.h5", x=np.ones((2, 2, 3)), label=[1]),
            "same number of rows",
        ),
    ],
)
def test_bad_data_names_the_file_the_layer_and_the_cause(source, damage, cause):
    damage()
    with pytest.raises(InputError, match=f'^net.prototxt:1: layer "x": .*{cause}'):
        batches(SOURCES[source](5)).next()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.touch, '"image 4.png" is damaged, or is not an image'),
        (lambda path: path.write_text("<html>"), '"image 4.png" is damaged, or is not an image'),
        (Path.mkdir, "Cannot read .*image 4.png: Is a directory"),
    ],
)
def test_a_listed_file_that_is_no_image_is_found_before_its_turn(damage, cause):
    Path("net.prototxt").write_text(SOURCES["images"](1).replace("shuffle: true rand_skip: 4", ""))
    net = netfile.load("net.prototxt")
    net.verify()
    os.remove("images/image 4.png")
    damage(Path("images/image 4.png"))
    with pytest.raises(InputError, match=f'^net.prototxt:1: layer "x": .*images.txt:5: {cause}'):
        net.verify()


def test_a_list_of_bare_names_gives_the_label_0():
    for name, value in ((b"a.png", 7), (b"not-utf-8-\xe9.png", 9)):
        Path(os.fsdecode(name)).write_bytes(datasets.png(np.full((3, 1, 1), value, np.uint8)))
    Path("bare.txt").write_bytes(b"a.png\nnot-utf-8-\xe9.png\n")
    with pytest.warns(UserWarning, match="bare.txt has no labels"):
        batch = batches(layer("ImageData", "", "x y", 'source: "bare.txt" batch_size: 2')).next()
        netfile.load("net.prototxt").verify()
    assert (batch["x"][:, 0, 0, 0].tolist(), batch["y"].tolist()) == ([7, 9], [0, 0])


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        ("crop_size: 7", "smaller than the crop_size of 7"),
        ('mean_file: "gains.binaryproto"', r"is \[3, 6, 7\], and the mean file is \[1, 4, 4\]"),
        ('mean_file: "images.txt"', "is not a .binaryproto file"),
        ("mean_value: [1, 2]", "one for each of 3 channels"),
    ],
)
def test_a_transform_that_does_not_fit(transform, cause):
    with pytest.raises(InputError, match=cause):
        batches(data("x", "raw", transform))


@needs_leveldb
def test_a_leveldb_is_left_as_it_is():
    def content():
        return {path.name: path.read_bytes() for path in Path("leveldb").iterdir()}

    before, stream = content(), batches(SOURCES["leveldb"](12))
    assert stream.next()["label"].tolist() == [*np.arange(11) % 4, 0]
    assert content() == before


def test_windows_are_drawn_and_mirrored_at_random():
    Path("windows_inside.txt").write_text(
        "#  0 plain.png 3 14 9 3  1 1 0 0 4 4  2 1 4 4 8 8  7 0 0 0 1 1"
    )
    batch = batches(windows("x", "inside", "", "mirror: true").replace(": 4 ", ": 200 ")).next()
    assert not batch["x_label"][:150].any() and set(batch["x_label"][150:].tolist()) == {1, 2}
    plain, mirrored = batch["x"][batch["x_label"] == 1].unique(dim=0)
    assert plain.equal(mirrored.flip(2))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("plain.png 3 14 9 1", ":1: expected # index"),
        ("# 0 plain.png 3 14 9 2\n1 1 0 0 4 4\n1 0 0 0 4", ":3: expected a window"),
        ("# 0 plain.png 3 14 9 1\n1 1 0 0 4 4", "no window of .* is background"),
        ("# 0 plain.png 3 14 9 1\n1 0 0 0 4 4", "no window of .* reaches fg_threshold"),
        ("# 0 plain.png 3 14 9 2\n0 1 0 0 4 4\n1 0 0 0 4 4", ":2: an object needs a class"),
        ("# 0 plain.png 3 14 9 2\n1 1 0 0 4 4\n1 0 20 0 24 4", ":3: the window lies outside"),
        ("# 0 absent.png 3 14 9 2\n1 1 0 0 4 4\n1 0 0 0 4 4", ":3: .*absent.png.* does not exist"),
    ],
)
def test_a_bad_window_file(text, cause):
    Path("windows_inside.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        batches(windows("x", "inside", "")).next()
