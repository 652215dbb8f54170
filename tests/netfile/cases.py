"""Small nets that cover every layer and parameter. record.py runs them in real Caffe, on Python 3.6."""

# ruff: noqa: E501 (a layer reads best on one line)
from typing import NamedTuple

SGD = "base_lr: 0.01 momentum: 0.9 weight_decay: 0.01"
_SECTIONS = {
    "Convolution": "convolution", "Deconvolution": "convolution", "Im2col": "convolution",
    "InnerProduct": "inner_product", "BatchNorm": "batch_norm", "SoftmaxWithLoss": "loss",
    "SigmoidCrossEntropyLoss": "loss", "HingeLoss": "hinge_loss", "InfogainLoss": "infogain_loss",
    "ContrastiveLoss": "contrastive_loss", "ImageData": "image_data", "HDF5Data": "hdf5_data",
    "MemoryData": "memory_data", "DummyData": "dummy_data", "LSTM": "recurrent", "RNN": "recurrent",
    "WindowData": "window_data", "HDF5Output": "hdf5_output", "ROIPooling": "roi_pooling",
    "SmoothL1Loss": "smooth_l1_loss", "Normalize": "norm", "ShuffleChannel": "shuffle_channel",
    "ConvolutionDepthwise": "convolution",
}  # fmt: skip


class Case(NamedTuple):
    layers: list
    solver: str = SGD
    # How the solver file names its nets. {net} is the net's text, and {file} the file with it.
    nets: str = 'net: "{file}" test_iter: 1'


def layer(kind, bottoms, tops, settings="", more="", name=None):
    """It is named after its first top, unless it works in place."""
    bottoms, tops = bottoms.split(), tops.split()
    name = name or (tops[0] if tops and tops[:1] != bottoms[:1] else f"{bottoms[0]}/{kind}")
    blobs = [f'bottom: "{x}"' for x in bottoms] + [f'top: "{x}"' for x in tops]
    section = f"{_SECTIONS.get(kind, kind.lower())}_param {{ {settings} }}" if settings else ""
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(blobs)} {section} {more} }}'


def shape(*sizes):
    return "shape { " + " ".join(f"dim: {size}" for size in sizes) + " }"


def inputs(**shapes):
    return layer("Input", "", " ".join(shapes), " ".join(shape(*x) for x in shapes.values()))


def learned(top, *sizes):
    """A blob with a weight for each of its values, so that every gradient shows."""
    return "\n".join(
        [inputs(**{f"{top}_in": sizes}), layer("Scale", f"{top}_in", top, "axis: 0 num_axes: -1")]
    )


def dense(bottom, top, outputs, more=""):
    return layer("InnerProduct", bottom, top, f"num_output: {outputs}", more)


def scored(tops):
    """A loss whose gradient differs from value to value."""
    return "\n".join(
        line
        for top in tops.split()
        for line in (
            layer("Reshape", top, f"{top}_row", shape(1, -1)),
            dense(f"{top}_row", f"{top}_score", 1, "param { lr_mult: 0 } param { lr_mult: 0 }"),
            layer(
                "Reduction", f"{top}_score", f"{top}_loss", "operation: SUMSQ", "loss_weight: 0.1"
            ),
        )
    )


def each(kind, bottoms, *settings, stem=None):
    """One scored layer of the kind for each of the settings."""
    tops = [f"{stem or kind.lower()}{index}" for index in range(len(settings))]
    layers = [layer(kind, bottoms, tops[index], x) for index, x in enumerate(settings)]
    return "\n".join([*layers, scored(" ".join(tops))])


def chain(top, *steps):
    """A convolution of x, and then layers that work in place on it."""
    made = [layer("Convolution", "x", top, "num_output: 3 kernel_size: 1")]
    for index, step in enumerate(steps):
        kind, _, settings = step.partition(" ")
        made.append(layer(kind, top, top, settings, name=f"{top}/{index}"))
    return "\n".join([*made, scored(top)])


def overwritten(kind, settings="", bottom="x"):
    """Its top is then scaled in place."""
    top = f"{kind}_top"
    return "\n".join(
        [
            layer(kind, bottom, top, settings),
            layer("Scale", top, top, "bias_term: true"),
            scored(top),
        ]
    )


def losses(kind, bottoms, *settings, more="", stem=None):
    return "\n".join(
        layer(kind, bottoms, f"{stem or kind}{i}", x, more) for i, x in enumerate(settings)
    )


def classifier(bottom="x", label="label"):
    return "\n".join([
        dense(bottom, f"{bottom}_scores", 4),
        layer("SoftmaxWithLoss", f"{bottom}_scores {label}", f"{bottom}_loss"),
    ])  # fmt: skip


