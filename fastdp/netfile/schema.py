"""The fields that a net file may have, with Caffe's defaults.

A field is given by its default, which also tells its type. A tuple holds the choices of an enum in
the order of their numbers, `Of` names a nested block, and a list marks a field that repeats.
"""

from typing import Any, NamedTuple


class Of(NamedTuple):
    block: str


class Choice(NamedTuple):
    names: tuple[str, ...]
    default: str
    first_number: int = 0


def _choice(names: str, default: str | None = None, first_number: int = 0) -> Choice:
    return Choice(tuple(names.split()), default or names.split()[0], first_number)


def _zeros(names: str) -> dict[str, int]:
    return dict.fromkeys(names.split(), 0)


# Every other whole number is a size or a count.
SIGNED = {"axis", "end_axis", "num_axes", "ignore_label", "sparse", "dim", "level"}
SIGNED |= {"min_level", "max_level"}

_FILLER, _SHAPE = Of("Filler"), Of("Shape")
_PHASE = _choice("TRAIN TEST", "TEST")
_POOL = _choice("MAX AVE STOCHASTIC")
_SHARE_MODE = _choice("STRICT PERMISSIVE")
_ENGINE = {"engine": _choice("DEFAULT CAFFE CUDNN")}
_WEIGHTS = {"num_output": 0, "bias_term": True, "weight_filler": _FILLER, "bias_filler": _FILLER}
_WINDOW = _zeros("kernel_h kernel_w stride_h stride_w pad_h pad_w")
_BROADCAST = {"axis": 1, "num_axes": 1, "filler": _FILLER}
_EXPONENT = {"base": -1.0, "scale": 1.0, "shift": 0.0}
# The old form of a net file has these in the data layer's own block.
OLD_TRANSFORM = {"scale": 1.0, "mean_file": "", "crop_size": 0, "mirror": False}
_IMAGE_LIST = {"source": "", "shuffle": False, "is_color": True, "root_folder": ""}
_IMAGE_LIST |= _zeros("rand_skip new_height new_width")  # type: ignore[arg-type]

# A layer has each of these as `<key>_param`.
_SECTIONS: dict[str, dict[str, Any]] = {
    "accuracy": {"top_k": 1, "axis": 1, "ignore_label": 0},
    "argmax": {"out_max_val": False, "top_k": 1, "axis": 0},
    "batch_norm": {"use_global_stats": False, "moving_average_fraction": 0.999, "eps": 1e-5},
    "bias": _BROADCAST,
    "bn": {"bn_mode": _choice("LEARN INFERENCE"), "scale_filler": _FILLER, "shift_filler": _FILLER},
    "concat": {"axis": 1, "concat_dim": 1},
    "contrastive_loss": {"margin": 1.0, "legacy_version": False},
    "convolution": {
        **_WEIGHTS,
        **_WINDOW,
        **_ENGINE,
        **{name: [0] for name in ("kernel_size", "stride", "pad", "dilation")},
        "group": 1,
        "axis": 1,
        "force_nd_im2col": False,
    },
    "crop": {"axis": 2, "offset": [0]},
    "data": {
        **OLD_TRANSFORM,
        **_zeros("batch_size rand_skip prefetch"),
        "source": "",
        "backend": _choice("LEVELDB LMDB"),
        "force_encoded_color": False,
    },
    "dense_image_data": {
        **_IMAGE_LIST,
        **_zeros("batch_size crop_height crop_width"),
        "mirror": False,
        "label_divide_factor": 1,
    },
    "dropout": {"dropout_ratio": 0.5},
    "dummy_data": {
        "data_filler": [_FILLER],
        "shape": [_SHAPE],
        **{name: [0] for name in ("num", "channels", "height", "width")},
    },
    "eltwise": {
        "operation": _choice("PROD SUM MAX", "SUM"),
        "coeff": [0.0],
        "stable_prod_grad": True,
    },
    "elu": {"alpha": 1.0},
    "embed": {**_WEIGHTS, "input_dim": 0},
    "exp": _EXPONENT,
    "flatten": {"axis": 1, "end_axis": -1},
    "hdf5_data": {"source": "", "batch_size": 0, "shuffle": False},
    "hinge_loss": {"norm": _choice("L1 L2", first_number=1)},
    "image_data": {**OLD_TRANSFORM, **_IMAGE_LIST, "batch_size": 1},
    "infogain_loss": {"source": "", "axis": 1},
    "inner_product": {**_WEIGHTS, "axis": 1, "transpose": False},
    "input": {"shape": [_SHAPE]},
    "log": _EXPONENT,
    "loss": {
        "ignore_label": 0,
        "normalization": _choice("FULL VALID BATCH_SIZE NONE", "VALID"),
        "normalize": False,
        "weight_by_label_freqs": False,
        "class_weighting": [0.0],
    },
    "lrn": {
        **_ENGINE,
        "local_size": 5,
        "alpha": 1.0,
        "beta": 0.75,
        "k": 1.0,
        "norm_region": _choice("ACROSS_CHANNELS WITHIN_CHANNEL"),
    },
    "memory_data": _zeros("batch_size channels height width"),
    "mvn": {"normalize_variance": True, "across_channels": False, "eps": 1e-9},
    "parameter": {"shape": _SHAPE},
    "pooling": {
        **_WINDOW,
        **_ENGINE,
        "pool": _POOL,
        "kernel_size": 0,
        "stride": 1,
        "pad": 0,
        "global_pooling": False,
    },
    "power": {"power": 1.0, "scale": 1.0, "shift": 0.0},
    "prelu": {"filler": _FILLER, "channel_shared": False},
    "python": {"module": "", "layer": "", "param_str": "", "share_in_parallel": False},
    "reduction": {
        "operation": _choice("SUM ASUM SUMSQ MEAN", first_number=1),
        "axis": 0,
        "coeff": 1.0,
    },
    "relu": {**_ENGINE, "negative_slope": 0.0},
    "reshape": {"shape": _SHAPE, "axis": 0, "num_axes": -1},
    "scale": {**_BROADCAST, "bias_term": False, "bias_filler": _FILLER},
    "sigmoid": _ENGINE,
    "slice": {"axis": 1, "slice_point": [0], "slice_dim": 1},
    "softmax": {**_ENGINE, "axis": 1},
    "spp": {**_ENGINE, "pyramid_height": 0, "pool": _POOL},
    "tanh": _ENGINE,
    "threshold": {"threshold": 0.0},
    "tile": {"axis": 1, "tiles": 0},
    "transform": {**OLD_TRANSFORM, "mean_value": [0.0], "force_color": False, "force_gray": False},
    "upsample": {
        **_zeros("scale_h scale_w upsample_h upsample_w"),
        "scale": 2,
        "pad_out_h": False,
        "pad_out_w": False,
    },
}

