"""The layers of Faster R-CNN's fork of Caffe. No recording of that fork backs them."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastdp.errors import InputError
from fastdp.netfile.blob import Array
from fastdp.netfile.layers.base import Layer, Shape, mismatch, require_images

# The most values that are copied at once, to find their maxima.
_PIECE = 1 << 24


class ROIPooling(Layer):
    """Each row of its second bottom is an image's index and a box: left, top, right, bottom."""

    section = "roi_pooling"
    bottom_count = (2, 2)

    def setup(self, *bottoms: Shape) -> None:
        self.positive("pooled_h", "pooled_w")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        x, boxes = bottoms
        require_images(x)
        if not boxes or math.prod(boxes[1:]) != 5:
            raise InputError(f"its second bottom needs five values a row; it is {list(boxes)}.")
        return [(boxes[0], x[1], self.param.pooled_h, self.param.pooled_w)]

    def compute(self, x: Tensor, boxes: Tensor) -> Tensor:
        (shape,) = self.top_shapes(tuple(x.shape), tuple(boxes.shape))
        count, channels, height, width = x.shape
        rois = boxes.detach().float().cpu().numpy().reshape(-1, 5)
        if not np.isfinite(rois).all() or ((rois[:, 0] < 0) | (rois[:, 0] >= count)).any():
            raise InputError(f"each box must be finite, and name one of the {count} images.")
        scaled = rois[:, 1:] * np.float32(self.param.spatial_scale)
        corners = np.trunc(scaled + np.copysign(0.5, scaled, dtype=np.float64)).astype(np.int64)
        top, tall = _bins(corners[:, 1], corners[:, 3], shape[2], height)
        left, wide = _bins(corners[:, 0], corners[:, 2], shape[3], width)
        rows = rois[:, :1].astype(np.int64) * height + top
        starts, tall, wide = np.broadcast_arrays(
            rows[:, :, None] * width + left[:, None], tall[:, :, None], wide[:, None]
        )
        # A row for each pixel, and one of zeros for the bins that lie outside the image.
        table = F.pad(x.permute(0, 2, 3, 1).reshape(-1, channels), (0, 0, 0, 1))
        places = _places_of_maxima(
            table.detach(), width, starts.ravel(), tall.ravel(), wide.ravel()
        )
        pooled = table.gather(0, places).view(shape[0], *shape[2:], channels)
        return pooled.permute(0, 3, 1, 2).contiguous()


def _bins(first: Array, last: Array, count: int, extent: int) -> tuple[Array, Array]:
    """Along one axis: where each bin of each box starts, and its size inside the image."""
    # In float32, whose rounding decides where some bins end.
    size = np.maximum(last - first + 1, 1).astype(np.float32) / np.float32(count)
    edges = np.arange(count + 1, dtype=np.float32) * size[:, None]
    starts, ends = (
        (side.astype(np.int64) + first[:, None]).clip(0, extent)
        for side in (np.floor(edges[:, :-1]), np.ceil(edges[:, 1:]))
    )
    return starts, ends - starts


def _places_of_maxima(table: Tensor, width: int, starts: Array, tall: Array, wide: Array) -> Tensor:
    """For each bin and channel, a row of `table`. Bins of one size are searched together."""
    device, channels = table.device, table.shape[1]
    places = torch.full((len(starts), channels), len(table) - 1, device=device)
    sizes = np.where((tall > 0) & (wide > 0), tall * (width + 1) + wide, 0)
    for size in np.unique(sizes[sizes > 0]):
        rows, columns = divmod(size, width + 1)
        offsets = (np.arange(rows)[:, None] * width + np.arange(columns)).ravel()
        bins, step = np.flatnonzero(sizes == size), max(_PIECE // (offsets.size * channels), 1)
        for first in range(0, len(bins), step):
            part = bins[first : first + step]
            pixels = torch.from_numpy(starts[part, None] + offsets).to(device)
            best = F.embedding(pixels, table).max(1).indices
            places.index_copy_(0, torch.from_numpy(part).to(device), pixels.gather(1, best))
    return places


class SmoothL1Loss(Layer):
    """A third bottom weights the differences, and a fourth their losses."""

    section = "smooth_l1_loss"
    bottom_count, top_count = (2, 4), (0, 1)

    def setup(self, *bottoms: Shape) -> None:
        self.count_as_loss()
        if not self.param.sigma > 0:
            raise InputError(f"sigma must be above 0; got {self.param.sigma:g}.")

    def compute(self, x: Tensor, *others: Tensor) -> Tensor:
        if not x.dim() or any(other.numel() != x.numel() for other in others):
            raise mismatch("its bottoms need the same number of values", x, *others)
        target, *weights = (other.reshape(x.shape) for other in others)
        gap = (x - target) * weights[0].detach() if weights else x - target
        knee = 1 / self.param.sigma**2
        losses = F.smooth_l1_loss(gap, torch.zeros_like(gap), reduction="none", beta=knee)
        if len(weights) == 2:
            losses = losses * weights[1].detach()
        return losses.sum() / max(len(x), 1)
