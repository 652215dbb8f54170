"""caffe.io: arrays to and from Caffe's messages, and images as a net takes them.

An image here is (height, width, channels), in RGB order and from 0 to 1.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fastdp.caffe.proto import caffe_pb2
from fastdp.errors import InputError
from fastdp.extras import library
from fastdp.messages import listed, quoted
from fastdp.netfile.blob import Array

_OLD_SIZES = ("num", "channels", "height", "width")


def blobproto_to_array(blob: Any, return_diff: bool = False) -> Array:
    values = (blob.diff or blob.double_diff) if return_diff else (blob.data or blob.double_data)
    is_old = any(map(blob.HasField, _OLD_SIZES))
    shape = [getattr(blob, name) for name in _OLD_SIZES] if is_old else blob.shape.dim
    return np.array(values, np.float64).reshape(tuple(shape))


def array_to_blobproto(arr: Array, diff: Array | None = None) -> Any:
    diffs = None if diff is None else _floats(diff)
    return caffe_pb2.BlobProto(shape={"dim": arr.shape}, data=_floats(arr), diff=diffs)


def arraylist_to_blobprotovector_str(arraylist: Iterable[Array]) -> bytes:
    vector = caffe_pb2.BlobProtoVector(blobs=map(array_to_blobproto, arraylist))
    return bytes(vector.SerializeToString())


def blobprotovector_str_to_arraylist(data: bytes) -> list[Array]:
    return [blobproto_to_array(x) for x in caffe_pb2.BlobProtoVector.FromString(data).blobs]


def array_to_datum(arr: Array, label: int | None = None) -> Any:
    """Bytes stay bytes, and all else becomes floats."""
    if arr.ndim != 3:
        raise InputError(f"A Datum is (channels, height, width); got the shape {list(arr.shape)}.")
    values = {"data": arr.tobytes()} if arr.dtype == np.uint8 else {"float_data": _floats(arr)}
    sizes = dict(zip(_OLD_SIZES[1:], arr.shape, strict=True))
    return caffe_pb2.Datum(**sizes, **values, label=None if label is None else int(label))


def datum_to_array(datum: Any) -> Array:
    if datum.encoded:
        raise InputError(
            "This Datum has an encoded image. Decode datum.data, as with cv2.imdecode."
        )
    flat = np.frombuffer(datum.data, np.uint8).copy()
    flat = flat if flat.size else np.array(datum.float_data, np.float64)
    return flat.reshape(datum.channels, datum.height, datum.width)


def load_image(filename: str | os.PathLike[str], color: bool = True) -> Array:
    """With three channels, or with one if not `color`."""
    pixels = library("skimage.io").imread(filename, as_gray=not color)
    image = np.atleast_3d(library("skimage").img_as_float(pixels)).astype(np.float32)
    is_gray = image.shape[2] < 3
    return image[..., :1].repeat(3 if color else 1, 2) if is_gray else image[..., :3]


def resize_image(im: Array, new_dims: Sequence[int], interp_order: int = 1) -> Array:
    """By the libraries that pycaffe uses, since others resize to other values."""
    size = int(new_dims[0]), int(new_dims[1])
    if im.shape[-1] in (1, 3):
        resize = library("skimage.transform").resize
        resized = resize(im.astype(np.float64), size, order=interp_order)
    else:
        factors = size[0] / im.shape[0], size[1] / im.shape[1], 1
        resized = library("scipy.ndimage").zoom(im, factors, order=interp_order)
    return np.asarray(resized, np.float32)


def oversample(images: Sequence[Array] | Array, crop_dims: Sequence[int] | Array) -> Array:
    """Ten crops of each image: the four corners and the centre, and then those five mirrored."""
    batch, (height, width) = np.asarray(images, np.float32), crop_dims
    down, right = batch.shape[1] - height, batch.shape[2] - width
    if min(down, right) < 0:
        raise InputError(f"The crop [{height}, {width}] is larger than {list(batch.shape[1:3])}.")
    origins = (0, 0), (0, right), (down, 0), (down, right), (down // 2, right // 2)
    crops = [batch[:, y : y + height, x : x + width] for y, x in origins]
    crops += [crop[:, :, ::-1] for crop in crops]
    return np.stack(crops, 1).reshape(-1, height, width, batch.shape[3])


class Transformer:
    """Prepares images for a net's inputs, whose shapes `inputs` gives by name.

    The steps come in this order: resize, transpose, channel swap, raw scale, mean, input scale.
    """

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, Array] = {}
        self.input_scale: dict[str, float] = {}

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        self._require_order(order, len(self._shape(in_)), "set_transpose", "axes")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        self._require_order(order, self._shape(in_)[0], "set_channel_swap", "channels")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        self._shape(in_)
        self.raw_scale[in_] = scale

    def set_mean(self, in_: str, mean: Array) -> None:
        """One value for each channel, or a whole image, which is resized if it must be."""
        shape, mean = self._shape(in_), np.asarray(mean)
        image = mean[:, None, None] if mean.ndim == 1 else mean[None] if mean.ndim == 2 else mean
        if image.ndim != 3 or len(image) != shape[0]:
            raise InputError(
                f"The mean has the shape {list(mean.shape)}. Pass one value for each of the "
                f"{shape[0]} channels, or an image of the shape {list(shape)}."
            )
        if mean.ndim > 1 and image.shape != shape:
            image = resize_image(image.transpose(1, 2, 0), shape[1:]).transpose(2, 0, 1)
        self.mean[in_] = image

    def set_input_scale(self, in_: str, scale: float) -> None:
        self._shape(in_)
        self.input_scale[in_] = scale

    def preprocess(self, in_: str, data: Array) -> Array:
        """Returns a new array, and leaves `data` as it is."""
        size, result = self._shape(in_)[1:], np.array(data, np.float32)
        if result.shape[:2] != size:
            result = resize_image(result, size)
        if in_ in self.transpose:
            result = result.transpose(self.transpose[in_])
        if in_ in self.channel_swap:
            result = result[list(self.channel_swap[in_])]
        result *= self.raw_scale.get(in_, 1)
        result -= self.mean.get(in_, 0)
        result *= self.input_scale.get(in_, 1)
        return result

    def deprocess(self, in_: str, data: Array) -> Array:
        """Undoes `preprocess`, except for the resizing. `data` may be a batch of one."""
        axes, result = len(self._shape(in_)), np.array(data, np.result_type(data, np.float32))
        result = result.reshape(result.shape[-axes:])
        result /= self.input_scale.get(in_, 1)
        result += self.mean.get(in_, 0)
        result /= self.raw_scale.get(in_, 1)
        if in_ in self.channel_swap:
            result = result[np.argsort(self.channel_swap[in_])]
        if in_ in self.transpose:
            result = result.transpose(np.argsort(self.transpose[in_]))
        return result.squeeze()

    def _shape(self, in_: str) -> tuple[int, ...]:
        """Of one item of the batch."""
        if in_ not in self.inputs:
            raise InputError(f"{quoted(in_)} is none of the inputs: {listed(self.inputs)}.")
        return tuple(self.inputs[in_][1:])

    @staticmethod
    def _require_order(order: Sequence[int], count: int, method: str, what: str) -> None:
        if len(order) != count:
            raise InputError(f"{method} takes an order of the {count} {what}; got {list(order)}.")


def _floats(array: Array) -> list[float]:
    values: list[float] = array.astype(np.float64).ravel().tolist()
    return values
