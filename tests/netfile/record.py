"""Records real Caffe's numbers for the nets of cases.py into data/recorded.

    micromamba create -y -p caffe-env -c conda-forge caffe=1.0
    micromamba install -y -p caffe-env -c conda-forge --no-deps libopencv=4.2.0=py36_2
    python -m tests.netfile.record caffe-env/bin/python

One pycaffe script, trace.py, runs on Caffe and on fastdp. It notes the tops, the gradients, and the
change of the weights in seven solver steps. Snapshots and weights are exchanged in both directions.
Caffe's CPU build cannot run STOCHASTIC pooling or a second top of SoftmaxWithLoss, so test_graph.py
holds those to their definitions.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import fastdp.caffe as caffe
from tests.netfile import cases, datasets, trace

HERE = Path(__file__).parent
RECORDED = HERE / "data" / "recorded"


def save_weights(folder):
    """Writes the file that Caffe is to read."""
    cases.write(folder, "exchange")
    net = caffe.Net(folder / "exchange.prototxt", caffe.TRAIN)
    trace.fill_weights(net)
    net.save(folder / "fastdp.caffemodel")


def record(python, folder):
    datasets.write_all(folder)
    for case in cases.CASES:
        cases.write(folder, case)
    (folder / "fillers.prototxt").write_text(cases.FILLERS)
    save_weights(folder)
    environment = os.environ | {"GLOG_minloglevel": "2", "PYTHONPATH": ""}
    subprocess.run([python, "-B", HERE / "trace.py", folder], env=environment, check=True)
    shutil.rmtree(RECORDED, ignore_errors=True)
    RECORDED.mkdir(parents=True)
    for name, notes in json.loads((folder / "notes.json").read_text()).items():
        lines = [f'"{key}":{json.dumps(x, separators=(",", ":"))}' for key, x in notes.items()]
        (RECORDED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for file in ("fastdp.caffemodel", "caffe_iter_3.caffemodel", "caffe_iter_3.solverstate"):
        shutil.copy(folder / file, RECORDED)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(sys.argv[1], Path(scratch))