def data(tops, source, transform="", batch=3, more=""):
    settings = f'source: "{source}" batch_size: {batch} backend: LMDB'
    return layer("Data", "", tops, settings, f"transform_param {{ {transform} }} {more}")


def python(bottoms, tops, kind, more="", settings=""):
    return layer(
        "Python", bottoms, tops, f'module: "python_layers" layer: "{kind}" {settings}', more
    )


def first_form(kind, bottoms, tops, settings=""):
    blobs = [f'bottom: "{x}"' for x in bottoms.split()] + [f'top: "{x}"' for x in tops.split()]
    name = f"{tops.split()[0]}_{kind}"
    return f'layers {{ layer {{ name: "{name}" type: "{kind}" {settings} }} {" ".join(blobs)} }}'


def windows(top, box, settings, transform=""):
    """The file has one window of each kind, so nothing is left to chance."""
    settings = f'source: "windows_{box}.txt" root_folder: "images/" batch_size: 4 {settings}'
    more = f"transform_param {{ crop_size: 5 {transform} }}"
    return layer("WindowData", "", f"{top} {top}_label", settings, more)


TRAIN, TEST = "include { phase: TRAIN }", "include { phase: TEST }"
_NORMALIZATIONS = [
    "", "ignore_label: 1", "normalize: false", "normalize: true ignore_label: 0",
    *(f"normalization: {mode} ignore_label: 1" for mode in ("FULL", "VALID", "BATCH_SIZE", "NONE")),
    "normalize: false normalization: FULL",
]  # fmt: skip
_WINDOWS = [
    "kernel_size: 2 stride: 2", "kernel_size: 3 stride: 2", "kernel_size: 3 stride: 2 pad: 1",
    "kernel_size: 3 pad: 2 stride: 2", "kernel_size: 2 stride: 2 pad: 1", "global_pooling: true",
    "kernel_h: 2 kernel_w: 4 stride_h: 1 stride_w: 3 pad_h: 0 pad_w: 3", "kernel_size: 7 stride: 3",
    "kernel_size: 2 stride: 4 pad: 1", "kernel_size: 3",
]  # fmt: skip
_SMALL_NET = [
    inputs(x=(4, 2, 5, 5), label4=(4,)),
    layer("Convolution", "x", "conv", "num_output: 3 kernel_size: 3", "param { lr_mult: 0.5 } param { lr_mult: 2 decay_mult: 0 }"),
    layer("BatchNorm", "conv", "conv"),
    layer("Scale", "conv", "conv", "bias_term: true"),
    layer("PReLU", "conv", "conv"),
    dense("conv", "frozen", 5, "param { lr_mult: 0 } param { decay_mult: 3 }"),
    classifier("frozen", "label4"),
]  # fmt: skip
_STAGED_NET = [
    inputs(x=(3, 4), label4=(3,)),
    dense("x", "h", 5),
    layer("TanH", "h", "h", more='include { stage: "a" stage: "b" }'),
    layer("Sigmoid", "h", "s", more="include { min_level: 1 max_level: 2 }", name="low"),
    layer("AbsVal", "h", "s", more="include { max_level: 0 } include { min_level: 3 }", name="high"),
    layer("Power", "s", "t", "scale: 2", 'exclude { not_stage: "b" }', name="with b"),
    layer("Power", "s", "t", "shift: 1", 'exclude { stage: "b" }', name="without b"),
    layer("Softmax", "t", "chances", more="exclude { phase: TRAIN }"),
    classifier("t", "label4"),
]  # fmt: skip

