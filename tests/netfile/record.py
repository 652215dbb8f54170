"""Records real Caffe's numbers for the nets of cases.py into data/recorded.

    micromamba create -y -p caffe-env -c conda-forge caffe=1.0
    micromamba install -y -p caffe-env -c conda-forge --no-deps libopencv=4.2.0=py36_2
    python -m tests.netfile.record caffe-env/bin/python

One pycaffe script, trace.py, runs on Caffe and on fastdp. It notes the tops, the gradients, and the
change of the weights in seven solver steps. Snapshots and weights are exchanged in both directions.
The scripts of tests/caffe/scripts.py and Caffe's tools for databases are recorded too.
Caffe's CPU build cannot run STOCHASTIC pooling or a second top of SoftmaxWithLoss, so test_graph.py
holds those to their definitions.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import fastdp.caffe as caffe
from fastdp.formats import databases
from fastdp.netfile.data.database import unpacked
from tests.netfile import cases, datasets, trace

HERE = Path(__file__).parent
RECORDED = HERE / "data" / "recorded"
CONVERSIONS = (
    "",
    "-resize_height=5 -resize_width=4 -check_size",
    "--gray --resize_height 3 --resize_width 6 -backend=leveldb",
    "-encoded -noshuffle",
    "-encoded=true -encode_type=png -gray=false -resize_height=4 -resize_width=4",
)


def save_weights(folder):
    """Writes the file that Caffe is to read."""
    cases.write(folder, "exchange")
    net = caffe.Net(folder / "exchange.prototxt", caffe.TRAIN)
    trace.fill_weights(net)
    net.save(folder / "fastdp.caffemodel")


def save_snapshots(folder):
    """Writes those from which Caffe is to go on. They name their weights by a relative path."""
    (folder / "fastdp").mkdir()
    for case in ("exchange", "hdf5_snapshot"):
        text = cases.write(folder, case).read_text().replace('"caffe"', '"fastdp/caffe"')
        (folder / "ours.txt").write_text(text)
        trace.snapshot_at_3(caffe, "ours.txt").close()


def converted(program):
    """Runs Caffe's two tools, or fastdp's, and returns a checksum of all that they wrote."""
    notes = {}
    for index, options in enumerate(CONVERSIONS):
        name, backend = f"converted_{index}", [x for x in options.split() if "backend" in x]
        program("convert_imageset", *options.split(), "images/", "images.txt", name)
        database = databases.read(Path(name))
        images, labels = unpacked(database, records := list(database), None)
        notes[options] = [
            [key.decode(), float(label), list(image.shape), zlib.crc32(image.tobytes())]
            for (key, _), label, image in zip(records, labels, images, strict=True)
        ]
        if "resize" in options:
            program("compute_image_mean", *backend, name, f"{name}.binaryproto")
            notes[f"mean {options}"] = zlib.crc32(Path(f"{name}.binaryproto").read_bytes())
    return notes


def record(python, folder):
    datasets.write_all(folder)
    for case in cases.CASES:
        cases.write(folder, case)
    (folder / "fillers.prototxt").write_text(cases.FILLERS)
    os.chdir(folder)
    save_weights(folder)
    save_snapshots(folder)
    environment = os.environ | {"GLOG_minloglevel": "2", "PYTHONPATH": ""}
    subprocess.run([python, "-B", HERE / "trace.py", folder], env=environment, check=True)
    environment["PYTHONPATH"] = os.pathsep.join(map(str, (HERE, HERE.parents[1])))
    scripts = [python, "-B", "-m", "tests.caffe.scripts", "scripts.json"]
    subprocess.run(scripts, env=environment, check=True)
    results = json.loads(Path("notes.json").read_text())
    results["scripts"] = json.loads(Path("scripts.json").read_text())
    results["converted"] = converted(
        lambda name, *words: subprocess.run([python.with_name(name), *words], check=True)
    )
    shutil.rmtree(RECORDED, ignore_errors=True)
    RECORDED.mkdir(parents=True)
    for name, notes in results.items():
        lines = [f'"{key}":{json.dumps(x, separators=(",", ":"))}' for key, x in notes.items()]
        (RECORDED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for file in ("fastdp.caffemodel", *folder.glob("caffe_iter_3.*")):
        shutil.copy(folder / file, RECORDED)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(sys.argv[1]).absolute(), Path(scratch))
