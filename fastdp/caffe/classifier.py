"""caffe.Classifier: a deploy net that takes images, and gives each class's score."""

from collections.abc import Sequence

import numpy as np

from fastdp.caffe import io
from fastdp.caffe.net import FilePath, Net
from fastdp.errors import InputError
from fastdp.netfile.blob import Array
from fastdp.netfile.layers.python_layer import TEST


class Classifier(Net):
    """Images are resized to `image_dims`, and cropped to the input. The rest is for Transformer."""

    def __init__(
        self,
        model_file: FilePath,
        pretrained_file: FilePath,
        image_dims: Sequence[int] | None = None,
        mean: Array | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file)
        if not self.inputs or len(self.blobs[self.inputs[0]].shape) != 4:
            raise InputError(
                f"{self.model.definition.source} has no Input layer for a batch of images. "
                "Classifier needs the net's deploy file."
            )
        name, shape = self.inputs[0], self.blobs[self.inputs[0]].shape
        self.crop_dims = np.array(shape[2:])
        self.image_dims = image_dims if image_dims is not None and len(image_dims) else shape[2:]
        self.transformer = transformer = io.Transformer({name: shape})
        transformer.set_transpose(name, (2, 0, 1))
        if channel_swap is not None:
            transformer.set_channel_swap(name, channel_swap)
        if raw_scale is not None:
            transformer.set_raw_scale(name, raw_scale)
        if mean is not None:
            transformer.set_mean(name, mean)
        if input_scale is not None:
            transformer.set_input_scale(name, input_scale)

    def predict(self, inputs: Sequence[Array], oversample: bool = True) -> Array:
        """A row for each image: the mean over `io.oversample`'s ten crops, or else the centre's."""
        images = [io.resize_image(image, self.image_dims) for image in inputs]
        crops, name = io.oversample(images, self.crop_dims), self.inputs[0]
        centres = crops[4::10]
        batch = [self.transformer.preprocess(name, x) for x in (crops if oversample else centres)]
        scores = self.forward_all(None, **{name: np.stack(batch)})[self.outputs[0]]
        return scores.reshape(len(images), 10, -1).mean(1) if oversample else scores
