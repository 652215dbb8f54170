"""pycaffe scripts that run in real Caffe, on Python 3.6, and in fastdp. Each returns its results.

tests/netfile/record.py runs them in Caffe.
"""

import json
import sys

import numpy as np

from tests.netfile import trace
from tests.netfile.cases import classifier, dense, inputs, layer

SCRIPTS = {}
NET = [
    inputs(x=(4, 3), label4=(4,)),
    dense("x", "h", 6),
    layer("TanH", "h", "bent"),
    layer("Slice", "bent", "left right"),
    layer("Eltwise", "left right", "product", "operation: PROD"),
    classifier("product", "label4"),
]
RULE = 'base_lr: 0.1 momentum: 0.9 weight_decay: 0.01 lr_policy: "fixed"'


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def write(name, text):
    with open(name, "w") as file:
        file.write(text)
    return name


def solver_of(make, net=NET, more=""):
    write("script.prototxt", "\n".join(net))
    solver = make(write("script_solver.txt", f'net: "script.prototxt" {RULE} {more}'))
    trace.fill_weights(solver.net)
    trace.fill_inputs(solver.net, 0)
    return solver


def at_layer(net, event, name, action):
    getattr(net, event)(lambda index: action() if net._layer_names[index] == name else None)


def scaling(blob, side, factor):
    def scale():
        getattr(blob, side)[...] *= factor

    return scale


def trained(solver, steps=3):
    solver.step(steps)
    return trace.weights_of(solver.net)


@script
def a_class_gives_the_type(caffe):
    return trained(solver_of(caffe.AdamSolver))


@script
def two_solvers_share_weights(caffe):
    first, second = solver_of(caffe.get_solver), solver_of(caffe.NesterovSolver)
    second.step(1)
    second.net.share_with(first.net)
    for solver in (second, first, second):
        solver.step(2)
    theirs = {f"first {name}": x for name, x in trace.weights_of(first.net).items()}
    return dict(trace.weights_of(second.net), **theirs)


@script
def a_solver_trains_a_nets_weights(caffe):
    solver, net = solver_of(caffe.get_solver), caffe.Net("script.prototxt", caffe.TEST)
    net.params["h"][0].data[...] = np.arange(18).reshape(6, 3) / 9 - 1
    net.params["product_scores"][0].data[...] = np.eye(4, 3)
    solver.net.share_with(net)
    solver.step(3)
    return trace.weights_of(net)


@script
def arrays_are_kept_across_steps(caffe):
    solver = solver_of(caffe.get_solver)
    weights, x = solver.net.params["h"][0].data, solver.net.blobs["x"].data
    row = solver.net.params["product_scores"][0].data[1]
    for step in range(3):
        solver.step(1)
        weights[step] *= 0.5
        row += 0.25
        x[step] = -x[step]
    return dict(trained(solver, 2), kept=trace.digest(weights), row=trace.digest(row))


@script
def callbacks_write_weights_and_their_diffs(caffe):
    solver = solver_of(caffe.get_solver)
    params = solver.net.params
    kept = params["h"][0].diff

    def start():
        params["h"][0].data[0] *= 0.9
        params["h"][1].diff[...] = 0.3

    def ready():
        kept[:, 1] = 0
        params["product_scores"][0].diff[...] *= 2

    solver.add_callback(start, ready)
    return trained(solver)


@script
def a_callback_prunes_the_gradient(caffe):
    solver = solver_of(caffe.get_solver, more="iter_size: 2")
    solver.add_callback(lambda: None, scaling(solver.net.params["h"][0], "diff", np.eye(6, 3)))
    return trained(solver)


@script
def layer_callbacks_write_blobs(caffe):
    solver = solver_of(caffe.get_solver, more="iter_size: 2")
    net, blobs = solver.net, solver.net.blobs
    at_layer(net, "before_forward", "x", scaling(blobs["x"], "data", -0.9))
    at_layer(net, "after_forward", "left", scaling(blobs["left"], "data", 3))
    at_layer(net, "before_forward", "product_scores", scaling(blobs["product"], "data", 2))
    at_layer(net, "before_backward", "bent", scaling(blobs["bent"], "diff", -1))
    at_layer(net, "after_backward", "product", scaling(blobs["right"], "diff", 0))
    at_layer(net, "after_backward", "x", scaling(net.params["product_scores"][1], "diff", 4))
    return dict(trained(solver), bent=trace.digest(blobs["bent"].data))


@script
def a_loss_weight_is_its_tops_diff(caffe):
    solver = solver_of(caffe.get_solver, more="iter_size: 2")
    solver.step(1)
    shown = trace.digest(solver.net.blobs["h"].diff)
    solver.net.blobs["product_loss"].diff[...] *= 0.25
    return dict(trained(solver), shown=shown)


@script
def a_script_supplies_the_outputs_diff(caffe):
    solver = solver_of(caffe.get_solver, ["force_backward: true", *NET[:3]])
    solver.net.blobs["bent"].diff[...] = np.arange(6) / 10
    return trained(solver)


@script
def backward_sees_what_was_written_since_forward(caffe):
    net = solver_of(caffe.get_solver).net
    net.forward()
    net.blobs["product"].data[...] += 1
    net.blobs["bent"].data[...] *= 0.5
    net.params["product_scores"][0].data[...] *= 2
    net.backward()
    return {name: trace.digest(blobs[0].diff) for name, blobs in net.params.items()}


