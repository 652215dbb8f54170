"""Brings the two older forms of a layer up to date, as Caffe does when it loads them."""

import itertools
from typing import Any

from fastdp.errors import InputError
from fastdp.formats.block import OLD_TRANSFORM, Block
from fastdp.messages import quoted, warn

_DATA_SECTIONS = {"Data": "data", "ImageData": "image_data", "WindowData": "window_data"}

# The first form has the settings of every type side by side. For each of its types: today's type,
# and the section with the fields that it takes.
_FIRST_TYPES = {
    "accuracy": ("Accuracy", "", ""),
    "bnll": ("BNLL", "", ""),
    "concat": ("Concat", "concat", "concat_dim"),
    "conv": (
        "Convolution",
        "convolution",
        "num_output biasterm weight_filler bias_filler pad kernelsize group stride",
    ),
    "data": ("Data", "data", "source batchsize rand_skip"),
    "dropout": ("Dropout", "dropout", "dropout_ratio"),
    "euclidean_loss": ("EuclideanLoss", "", ""),
    "flatten": ("Flatten", "", ""),
    "hdf5_data": ("HDF5Data", "hdf5_data", "source batchsize"),
    "hdf5_output": ("HDF5Output", "", ""),
    "im2col": ("Im2col", "", ""),
    "images": (
        "ImageData",
        "image_data",
        "source batchsize rand_skip shuffle_images new_height new_width",
    ),
    "infogain_loss": ("InfogainLoss", "infogain_loss", "source"),
    "innerproduct": (
        "InnerProduct",
        "inner_product",
        "num_output biasterm weight_filler bias_filler",
    ),
    "lrn": ("LRN", "lrn", "local_size alpha beta k"),
    "multinomial_logistic_loss": ("MultinomialLogisticLoss", "", ""),
    "pool": ("Pooling", "pooling", "pad kernelsize stride pool"),
    "relu": ("ReLU", "", ""),
    "sigmoid": ("Sigmoid", "", ""),
    "softmax": ("Softmax", "", ""),
    "softmax_loss": ("SoftmaxWithLoss", "", ""),
    "split": ("Split", "", ""),
    "tanh": ("TanH", "", ""),
    "window_data": (
        "WindowData",
        "window_data",
        "source batchsize det_fg_threshold det_bg_threshold det_fg_fraction det_context_pad "
        "det_crop_mode",
    ),
}
_FIRST_TRANSFORM = ("scale", "meanfile", "cropsize", "mirror")
_FIRST_COMMON = ("name", "blobs", "blobs_lr", "weight_decay", "hdf5_output_param")
_RENAMED = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
}


def upgraded(layers: list[Block]) -> list[Block]:
    """Each as a LayerParameter."""
    # The first form pads by a layer of its own, which becomes a setting of the next. By its top.
    paddings: dict[str, Block] = {}
    result = []
    for layer in layers:
        if "layer" in layer and layer.layer.type == "padding":
            if len(layer.bottom) != 1 or len(layer.top) != 1:
                raise InputError(f"{layer.place}: a padding layer takes one bottom and one top.")
            paddings[layer.top[0]] = layer
            continue
        if "layer" in layer:
            layer = _from_first(_with_padding(layer, paddings))
        for top in layer.top:
            paddings.pop(top, None)
        result.append(_from_second(layer) if layer.kind == "V1LayerParameter" else layer)
    return result


def _with_padding(layer: Block, paddings: dict[str, Block]) -> Block:
    if not any(name in paddings for name in layer.bottom):
        return layer
    if layer.layer.type not in ("conv", "pool") or len(layer.bottom) != 1:
        raise InputError(
            f"{layer.place}: only a conv or pool layer with one bottom can follow a padding layer."
        )
    padding = paddings[layer.bottom[0]]
    return layer.changed(bottom=padding.bottom, layer=layer.layer.changed(pad=padding.layer.pad))


def _from_first(outer: Block) -> Block:
    rest = dict(outer.layer.given)
    old_type = rest.pop("type", "")
    kind, section, names = _FIRST_TYPES.get(old_type, (old_type, "", ""))

    def moved(field: str, names: Any) -> dict[str, Block]:
        block = getattr(Block(outer.kind), field)
        for name in (name for name in names if name in rest):
            new, value = _RENAMED.get(name, name.removeprefix("det_")), rest.pop(name)
            repeats = isinstance(getattr(block, new), list)
            block = block.changed(**{new: [value] if repeats else value})
        return {field: block} if block.given else {}

    given = {name: rest.pop(name) for name in _FIRST_COMMON if name in rest}
    given |= moved("transform_param", _FIRST_TRANSFORM)
    given |= moved(f"{section}_param", names.split()) if section else {}
    if rest:
        warn(
            f"{outer.place}: like Caffe, fastdp ignores {', '.join(rest)} in a layer of the type "
            f"{quoted(old_type)}."
        )
    wiring = {"bottom": outer.bottom, "top": outer.top, "place": outer.place}
    return Block(outer.kind, type=kind, **wiring, **given)


def _from_second(old: Block) -> Block:
    given = dict(old.given)
    columns = {"name": "param", "share_mode": "blob_share_mode"}
    columns |= {"lr_mult": "blobs_lr", "decay_mult": "weight_decay"}
    given["param"] = [
        Block("ParamSpec", **{k: v for k, v in zip(columns, row, strict=True) if v is not None})
        for row in itertools.zip_longest(*(given.pop(name, []) for name in columns.values()))
    ]
    name = f"{_DATA_SECTIONS.get(old.type)}_param"
    # A registered layer has plain dicts, and gets them as they were written.
    if isinstance(given.get(name), Block):
        section = dict(given[name].given)
        moved = {key: section.pop(key) for key in OLD_TRANSFORM if key in section}
        given[name] = Block(given[name].kind, **section)
        given["transform_param"] = old.transform_param.changed(**moved)
    return Block("LayerParameter", **given)