# fmt: off
CASES = {
    "convolution": Case([
        learned("x", 2, 4, 5, 6), learned("y", 2, 4, 5, 6),
        each("Convolution", "x",
             "num_output: 2 kernel_size: 3", "num_output: 4 kernel_size: 2 group: 2 stride: 2 pad: 1",
             "num_output: 2 kernel_h: 1 kernel_w: 3 stride_h: 2 stride_w: 1 pad_h: 0 pad_w: 2",
             "num_output: 2 kernel_size: 2 kernel_size: 3 dilation: 2 pad: 1 pad: 0 bias_term: false",
             "num_output: 4 kernel_size: 3 group: 4 force_nd_im2col: true engine: CAFFE",
             "num_output: 2 kernel_size: 2 axis: 2", "num_output: 2 kernel_size: 2 axis: 0"),
        each("Deconvolution", "x",
             "num_output: 2 kernel_size: 4 stride: 2 pad: 1", "num_output: 6 kernel_size: 2 group: 2",
             "num_output: 1 kernel_h: 2 kernel_w: 3 dilation: 2 bias_term: false",
             "num_output: 2 kernel_size: 2 stride: 3 axis: -2"),
        each("Im2col", "x", "kernel_size: 2 stride: 2 pad: 1", "kernel_h: 1 kernel_w: 2 dilation: 2"),
        layer("Convolution", "x y", "both_x both_y", "num_output: 2 kernel_size: 3"),
        scored("both_x both_y"),
        *(layer("Deconvolution", "y", f"filled{size}", f'num_output: 4 group: 4 kernel_size: {size} '
                'bias_term: false weight_filler { type: "bilinear" }', "param { lr_mult: 0 }")
          for size in (2, 3, 4, 5)),
        scored("filled2 filled3 filled4 filled5"),
    ]),
    # Shapes that have crashed torch in channels-last layout.
    "strides": Case([
        learned("x", 4, 2, 20, 20), learned("column", 4, 2, 20, 1),
        layer("Convolution", "x", "plain", "num_output: 2 kernel_size: 1"),
        each("Convolution", "plain", "num_output: 1 kernel_size: 1 stride: 2"),
        each("Convolution", "column", "num_output: 2 kernel_size: 1 stride: 2 pad: 1 dilation: 2", stem="thin"),
    ]),
    # Caffe takes these, and torch's operators do not.
    "beyond_torch": Case([
        learned("x", 2, 3, 4, 4), learned("rows", 4, 3),
        each("Convolution", "x", "num_output: 2 kernel_size: 5 stride: 2",
             "num_output: 2 kernel_h: 2 kernel_w: 4 dilation: 2 pad: 1 stride: 3"),
        each("Im2col", "x", "kernel_size: 5 stride: 2"),
        each("Convolution", "rows", "num_output: 2 kernel_size: 1", "num_output: 6 group: 3 bias_term: false",
             stem="of_rows"),
        each("Convolution", "x", "num_output: 2 kernel_size: 3 pad: 1 axis: -1", stem="of_last"),
        each("Deconvolution", "rows", "num_output: 2 kernel_size: 1"),
        each("BatchNorm", "x", "eps: 0", "eps: 0 use_global_stats: true"),
    ]),
    "volumes": Case([
        learned("x", 2, 2, 3, 4, 3),
        each("Convolution", "x", "num_output: 2 kernel_size: 2 pad: 1 stride: 1 stride: 2 stride: 1",
             "num_output: 2 kernel_size: 2 axis: 2"),
        each("Deconvolution", "x", "num_output: 2 kernel_size: 2 stride: 2"),
        each("BatchNorm", "x", ""),
    ]),
    "dense": Case([
        learned("x", 2, 3, 2, 4), learned("row", 3), learned("plane", 3, 2), learned("items", 2, 3),
        inputs(label5=(2, 3)), layer("Reduction", "row", "one", "operation: MEAN"),
        each("InnerProduct", "x", "num_output: 3", "num_output: 3 transpose: true",
             "num_output: 2 axis: -1 bias_term: false", "num_output: 2 axis: 0", "num_output: 1 axis: 2"),
        each("Embed", "label5", "num_output: 3 input_dim: 5", "num_output: 2 input_dim: 6 bias_term: false"),
        each("Scale", "x", "", "bias_term: true", "axis: 2 num_axes: 2 bias_term: true", "num_axes: 0",
             "axis: -3 num_axes: -1", "num_axes: 0 bias_term: true"),
        each("Scale", "x plane", "", "bias_term: true", stem="by_plane"),
        each("Scale", "x items", "axis: 0", stem="by_item"), each("Scale", "x one", "axis: 3", stem="by_one"),
        each("Bias", "x", "", "axis: -1", "axis: 0 num_axes: -1", "num_axes: 0"),
        each("Bias", "x row", "", stem="plus_row"), each("Bias", "x one", "", stem="plus_one"),
        layer("Parameter", "", "free", shape(2, 3)), scored("free"),
        layer("Scale", "x", "filled_scale", "bias_term: true bias_filler { value: 0.5 }"),
        layer("Bias", "filled_scale", "filled_bias"), layer("PReLU", "filled_bias", "filled_prelu"),
        scored("filled_prelu"),
    ]),
    "pooling": Case([
        learned("x", 2, 2, 6, 7),
        each("Pooling", "x", *(f"pool: MAX {x}" for x in _WINDOWS), stem="max"),
        each("Pooling", "x", *(f"pool: AVE {x}" for x in _WINDOWS), stem="mean"),
        layer("Pooling", "x", "masked mask", "kernel_size: 3 stride: 2 pad: 1"),
        layer("Pooling", "x", "wide wide_mask", "kernel_size: 3 stride: 2 pad: 2"), scored("masked wide"),
        each("SPP", "x", "pyramid_height: 1", "pyramid_height: 2", "pyramid_height: 3 pool: AVE"),
    ]),
    "normalization": Case([
        learned("x", 3, 4, 3, 3), learned("rows", 5, 3), learned("single", 1, 3),
        each("LRN", "x", "", "local_size: 3 alpha: 0.5 beta: 0.6 k: 2",
             "norm_region: WITHIN_CHANNEL local_size: 3 k: 2", "norm_region: WITHIN_CHANNEL beta: 0.5"),
        each("MVN", "x", "", "across_channels: true", "normalize_variance: false", "eps: 0.3"),
        each("MVN", "rows", "across_channels: true", stem="mvn_rows"),
        each("BatchNorm", "x", "", "use_global_stats: true", "use_global_stats: false",
             "moving_average_fraction: 0.7 eps: 0.1"),
        each("BatchNorm", "rows", "", stem="of_rows"),
        each("BatchNorm", "single", "", stem="of_single"),
        layer("BatchNorm", "x", "old_style", more="param { lr_mult: 1 } " * 3),
        layer("BatchNorm", "x", "filled"), layer("BatchNorm", "x", "as_test", more="phase: TEST"),
        layer("Scale", "filled", "filled"), scored("old_style filled as_test"),
    ]),
    "elementwise": Case([
        learned("x", 2, 3, 4), learned("y", 2, 3, 4), learned("z", 2, 3, 4),
        layer("Exp", "x", "positive", "scale: 0.5"),
        each("ReLU", "x", "", "negative_slope: 0.1", "negative_slope: -0.5"),
        each("PReLU", "x", "", "channel_shared: true"), each("ELU", "x", "", "alpha: 0.3"),
        each("Sigmoid", "x", ""), each("TanH", "x", ""), each("BNLL", "x", ""), each("AbsVal", "x", ""),
        each("Exp", "x", "", "base: 2 scale: 0.5 shift: -1"),
        each("Log", "positive", "", "base: 10 scale: 2 shift: 1"),
        each("Power", "positive", "", "power: 2 scale: 0.5 shift: 1", "power: 0.5", "power: -1 shift: 2",
             "scale: -2 shift: 3", "power: 0", "power: 3 scale: 0 shift: 2"),
        each("Softmax", "x", "", "axis: -1", "axis: 0"), each("Dropout", "x", "dropout_ratio: 0"),
        layer("Dropout", "x", "kept", more="phase: TEST"), scored("kept"),
        layer("Threshold", "x", "above", "threshold: 0.2"), layer("Threshold", "y", "above_0"),
        each("Eltwise", "x y z", "", "coeff: 2 coeff: -1 coeff: 0.5", "operation: MAX", "operation: PROD",
             "operation: PROD stable_prod_grad: false"),
        each("Eltwise", "x x", "operation: PROD", stem="square"),
    ]),
    # The scales start at 1, so the first pass has exact ties and zeros.
    "ties": Case([
        inputs(a_label3=(3, 4, 4, 4), b_label3=(3, 4, 4, 4), c_label3=(3, 4, 4, 4), label4=(3, 4, 4)),
        *(layer("Scale", f"{x}_label3", x, "axis: 0 num_axes: -1", name=f"filled_{x}") for x in "abc"),
        layer("Power", "a", "centred", "shift: -1"),
        each("Eltwise", "a b c", "operation: MAX", "operation: PROD"),
        each("Pooling", "a", "kernel_size: 2 stride: 2", "global_pooling: true", "kernel_size: 3 pad: 2"),
        each("ReLU", "centred", "", "negative_slope: 0.2"), each("PReLU", "centred", ""),
        each("ELU", "centred", "alpha: 0.5"), each("AbsVal", "centred", ""), each("BNLL", "centred", ""),
        each("Reduction", "centred", "operation: ASUM axis: 1"),
        losses("ArgMax", "a_label3", "", "top_k: 3", "axis: 1", "axis: 1 top_k: 2"),
        losses("Accuracy", "a_label3 label4", "", "top_k: 2"),
    ], "base_lr: 0"),
    "shapes": Case([
        learned("x", 2, 4, 3, 6), learned("y", 2, 2, 3, 6), learned("small", 1, 2, 2, 3),
        inputs(rows_label2=(5,), positive=(2, 1)),
        each("Concat", "x y", "", "axis: -3", "concat_dim: 1"), each("Concat", "x x", "axis: 0", stem="twice"),
        each("Concat", "x", "", stem="alone"),
        layer("Slice", "x", "s0 s1"), layer("Slice", "x", "t0 t1 t2", "axis: -1 slice_point: 1 slice_point: 4"),
        layer("Slice", "x", "u0 u1", "slice_dim: 0"), layer("Split", "y", "y0 y1"), layer("Silence", "t1 y1", ""),
        scored("s0 s1 t0 t2 u1 y0"),
        each("Flatten", "x", "", "axis: 0 end_axis: 1", "axis: -2"),
        each("Reshape", "x", shape(0, -1, 2), f"{shape(2, 2)} axis: 1 num_axes: 1", f"{shape(1)} axis: -1",
             f"{shape(0, -1, 3)} axis: -3", f"{shape(1, 1)} axis: 2 num_axes: 0"),
        each("Crop", "x small", "", "offset: 1", "axis: 1 offset: 2 offset: 0 offset: 3", "axis: -1", "axis: 0"),
        each("Tile", "small", "tiles: 3", "axis: -1 tiles: 2", "axis: 0 tiles: 2"),
        each("Reduction", "y", "coeff: 0.2", "operation: MEAN axis: 1", "operation: ASUM axis: -1 coeff: -0.5",
             "operation: SUMSQ axis: 2 coeff: 0.1"),
        losses("ArgMax", "x", "", "top_k: 2 out_max_val: true", "axis: 1", "axis: -1 top_k: 2 out_max_val: true"),
        layer("ArgMax", "positive", "of_rows"), each("BatchReindex", "x rows_label2", ""),
    ], "base_lr: 0.002 momentum: 0.9"),
    "filter": Case([
        learned("x", 8, 3), inputs(keep_label3=(8, 1), label4=(8,)),
        layer("Filter", "x label4 keep_label3", "kept labels"), dense("kept", "scores", 4),
        layer("SoftmaxWithLoss", "scores labels", "loss", more="propagate_down: true propagate_down: false"),
    ]),
    "softmax_loss": Case([
        learned("x", 3, 4, 2, 2), learned("rows", 5, 4),
        inputs(label4=(3, 1, 2, 2), row_label4=(5,), last_label2=(3, 4, 2), none_label1=(5,), gains=(1, 1, 4, 4)),
        losses("SoftmaxWithLoss", "x label4", *_NORMALIZATIONS),
        layer("SoftmaxWithLoss", "x last_label2", "last", "normalize: false", "softmax_param { axis: -1 }"),
        layer("SoftmaxWithLoss", "rows none_label1", "all_ignored", "ignore_label: 0"),
        layer("SoftmaxWithLoss", "rows row_label4", "halved", more="loss_weight: 0.5"),
        layer("SoftmaxWithLoss", "rows row_label4", "", name="unnamed"),
        layer("Power", "rows", "huge", "scale: 300"),
        layer("SoftmaxWithLoss", "huge row_label4", "bounded", more="loss_weight: 0.001"),
        *(layer("InfogainLoss", "x label4", f"infogain{i}", 'source: "gains.binaryproto"', f"loss_param {{ {x} }}")
          for i, x in enumerate([*_NORMALIZATIONS[:2], *_NORMALIZATIONS[4:8]])),
        layer("InfogainLoss", "rows row_label4 gains", "by_bottom gain_chances", "axis: -1",
              "loss_weight: 2 loss_weight: 0"),
        losses("Accuracy", "x label4", "", "top_k: 2", "ignore_label: 2"),
        layer("Accuracy", "x last_label2", "along", "axis: 3"),
        layer("Accuracy", "rows row_label4", "overall per_class", "ignore_label: 3"),
    ]),
    "other_losses": Case([
        learned("x", 6, 4), learned("y", 6, 4), learned("maps", 2, 2, 3), learned("flat", 2, 6),
        inputs(label4=(6,), label2=(6,), maps_label2=(2, 2, 3), positive=(2, 6)),
        losses("EuclideanLoss", "x y", ""), layer("EuclideanLoss", "maps flat", "mixed", more="loss_weight: 0.3"),
        losses("HingeLoss", "x label4", "", "norm: L2"),
        losses("ContrastiveLoss", "x y label2", "", "margin: 3", "margin: 6 legacy_version: true"),
        layer("ContrastiveLoss", "x x label2", "no_distance"),
        losses("SigmoidCrossEntropyLoss", "maps maps_label2", *_NORMALIZATIONS),
        layer("SigmoidCrossEntropyLoss", "maps positive", "soft"),
        layer("Softmax", "x", "chances"), losses("MultinomialLogisticLoss", "chances label4", ""),
    ]),
    "in_place": Case([
        learned("x", 3, 2, 3, 3),
        chain("usual", "BatchNorm", "Scale bias_term: true", "ReLU", "Dropout dropout_ratio: 0"),
        chain("frozen", "BatchNorm use_global_stats: true", "Scale", "PReLU", "Bias"),
        chain("smooth", "TanH"), chain("gated", "Sigmoid", "ReLU"), chain("soft", "Softmax"),
        chain("elu", "ELU"), chain("exp", "Exp scale: 0.3"), chain("leaky", "ReLU negative_slope: 0.1"),
    ]),
    "overwritten": Case([
        learned("x", 3, 2, 3, 3), layer("Exp", "x", "positive", "scale: 0.3"),
        chain("relu", "ReLU", "BatchNorm", "Scale bias_term: true"), chain("bnll", "BNLL"),
        chain("twice", "ReLU negative_slope: 0.2", "Bias", "ReLU"), chain("elu", "ELU", "Bias"),
        chain("flipped", "ReLU negative_slope: -0.5"), chain("tanh", "TanH", "Sigmoid"),
        *(overwritten(kind) for kind in ("Sigmoid", "TanH", "ELU", "Softmax", "LRN", "MVN", "ReLU", "BNLL")),
        overwritten("Exp", "scale: 0.3"), overwritten("Power", "power: 0.5 shift: 1", "positive"),
        layer("Sigmoid", "x", "shared_in"), layer("Flatten", "shared_in", "shared_row"), layer("Concat", "shared_row", "alias"),
        layer("Bias", "alias", "alias"), scored("alias"),
        layer("Bias", "x", "both_in"), layer("Split", "both_in", "one_in other_in"),
        layer("PReLU", "one_in", "one_in"), layer("Eltwise", "one_in other_in", "sum"), scored("sum"),
        layer("MVN", "x", "cut"), layer("ReLU", "cut", "cut"), scored("cut"),
    ], "base_lr: 0.003 momentum: 0.9"),
    "graph": Case([
        inputs(a=(4, 6), b=(4, 6), label2=(4,), label4=(4,)),
        dense("a", "left", 3, 'param { name: "w" } param { name: "b" lr_mult: 2 }'),
        dense("b", "right", 3, 'param { name: "w" lr_mult: 0.5 decay_mult: 2 } param { name: "b" }'),
        *(layer("BatchNorm", x, x, more='param { name: "m" } param { name: "v" } param { name: "n" }')
          for x in ("left", "right")),
        layer("ContrastiveLoss", "left right label2", "loss", more="loss_weight: 0.7"),
        layer("InnerProduct", "left", "decoded", "num_output: 6 bias_term: false transpose: true",
              'param { name: "w" }'),
        layer("InnerProduct", "right", "permissive", "num_output: 6 bias_term: false",
              'param { name: "w" share_mode: PERMISSIVE }'),
        layer("EuclideanLoss", "decoded permissive", "one_sided", more="propagate_down: false propagate_down: true"),
        layer("EuclideanLoss", "decoded a", "watched", more="loss_weight: 0"),
        dense("a", "cut.off", 3), dense("cut.off", "train", 3, "propagate_down: false"),
        layer("TanH", "train", "weighted", more="loss_weight: -0.1"), classifier("weighted", "label4"),
        dense("b", "unused", 2),
        layer("InnerProduct", "b", "filled", "num_output: 1 bias_term: false",
              f"loss_weight: 1 blobs {{ {shape(1, 6)} data: [1, 2, 3, 4, 5, 6] }}"),
    ]),
    "force_backward": Case([
        'force_backward: true input: "x" input_shape { dim: 2 dim: 3 } input: "label4" input_shape { dim: 2 }',
        classifier("x", "label4"),
    ]),
    "old_form": Case([
        'input: "x" input_dim: 3 input_dim: 1 input_dim: 2 input_dim: 2',
        'layers { name: "data" type: DATA top: "data" top: "label" data_param { source: "raw" backend: LMDB '
        'batch_size: 3 scale: 0.01 mean_file: "mean.binaryproto" } }',
        'layers { name: "conv" type: CONVOLUTION bottom: "data" top: "conv" blobs_lr: 1 blobs_lr: 2 '
        "weight_decay: 1 weight_decay: 0 convolution_param { num_output: 2 kernel_size: 3 } }",
        'layers { name: "relu" type: RELU bottom: "conv" top: "conv" }',
        'layers { name: "pool" type: POOLING bottom: "conv" top: "pool" pooling_param { kernel_size: 4 stride: 2 } }',
        'layers { name: "a" type: INNER_PRODUCT bottom: "pool" top: "a" param: "w" blobs_lr: 0.5 '
        "inner_product_param { num_output: 4 } }",
        'layers { name: "b" type: INNER_PRODUCT bottom: "x" top: "b" inner_product_param { num_output: 4 } }',
        'layers { name: "wide" type: CONCAT bottom: "b" bottom: "a" top: "wide" }',
        'layers { name: "c" type: INNER_PRODUCT bottom: "wide" top: "c" param: "w" blob_share_mode: PERMISSIVE '
        "inner_product_param { num_output: 2 } }",
        'layers { name: "hinge" type: HINGE_LOSS bottom: "b" bottom: "label" top: "hinge" loss_weight: 0.2 }',
        'layers { name: "tanh" type: TANH bottom: "c" top: "tanh" loss_weight: 0.1 }',
        'layers { name: "loss" type: SOFTMAX_LOSS bottom: "a" bottom: "label" }',
        f'layers {{ name: "hits" type: ACCURACY bottom: "a" bottom: "label" top: "hits" {TEST} }}',
    ]),
    "first_form": Case([
        first_form("data", "", "x label", 'source: "leveldb" batchsize: 3 scale: 0.01 meanfile: "mean.binaryproto"'),
        first_form("padding", "x", "padded", "pad: 1"),
        first_form("conv", "padded", "conv", "num_output: 6 kernelsize: 3 group: 3 stride: 2 blobs_lr: 1 "
                   "blobs_lr: 2 weight_decay: 1 weight_decay: 0"),
        first_form("relu", "conv", "conv"), first_form("lrn", "conv", "normed", "local_size: 3 alpha: 0.5 k: 2"),
        first_form("pool", "normed", "pool", "kernelsize: 2 stride: 2 pool: AVE pad: 1"),
        first_form("dropout", "pool", "pool", "dropout_ratio: 0"), first_form("tanh", "pool", "bent"),
        first_form("concat", "pool bent", "both", "concat_dim: 2"),
        first_form("innerproduct", "both", "scores", "num_output: 4 biasterm: false"),
        first_form("softmax_loss", "scores label", "loss"), first_form("softmax", "scores", "chances"),
    ], nets='net: "{file}"'),  # Caffe cannot open a LevelDB twice
    "recurrent": Case([
        learned("x", 4, 3, 2, 2), learned("still", 3, 2), inputs(go_label2=(4, 3), positive=(4, 3)),
        inputs(h=(1, 3, 3), c=(1, 3, 3), once_label2=(1, 3)), learned("cell", 1, 3, 2), learned("gates", 1, 3, 8),
        *(each(kind, bottoms, "num_output: 3", stem=f"{kind}{index}_") for kind in ("LSTM", "RNN")
          for index, bottoms in enumerate(("x go_label2", "x go_label2 still"))),
        each("RNN", "x positive", "num_output: 2", stem="fading"),
        layer("LSTM", "x go_label2 still h c", "open h_end c_end", "num_output: 3 expose_hidden: true"),
        layer("RNN", "open go_label2 h_end", "second second_end", "num_output: 3 expose_hidden: true"),
        layer("LSTMUnit", "cell gates once_label2", "unit_c unit_h"), scored("open second unit_c unit_h"),
    ]),
    "windows": Case([
        windows("x", "inside", "scale: 0.01", 'mean_file: "mean_9.binaryproto"'), classifier("x", "x_label"),
        windows("padded", "edge", "context_pad: 1 fg_fraction: 0.5", "mean_value: 9 scale: 7"),
        windows("square", "edge", 'crop_mode: "square" cache_images: true', "mean_value: [1, 2, 3]"),
        windows("both", "inside", 'crop_mode: "square" context_pad: 2', 'mean_file: "mean_9.binaryproto"'),
    ]),
    "states": Case(_STAGED_NET, nets='net: "{file}" train_state {{ level: 1 stage: "a" stage: "b" }} '
                   'test_state {{ stage: "b" }} test_iter: 1 test_state {{ level: 3 }} test_iter: 1'),
    "inline": Case(['state { level: 2 stage: "a" }', *_STAGED_NET],
                   nets='train_net_param {{ {net} }} test_net: "{file}" test_net_param {{ {net} }} test_iter: 1 '
                   'test_iter: 1 test_state {{ stage: "b" }} test_state {{ level: 0 }}'),
    "iter_size": Case(_SMALL_NET, f"{SGD} iter_size: 3 clip_gradients: 2"),
    "adam": Case(_SMALL_NET[:2] + _SMALL_NET[4:],
                 'type: "Adam" base_lr: 0.01 momentum: 0.9 weight_decay: 0.01 regularization_type: "L1"',
                 'net_param {{ {net} }} test_iter: 1'),
    "exchange": Case([
        *_SMALL_NET, layer("PReLU", "frozen", "one_slope", "channel_shared: true"),
        dense("one_slope", "a.b", 2, 'param { name: "w" }'), dense("frozen", "a/b", 2, 'param { name: "w" }'),
        layer("EuclideanLoss", "a.b a/b", "gap"),
    ], 'type: "Nesterov" base_lr: 0.01 momentum: 0.9 weight_decay: 0.1 snapshot_prefix: "caffe"'),
    "hdf5_snapshot": Case([
        *_SMALL_NET[:2], layer("BatchNorm", "conv", "normed"), classifier("normed", "label4"),
        dense("conv", "a", 2, 'param { name: "w" }'), dense("normed", "b", 2, 'param { name: "w" }'),
        layer("EuclideanLoss", "a b", "gap"),
    ], 'type: "Adam" base_lr: 0.01 momentum: 0.9 snapshot_prefix: "caffe" snapshot_format: HDF5'),
    "python": Case([
        python("", "x", "Counter", settings='param_str: "4"'), dense("x", "h", 4), python("h", "h", "Halve"),
        python("h", "gain", "Gain", "param { lr_mult: 2 }"), python("gain x", "loss", "Distance", "loss_weight: 3"),
    ], f"{SGD} iter_size: 2"),
    "python_writes": Case([
        python("", "x", "Counter", settings='param_str: "4"'), dense("x", "h", 4), dense("x", "target", 4),
        python("h", "centred", "Centre"), python("h", "spoiled", "Spoil"), dense("h", "after", 4),
        python("centred target", "loss", "EarlyLoss", "loss_weight: 3"), scored("after"),
    ], "base_lr: 0.002 momentum: 0.9", 'net: "{file}"'),  # Caffe frees the array of a test net's Centre
    "databases": Case([
        data("x label", "raw", 'scale: 0.01 mean_file: "mean.binaryproto"', more=TRAIN),
        data("x label", "encoded", "scale: 0.01 mean_value: 100", 2, TEST), classifier(),
        data("png", "encoded", "scale: 0.01 mean_value: 90 mean_value: 120 mean_value: 150"), scored("png"),
        data("gray", "gray", batch=1), data("color", "gray", "force_color: true"),
        data("drained", "encoded", "force_gray: true"), data("floats", "floats", "scale: 2", 7),
        data("whole", "square", "crop_size: 6"),
        data("centre", "raw", 'crop_size: 3 mean_file: "mean.binaryproto" scale: 0.5', more=TEST),
    ]),
    "files": Case([
        layer("ImageData", "", "x label", 'source: "images.txt" root_folder: "images/" batch_size: 2 '
              "new_height: 7 new_width: 6", "transform_param { scale: 0.01 mean_value: 128 }"), classifier(),
        layer("ImageData", "", "gray gray_label", 'source: "images.txt" root_folder: "images/" is_color: false'),
        layer("ImageData", "", "centre centre_label", 'source: "images.txt" root_folder: "images/" batch_size: 3',
              f"transform_param {{ crop_size: 4 }} {TEST}"),
    ]),
    "hdf5": Case([
        layer("HDF5Data", "", "x label target", 'source: "files.txt" batch_size: 6'), classifier(),
        dense("x", "guess", 2), layer("EuclideanLoss", "guess target", "error"),
    ], f"{SGD} iter_size: 2"),
    "memory": Case([
        layer("MemoryData", "", "x label", "batch_size: 2 channels: 2 height: 1 width: 3"), classifier(),
        layer("DummyData", "", "ones twos", f"{shape(2, 3)} {shape(4)} data_filler {{ value: 1 }} data_filler {{ value: 2 }}"),
        layer("DummyData", "", "zeros more_zeros", "num: 2 channels: 1 channels: 3 height: 2 width: 1"),
    ]),
}
# fmt: on

