"""Decoding an image, and `transform_param`: crop, subtract the mean, scale, mirror."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from fastdp.errors import InputError
from fastdp.extras import library
from fastdp.formats import binary
from fastdp.formats.block import OLD_TRANSFORM
from fastdp.messages import listed, quoted, warn
from fastdp.netfile.blob import Array
from fastdp.netfile.data.source import Source


def decode(
    data: bytes,
    name: str,
    is_color: bool | None,
    size: tuple[int, int] = (0, 0),
    is_label: bool = False,
) -> Array:
    """(channels, height, width) in BGR order. With `is_color` None, the channels are the file's.

    OpenCV does it, as in Caffe, since other libraries resize to other values.
    """
    cv2 = library("cv2")
    mode = {None: cv2.IMREAD_UNCHANGED, True: cv2.IMREAD_COLOR, False: cv2.IMREAD_GRAYSCALE}
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), mode[is_color])
    except cv2.error:
        image = None
    if image is None:
        raise InputError(f"{name} is damaged, or is not an image.")
    if all(size):
        method = cv2.INTER_NEAREST if is_label else cv2.INTER_LINEAR
        image = cv2.resize(image, size[::-1], interpolation=method)
    return np.atleast_3d(image).transpose(2, 0, 1)


class Transform:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._param = param = source.spec.transform_param
        self._mean: Array | None = None
        if param.mean_file and param.mean_value:
            raise InputError("transform_param takes mean_file or mean_value, not both.")
        if param.force_color and param.force_gray:
            raise InputError("transform_param takes force_color or force_gray, not both.")
        if param.mean_file:
            mean = binary.read_blob(source.definition.find(param.mean_file))
            self._mean = mean.reshape((1, 1, 1, *mean.shape)[-3:]) if mean.ndim < 4 else mean[0]
        own = [name for name in OLD_TRANSFORM if name in source.param]
        if own and source.section != "dense_image_data":
            warn(
                f"{source.spec.place}: layer {quoted(source.spec.name)}: like Caffe, fastdp "
                f"ignores {listed(own)} in {source.section}_param. Move that to transform_param."
            )

    def __call__(
        self, images: Sequence[Array], records: range, name: Callable[[int], str]
    ) -> torch.Tensor:
        """`name` tells, for a message, where the image at an index comes from."""
        param, crop = self._param, self._param.crop_size
        if crop or (self._mean is not None) or len({image.shape for image in images}) > 1:
            for index, image in enumerate(images):
                if problem := self._misfit(image.shape, images[0].shape):
                    raise InputError(f"{name(index)} is {list(image.shape)}, {problem}")
        if crop or param.mirror:
            draws = self._source.random(0, records.start).random((len(images), 3))
        if crop:
            batch = np.empty((len(images), len(images[0]), crop, crop), np.float32)
            for out, image, draw in zip(batch, images, draws, strict=True):
                room = np.subtract(image.shape[1:], crop)
                top, left = (
                    (draw[:2] * (room + 1)).astype(int) if self._source.is_training else room // 2
                )
                window = np.s_[:, top : top + crop, left : left + crop]
                np.subtract(
                    image[window],
                    0.0 if self._mean is None else self._mean[window],
                    out=out,
                    dtype=np.float32,
                )
        else:
            batch = np.array(images, np.float32)
            if self._mean is not None:
                batch -= self._mean
        if param.mean_value:
            if len(param.mean_value) not in (1, batch.shape[1]):
                raise InputError(
                    f"give one mean_value, or one for each of {batch.shape[1]} channels."
                )
            batch -= np.array(param.mean_value, np.float32)[:, None, None]
        if param.scale != 1:
            batch *= np.float32(param.scale)
        if param.mirror:
            flipped = draws[:, 2] < 0.5
            batch[flipped] = batch[flipped, ..., ::-1]
        return torch.from_numpy(batch)

    def _misfit(self, shape: tuple[int, ...], first: tuple[int, ...]) -> str:
        crop = self._param.crop_size
        if self._mean is not None and shape != self._mean.shape:
            return f"and the mean file is {list(self._mean.shape)}."
        if min(shape[1:]) < crop:
            return f"which is smaller than the crop_size of {crop}."
        if shape[0] != first[0] or (not crop and shape != first):
            return f"and the first of its batch is {list(first)}. Bring the images to one shape."
        return ""