@script
def a_script_fills_a_python_layers_top_and_weight(caffe):
    given = layer("Python", "", "x", 'module: "python_layers" layer: "Given"')
    gain = layer("Python", "x", "y", 'module: "python_layers" layer: "Gain"')
    solver = solver_of(
        caffe.get_solver, [given, gain, inputs(label4=(3,)), classifier("y", "label4")]
    )
    solver.net.blobs["x"].data[...] = np.arange(6).reshape(3, 2)
    own = solver.net.layers[1].blobs[0]
    own.data[...] = [2, -1]
    return dict(trained(solver), own=trace.digest(own.data))


@script
def all_items_go_forward_and_backward(caffe):
    net = solver_of(caffe.get_solver, ["force_backward: true", inputs(x=(4, 3)), *NET[1:3]]).net
    random = np.random.RandomState(0)
    tops, diffs = net.forward_backward_all(x=random.randn(6, 3), bent=random.randn(6, 6))
    return {"top": trace.digest(tops["bent"]), "diff": trace.digest(diffs["x"])}


@script
def images_are_loaded_resized_and_cropped(caffe):
    io = caffe.io
    image, planes = io.load_image("images/image 2.png"), np.random.RandomState(0).rand(6, 5, 4)
    transformer = io.Transformer({"data": (1, 3, 6, 5)})
    transformer.set_transpose("data", (2, 0, 1))
    transformer.set_channel_swap("data", (2, 1, 0))
    transformer.set_raw_scale("data", 255)
    transformer.set_mean("data", np.array([100, 110, 120]))
    transformer.set_input_scale("data", 0.5)
    prepared = transformer.preprocess("data", image)
    results = {
        "image": image,
        "gray": io.load_image("images/image 2.png", color=False),
        "larger": io.resize_image(image, (14, 17)),
        "smaller": io.resize_image(image, (4, 5)),
        "planes": io.resize_image(planes, (9, 7)),
        "crops": io.oversample([image, image[::-1]], (4, 5)),
        "prepared": prepared,
        "undone": transformer.deprocess("data", prepared[None]),
    }
    return {name: trace.digest(x) for name, x in results.items()}


@script
def arrays_become_messages_and_return(caffe):
    io, array = caffe.io, np.arange(24).reshape(2, 3, 4)
    messages = {
        "bytes": io.array_to_datum(array.astype(np.uint8), 7),
        "floats": io.array_to_datum(array / 4),
        "blob": io.array_to_blobproto(array, -array),
    }
    vector = io.arraylist_to_blobprotovector_str([array, array[0]])
    with open("mean.binaryproto", "rb") as file:
        mean = caffe.proto.caffe_pb2.BlobProto.FromString(file.read())
    results = {name: list(x.SerializeToString()) for name, x in messages.items()}
    results.update(
        vector=list(vector),
        second=io.blobprotovector_str_to_arraylist(vector)[1],
        from_bytes=io.datum_to_array(messages["bytes"]),
        from_floats=io.datum_to_array(messages["floats"]),
        diff=io.blobproto_to_array(messages["blob"], return_diff=True),
        mean=io.blobproto_to_array(mean),
    )
    return {name: trace.digest(x) for name, x in results.items()}


@script
def a_classifier_scores_images(caffe):
    net = solver_of(caffe.get_solver, [inputs(x=(2, 3, 4, 5)), dense("x", "y", 4)]).net
    net.save("script.caffemodel")
    classifier = caffe.Classifier(
        "script.prototxt", "script.caffemodel", (7, 8), np.array([1, 2, 3]), 0.1, 255, (2, 1, 0)
    )
    images = [caffe.io.load_image(f"images/image {index}.png") for index in range(3)]
    return {"scores": trace.digest(classifier.predict(images, oversample=False))}


def specified_nets(caffe):
    """The text of nets that NetSpec and coord_map write."""
    from caffe.coord_map import crop

    L, P, n = caffe.layers, caffe.params, caffe.NetSpec()
    n.data, n.label = L.Data(
        source="raw", backend=P.Data.LMDB, ntop=2, transform_param={"mean_value": [1, 2, 3]}
    )
    n.conv = L.Convolution(
        n.data, kernel_size=3, pad=20, dilation=2, num_output=2, weight_filler={"type": "xavier"},
        param=[{"lr_mult": 1}, {"lr_mult": 2, "decay_mult": 0}],
    )  # fmt: skip
    n.relu = L.ReLU(n.conv, in_place=True)
    n["pool/1"] = L.Pooling(L.Dropout(n.relu), pool=P.Pooling.MAX, kernel_size=2, stride=2)
    deeper = L.Pooling(n["pool/1"], kernel_size=3, stride=2, pad=1, name="named")
    up = L.Deconvolution(deeper, convolution_param={"kernel_size": 4, "stride": 2, "pad": 1})
    skip = L.Convolution(n["pool/1"], kernel_size=2, pad=2)
    n.skip = crop(skip, up)
    n.sum = L.Eltwise(up, n.skip, coeff=[1, -1])
    n.up = L.Deconvolution(n.sum, convolution_param={"kernel_size": [4, 6], "stride": 2})
    n.score = crop(n.up, n.data)
    n.loss = L.SoftmaxWithLoss(
        n.score, n.label, loss_weight=0.5, loss_param={"normalize": False},
        include={"phase": caffe.TRAIN},
    )  # fmt: skip
    n.quiet = L.Silence(n.label, ntop=0)
    return [str(net) for net in (n.to_proto(), caffe.to_proto(skip, up), deeper.to_proto())]


if __name__ == "__main__":
    import caffe

    notes = {name: run(caffe) for name, run in SCRIPTS.items()}
    with open(sys.argv[1], "w") as file:
        json.dump(
            dict(notes, specified=specified_nets(caffe), types=list(caffe.layer_type_list())), file
        )