FILLERS = "\n".join(
    [inputs(x=(1, 40, 3, 3))]
    + [
        layer(
            kind,
            "x",
            f"{kind} {x}".replace('"', "").replace(" ", "_"),
            f"{size} weight_filler {{ {x} }}",
        )
        for kind, size in (
            ("Convolution", "num_output: 120 kernel_size: 3"),
            ("Deconvolution", "num_output: 240 kernel_size: 3 group: 2"),
            ("InnerProduct", "num_output: 120"),
        )
        for x in (
            "value: 0.5",
            'type: "uniform" min: -1 max: 3',
            'type: "gaussian" mean: 1 std: 2',
            'type: "gaussian" sparse: 30',
            'type: "positive_unitball"',
            *(
                f'type: "{t}" variance_norm: {norm}'
                for t in ("xavier", "msra")
                for norm in ("FAN_IN", "FAN_OUT", "AVERAGE")
            ),
        )
    ]
)


def write(folder, name):
    """Returns the solver file."""
    case, net = CASES[name], "\n".join(CASES[name].layers)
    (folder / f"{name}.prototxt").write_text(net)
    nets = case.nets.format(file=f"{name}.prototxt", net=net)
    schedule = 'lr_policy: "fixed" test_interval: 1000 test_initialization: false'
    (folder / f"{name}.solver").write_text(f"{nets}\n{schedule} {case.solver}")
    return folder / f"{name}.solver"
