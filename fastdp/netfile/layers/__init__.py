"""Every type of layer, by its name in a net file."""

from fastdp.errors import InputError
from fastdp.formats import spelling
from fastdp.formats.block import Block
from fastdp.messages import quoted, warn
from fastdp.netfile.definition import Definition
from fastdp.netfile.layers import (
    convolution,
    data,
    dense,
    detection,
    elementwise,
    enet,
    forks,
    losses,
    normalization,
    pooling,
    python_layer,
    recurrent,
    registered,
    shapes,
)
from fastdp.netfile.layers.base import Layer

_TYPES = {
    convolution: "Convolution Deconvolution Im2col",
    data: "HDF5Output",
    dense: "InnerProduct Embed Scale Bias Parameter",
    detection: "ROIPooling SmoothL1Loss",
    elementwise: "ReLU PReLU ELU Sigmoid TanH BNLL AbsVal Exp Log Power Threshold Softmax Dropout "
    "Eltwise Swish Clip",
    enet: "BN Upsample",
    forks: "Axpy ConvolutionDepthwise Interp Normalize Permute ShuffleChannel",
    losses: "SoftmaxWithLoss SigmoidCrossEntropyLoss MultinomialLogisticLoss InfogainLoss "
    "EuclideanLoss HingeLoss ContrastiveLoss Accuracy",
    normalization: "BatchNorm LRN MVN",
    pooling: "Pooling SPP",
    python_layer: "Python",
    recurrent: "LSTM LSTMUnit RNN",
    shapes: "Concat Slice Split Silence Flatten Reshape Crop Tile Reduction ArgMax BatchReindex "
    "Filter",
}
BUILT_IN: dict[str, type[Layer]] = {
    name: getattr(module, name) for module, names in _TYPES.items() for name in names.split()
} | dict.fromkeys(data.SOURCES, data.DataLayer)

_registered: dict[str, registered.Factory] = {}


def register_layer(layer_type: str, factory: registered.Factory) -> None:
    """Makes net files in this process use a torch module for a type of layer, built in or not.

    `factory(settings, shapes)` returns the module. It gets the layer's fields as a dict, with its
    "phase", and the shapes of its bottoms. The module takes the bottoms, and returns a top or a
    tuple of them. Without bottoms it is a data layer, and each call returns the next batch.
    """
    if not callable(factory):
        raise InputError(f"factory must be a function that returns a module; got {factory!r}.")
    _registered[layer_type] = factory


def registered_types() -> list[str]:
    return list(_registered)


def make(spec: Block, definition: Definition) -> Layer:
    if spec.type in _registered:
        return registered.Registered(spec, definition, _registered[spec.type])
    if not spec.type:
        raise InputError('it has no type. Add one, such as type: "ReLU".')
    if spec.type not in BUILT_IN:
        raise InputError(
            f"fastdp has no layer of the type {quoted(spec.type)}."
            f"{spelling.correction(spec.type, [*BUILT_IN, *_registered])} To supply a torch "
            "module for it, call fastdp.netfile.register_layer in your script, or in a file that "
            "you name with --layers."
        )
    script = spec.python_param
    if spec.type == "Python" and (script.module, script.layer) == enet.SpatialDropout.stands_for:
        try:
            python_layer.find_class(script, definition.folders)
        except InputError:
            warn("ENet's spatial_dropout.py cannot be imported. Using fastdp's own in its place.")
            return enet.SpatialDropout(spec, definition)
    return (forks.namesake(spec) or BUILT_IN[spec.type])(spec, definition)