_EVERY_LAYER = {
    "name": "",
    "type": "",
    "bottom": [""],
    "top": [""],
    "loss_weight": [0.0],
    "blobs": [Of("Blob")],
    "include": [Of("Rule")],
    "exclude": [Of("Rule")],
    **{f"{key}_param": Of(f"{key}_param") for key in _SECTIONS},
}

BLOCKS: dict[str, dict[str, Any]] = {
    "Net": {
        "name": "",
        "input": [""],
        "input_shape": [_SHAPE],
        "input_dim": [0],
        "force_backward": False,
        "debug_info": False,
        "state": Of("State"),
        "layer": [Of("Layer")],
        "layers": [Of("OldLayer")],
    },
    "Layer": {**_EVERY_LAYER, "phase": _PHASE, "param": [Of("Param")], "propagate_down": [True]},
    "OldLayer": {
        **_EVERY_LAYER,
        "param": [""],
        "blob_share_mode": [_SHARE_MODE],
        "blobs_lr": [0.0],
        "weight_decay": [0.0],
    },
    "State": {"phase": _PHASE, "level": 0, "stage": [""]},
    "Rule": {"phase": _PHASE, "min_level": 0, "max_level": 0, "stage": [""], "not_stage": [""]},
    "Param": {"name": "", "share_mode": _SHARE_MODE, "lr_mult": 1.0, "decay_mult": 1.0},
    "Shape": {"dim": [0]},
    "Blob": {"shape": _SHAPE, "data": [0.0], **_zeros("num channels height width")},
    "Filler": {
        "type": "constant",
        **{"value": 0.0, "min": 0.0, "max": 1.0, "mean": 0.0, "std": 1.0},
        "sparse": -1,
        "variance_norm": _choice("FAN_IN FAN_OUT AVERAGE"),
    },
    **{f"{key}_param": fields for key, fields in _SECTIONS.items()},
}


class Block:
    """One block of a net file. A field is an attribute, and `in` tells whether the file sets it."""

    def __init__(self, kind: str, **given: Any) -> None:
        self.kind = kind
        self.given = given
        self.__dict__.update(given)

    def __contains__(self, name: str) -> bool:
        return name in self.given

    def __getattr__(self, name: str) -> Any:
        fields = BLOCKS.get(self.__dict__.get("kind", ""), {})
        if name not in fields:
            raise AttributeError(name)
        default = fields[name]
        if isinstance(default, Of):
            default = Block(default.block)
        elif isinstance(default, Choice):
            default = default.default
        elif isinstance(default, list):
            default = []
        self.__dict__[name] = default  # layers read their settings in every pass
        return default

    def changed(self, **fields: Any) -> "Block":
        return Block(self.kind, **self.given | fields)
