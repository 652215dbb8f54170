"""One pycaffe script for real Caffe, on Python 3.6, and for fastdp: it runs a case and takes notes.

python trace.py FOLDER   runs what record.py has put there in real Caffe, and writes notes.json
"""

import glob
import json
import os
import re
import sys
import zlib

import numpy as np

STEPS = 7
_PROJECTIONS = 6
# Caffe's own additions, and the inner blobs of `learned` and `scored` in cases.py.
_UNRECORDED = re.compile(r"_split|automatic|_(in|row|score)$")


def _random(*key):
    return np.random.RandomState(zlib.crc32(repr(key).encode()))


def digest(array):
    """Its shape, and its values or a few random projections of them."""
    values = np.array(array, np.float64).ravel()
    if values.size > _PROJECTIONS:
        values = _random("digest").randn(_PROJECTIONS, values.size).dot(values) / values.size**0.5
    return [list(np.shape(array)), [float(format(value, ".6g")) for value in values]]


def fill_weights(net):
    layers = dict(zip(net._layer_names, net.layers))  # noqa: B905
    for name, blobs in net.params.items():
        for index, blob in enumerate(blobs):
            shape = blob.data.shape
            values = _random(name, index).standard_normal(shape)
            if layers[name].type == "BatchNorm":
                values = 1 + abs(values)
            elif layers[name].type not in ("Scale", "Bias", "Parameter") and len(shape) > 1:
                values = values * (shape[0] / blob.data.size) ** 0.5
            if not name.startswith("filled"):
                blob.data[...] = values


def fill_inputs(net, step):
    """An input named `label4` gets whole numbers below 4, and `positive` is what it says."""
    for name in net.inputs:
        random, blob = _random(name, step), net.blobs[name].data
        classes = re.search(r"label(\d+)", name)
        if classes:
            blob[...] = random.randint(int(classes.group(1)), size=blob.shape)
        else:
            blob[...] = random.uniform(0.1 if "positive" in name else -1.5, 1.5, blob.shape)
    if net.layers[0].type == "MemoryData" and step == 0:
        random = _random("memory")
        net.arrays = np.float32(random.randn(6, 2, 1, 3)), np.float32(random.randint(4, size=6))
        net.set_input_arrays(*net.arrays)


def trace(caffe, path):
    solver, notes = caffe.get_solver(path), {}
    net = solver.net

    def note_blobs(prefix, blobs, side):
        for name, blob in blobs.items():
            if not _UNRECORDED.search(name):
                notes[prefix + name] = digest(getattr(blob, side))

    def weights():
        return {
            name + "#" + str(i): x for name in net.params for i, x in enumerate(net.params[name])
        }

    fill_weights(net)
    fill_inputs(net, 0)
    net.forward()
    note_blobs("top ", net.blobs, "data")
    net.backward()
    note_blobs("diff ", net.blobs, "diff")
    note_blobs("gradient ", weights(), "diff")
    before = {name: blob.data.copy() for name, blob in weights().items()}
    for step in range(STEPS):
        fill_inputs(net, step + 1)
        solver.step(1)
    for name, blob in weights().items():
        notes["change " + name] = digest(blob.data - before[name])
    note_blobs("last ", {name: net.blobs[name] for name in net.outputs}, "data")
    for index, test in enumerate(solver.test_nets):
        test.share_with(net)  # Caffe does that only when it tests
        fill_inputs(test, 0)
        test.forward()
        test.forward()
        note_blobs("test " + str(index) + " ", test.blobs, "data")
    if hasattr(solver, "close"):  # only fastdp has it
        solver.close()
    return notes


def snapshot_at_3(caffe, solver_path):
    solver = caffe.get_solver(solver_path)
    fill_weights(solver.net)
    fill_inputs(solver.net, 0)
    solver.step(3)
    solver.snapshot()
    return solver


def resumed(caffe, solver_path, state):
    solver = caffe.get_solver(solver_path)
    solver.restore(state)
    fill_inputs(solver.net, 0)
    solver.step(4)
    return weights_of(solver.net)


def exchange(caffe):
    """Leaves snapshots of iteration 3, and goes on from those and the weights that fastdp saved."""
    notes = {"from_fastdp": outputs_with(caffe, "fastdp.caffemodel")}
    for name, case, suffix in (
        ("resumed", "exchange", ""),
        ("resumed_hdf5", "hdf5_snapshot", ".h5"),
    ):
        solver = snapshot_at_3(caffe, case + ".solver")
        solver.step(4)
        notes[name] = weights_of(solver.net)
        ours = "fastdp/caffe_iter_3.solverstate" + suffix
        notes[name + "_from_fastdp"] = resumed(caffe, case + ".solver", ours)
    return notes


def weights_of(net):
    return {
        name + str(i): digest(x.data) for name in net.params for i, x in enumerate(net.params[name])
    }


def outputs_with(caffe, weights):
    net = caffe.Net("exchange.prototxt", caffe.TEST, weights=weights)
    fill_inputs(net, 0)
    return {name: digest(top) for name, top in net.forward().items()}


def moments(caffe, path):
    """Of the weights that the fillers give."""
    net = caffe.Net(path, caffe.TRAIN)
    arrays = {name: blobs[0].data for name, blobs in net.params.items()}
    return {
        name: [float(format(v, ".4g")) for v in (x.mean(), x.std(), abs(x).mean(), (x != 0).mean())]
        for name, x in arrays.items()
    }


if __name__ == "__main__":
    import caffe

    os.chdir(sys.argv[1])
    notes = {path[: -len(".solver")]: trace(caffe, path) for path in glob.glob("*.solver")}
    notes["fillers"] = moments(caffe, "fillers.prototxt")
    notes.update(exchange(caffe))
    with open("notes.json", "w") as file:
        json.dump(notes, file)
