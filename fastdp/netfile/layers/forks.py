"""Small layers of Caffe's forks, written from their sources. No recording of a fork backs them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdp.errors import InputError
from fastdp.formats.block import Block
from fastdp.netfile import fillers
from fastdp.netfile.layers.base import Layer, Shape, axis_of, mismatch, require_images
from fastdp.netfile.layers.convolution import Convolution
from fastdp.netfile.layers.normalization import batch_norm

_FIELDS_OF_TSN = {"slope_filler", "bias_filler", "momentum", "eps", "frozen"}


def namesake(spec: Block) -> type[Layer] | None:
    """A fork's own layer, where it has the type of another and only its fields tell."""
    if spec.type == "BN" and _FIELDS_OF_TSN & spec.bn_param.given.keys():
        return TsnBN
    if spec.type == "BatchNorm":
        param = spec.batch_norm_param
        if param.scale_bias or "scale_filler" in param or "bias_filler" in param:
            return NvidiaBatchNorm
    return None


class TsnBN(Layer):
    """The BN of TSN and PSPNet, which keeps moving averages. `frozen` also stops the learning."""

    section = "bn"

    def setup(self, *bottoms: Shape) -> None:
        param = self.param
        if others := param.given.keys() - _FIELDS_OF_TSN:
            raise InputError(f"it has fields of TSN's BN, and {min(others)} of ENet's.")
        shape = (1, bottoms[0][axis_of(bottoms[0], 1)], 1, 1)
        self.add_blob("weight", shape, param.slope_filler)
        self.add_blob("bias", shape, param.bias_filler)
        self.add_blob("mean", shape, fillers.constant(0), is_learned=False)
        self.add_blob("variance", shape, fillers.constant(float(param.frozen)), is_learned=False)
        if param.frozen:
            self.force_multipliers(0, 0, 1)

    def compute(self, x: Tensor, *blobs: Tensor) -> Tensor:
        param = self.param
        scale, bias, means, variances = (blob.view(-1) for blob in blobs)
        if param.frozen or not self.is_training:
            return F.batch_norm(x, means, variances, scale, bias, eps=param.eps)
        y, mean, unbiased = batch_norm(x, scale, bias, param.eps)
        means.lerp_(mean, 1 - param.momentum)
        variances.lerp_(unbiased * (1 - len(mean) / x.numel()), 1 - param.momentum)
        return y


class NvidiaBatchNorm(Layer):
    """With scale_bias. Its statistics are averages, not sums, so the third blob is unused."""

    section = "batch_norm"

    def setup(self, *bottoms: Shape) -> None:
        param, shape = self.param, (bottoms[0][axis_of(bottoms[0], 1)],)
        zero, one = fillers.constant(0), fillers.constant(1)
        self.add_blob("mean", shape, zero, is_learned=False)
        self.add_blob("variance", shape, zero, is_learned=False)
        self.add_blob("correction", (1,), one, is_learned=False)
        self.add_blob("weight", shape, param.scale_filler if "scale_filler" in param else one)
        self.add_blob("bias", shape, param.bias_filler)
        self.force_multipliers(1, 3, 4)

    def compute(self, x: Tensor, *blobs: Tensor) -> Tensor:
        means, variances, _, scale, bias = blobs
        eps = max(self.param.eps, 1e-5)
        if self.param.use_global_stats or not self.is_training:
            return F.batch_norm(x, means, variances, scale, bias, eps=eps)
        y, mean, variance = batch_norm(x, scale, bias, eps)
        # The averages start at the first batch's values.
        share = torch.where(variances.any(), 1 - self.param.moving_average_fraction, 1.0)
        means.lerp_(mean, share.to(mean.dtype))
        variances.lerp_(variance, share.to(mean.dtype))
        return y


class ConvolutionDepthwise(Convolution):
    def setup(self, *bottoms: Shape) -> None:
        require_images(bottoms[0])
        channels = bottoms[0][1]
        if self.param.num_output not in (0, channels):
            raise InputError(f"num_output must be its bottom's number of channels, {channels}.")
        self.param = self.param.changed(num_output=channels, group=channels)
        super().setup(*bottoms)


class Axpy(Layer):
    """SENet's a * x + y, where `a` has one value for each image and channel."""

    bottom_count = (3, 3)

    def compute(self, a: Tensor, x: Tensor, y: Tensor) -> Tensor:
        if x.shape != y.shape or a.shape[:2] != x.shape[:2] or a.shape[2:].numel() != 1:
            raise mismatch("it takes (N, C), and two bottoms of (N, C, H, W)", a, x, y)
        return torch.addcmul(y, a.reshape(*x.shape[:2], *[1] * (x.dim() - 2)), x)


class Interp(Layer):
    """DeepLab's bilinear resizing, which keeps the corners. A second bottom may give the size."""

    section = "interp"
    bottom_count = (1, 2)

    def setup(self, *bottoms: Shape) -> None:
        param = self.param
        self.positive("zoom_factor", "shrink_factor")
        if max(param.pad_beg, param.pad_end) > 0:
            raise InputError("pad_beg and pad_end can only crop, so they must be 0 or less.")
        self._has_factor = "zoom_factor" in param or "shrink_factor" in param
        if len(bottoms) == 1 and not self._has_factor:
            self.positive("height", "width")

    def compute(self, x: Tensor, like: Tensor | None = None) -> Tensor:
        param = self.param
        require_images(x.shape)
        if param.pad_beg or param.pad_end:
            x = F.pad(x, (param.pad_beg, param.pad_end) * 2)
        size = [param.height, param.width]
        if like is not None:
            require_images(like.shape)
            size = list(like.shape[2:])
        elif self._has_factor:
            size = [(n - 1) // param.shrink_factor * param.zoom_factor + 1 for n in x.shape[2:]]
        return F.interpolate(x, size, mode="bilinear", align_corners=True)


class Normalize(Layer):
    """SSD's: a Euclidean norm of 1 for each image or pixel, and then a learned scale."""

    section = "norm"

    def setup(self, *bottoms: Shape) -> None:
        param, channels = self.param, bottoms[0][axis_of(bottoms[0], 1)]
        filler = param.scale_filler if "scale_filler" in param else fillers.constant(1)
        self.add_blob("weight", () if param.channel_shared else (channels,), filler)

    def compute(self, x: Tensor, scale: Tensor) -> Tensor:
        axes = list(range(1, x.dim())) if self.param.across_spatial else [1]
        factor = x.square().sum(axes, keepdim=True).add(self.param.eps).rsqrt()
        return x * factor * scale.view(-1, *[1] * (x.dim() - 2))


class Permute(Layer):
    """The axes that `order` leaves out follow in their own order."""

    section = "permute"

    def compute(self, x: Tensor) -> Tensor:
        order = [*self.param.order, *(n for n in range(x.dim()) if n not in self.param.order)]
        if len(order) != x.dim():
            raise InputError(f"order may name each axis of {list(x.shape)} once, and no other.")
        return x.permute(order).contiguous()


class ShuffleChannel(Layer):
    section = "shuffle_channel"

    def compute(self, x: Tensor) -> Tensor:
        group, channels = self.param.group, x.shape[axis_of(x.shape, 1)]
        if not group or channels % group:
            raise InputError(f"group ({group}) must divide the bottom's {channels} channels.")
        return x.view(len(x), group, -1, *x.shape[2:]).transpose(1, 2).reshape(x.shape)
