"""Where the pixels of one top of a NetSpec lie in another, so that the two can be aligned.

A map is (axis, scale, shift): after that axis, a coordinate x goes to scale * x + shift. The axis
is None for a map that suits any.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastdp.caffe.net_spec import Function, Top, layers
from fastdp.errors import InputError
from fastdp.netfile.blob import Array

Map = tuple[int | None, Any, Any]

# Scripts add their own layers to this list.
PASS_THROUGH_LAYERS = [
    *("AbsVal", "BNLL", "Clip", "ELU", "Exp", "Log", "Power", "PReLU", "ReLU", "Sigmoid", "Swish"),
    *("TanH", "Threshold", "BatchNorm", "Bias", "LRN", "MVN", "Scale", "Dropout", "Eltwise"),
    "Split",
]
_IDENTITY: Map = (None, 1, 0)


class UndefinedMapException(InputError):
    """A layer whose top has no places that correspond to its bottom's."""


class AxisMismatchException(InputError):
    """Two maps whose coordinates start at different axes."""


def conv_params(fn: Function) -> tuple[int, Array, Array, Array]:
    """The axis, the stride, the size that a window spans, and the padding."""
    given = fn.params.get("convolution_param") or fn.params.get("pooling_param") or fn.params

    def sizes(name: str, default: int | None) -> Array:
        stem = name.removesuffix("_size")
        if f"{stem}_h" in given or f"{stem}_w" in given:
            return np.array([given.get(f"{stem}_{side}", default) for side in "hw"])
        if name not in given and default is None:
            raise UndefinedMapException(f"A {fn.type_name} layer with no {name} has no map.")
        return np.array(given.get(name, default), ndmin=1)

    span = (sizes("kernel_size", None) - 1) * sizes("dilation", 1) + 1
    return given.get("axis", 1), sizes("stride", 1), span, sizes("pad", 0)


def crop_params(fn: Function) -> tuple[int, Array]:
    """The first axis that is cropped, and the offsets."""
    given = fn.params.get("crop_param", fn.params)
    return given.get("axis", 2), np.atleast_1d(given.get("offset", 0))


def coord_map(fn: Function) -> Map:
    """From the layer's bottom to its top."""
    if fn.type_name in PASS_THROUGH_LAYERS:
        return _IDENTITY
    if fn.type_name == "Crop":
        axis, offset = crop_params(fn)
        return axis - 1, 1, -offset
    if fn.type_name not in ("Convolution", "Deconvolution", "Im2col", "Pooling"):
        raise UndefinedMapException(f"A {fn.type_name} layer has no map of coordinates.")
    axis, stride, span, pad = conv_params(fn)
    to_window_centre: Map = axis, stride, (span - 1) / 2 - pad
    return to_window_centre if fn.type_name == "Deconvolution" else inverse(to_window_centre)


def compose(base_map: Map, next_map: Map) -> Map:
    """`next_map`, and then `base_map`."""
    axes = {base_map[0], next_map[0]} - {None}
    if len(axes) > 1:
        raise AxisMismatchException(f"The maps start at the axes {base_map[0]} and {next_map[0]}.")
    _, scale, shift = base_map
    return next(iter(axes), None), scale * next_map[1], scale * next_map[2] + shift


def inverse(coord_map: Map) -> Map:
    axis, scale, shift = coord_map
    return axis, 1 / scale, -shift / scale


def coord_map_from_to(top_from: Top, top_to: Top) -> Map:
    """Through the nearest top that both are made from."""
    into_first = dict(_sources(top_from))
    for source, into_second in _sources(top_to):
        if source in into_first:
            return compose(into_second, inverse(into_first[source]))
    raise InputError("The two tops are not made from one blob by layers that keep its places.")


def crop(top_from: Top, top_to: Top) -> Top:
    """A Crop layer that cuts from the first top the part that matches the second."""
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    offsets = -np.atleast_1d(shift)
    if not np.allclose(scale, 1):
        raise InputError(f"The two tops differ in scale, by {scale}, so no crop aligns them.")
    whole = offsets.round().astype(int)
    if (whole < 0).any() or not np.allclose(offsets, whole):
        raise InputError(f"A crop needs whole offsets of 0 or more, and these are {offsets}.")
    settings = {"axis": 2 if axis is None else axis + 1, "offset": whole.tolist()}
    cropped: Top = layers.Crop(top_from, top_to, crop_param=settings)
    return cropped


def _sources(top: Top) -> Iterator[tuple[Top, Map]]:
    """The top and all that it is made from, nearest first, each with its map into the top."""
    waiting, seen = deque([(top, _IDENTITY)]), {top}
    while waiting:
        source, mapping = waiting.popleft()
        yield source, mapping
        try:
            further = compose(mapping, coord_map(source.fn))
        except UndefinedMapException:
            continue
        # A Crop layer takes only the size of its second bottom.
        for bottom in source.fn.inputs[: 1 if source.fn.type_name == "Crop" else None]:
            if bottom not in seen:
                seen.add(bottom)
                waiting.append((bottom, further))
