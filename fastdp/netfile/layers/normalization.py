"""BatchNorm, LRN and MVN."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdp.errors import InputError
from fastdp.netfile import fillers
from fastdp.netfile.layers.base import Layer, ReadsTop, Shape, axis_of, require_images
from fastdp.netfile.layers.elementwise import Activation


def batch_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalises by the batch's statistics. Also returns its mean and unbiased variance."""
    dtype = torch.float32 if scale is None else scale.dtype
    mean, variance = (x.new_zeros(x.shape[1], dtype=dtype) for _ in range(2))
    if x.numel() == x.shape[1]:  # torch refuses a single value
        y = x * 0 if bias is None else x * 0 + bias.view_as(x)
        return y, x.detach().flatten(), variance
    eps = eps or torch.finfo(torch.float32).tiny  # torch refuses 0, which Caffe takes
    return F.batch_norm(x, mean, variance, scale, bias, True, 1.0, eps), mean, variance


class BatchNorm(Layer):
    """Its blobs are decaying sums: of the batches' means, of their variances, and of ones."""

    section = "batch_norm"

    def setup(self, *bottoms: Shape) -> None:
        if not self.param.eps >= 0:
            raise InputError(f"eps must be 0 or more; got {self.param.eps:g}.")
        channels, zero = bottoms[0][axis_of(bottoms[0], 1)], fillers.constant(0)
        for name, size in (("mean_sum", channels), ("variance_sum", channels), ("weight_sum", 1)):
            self.add_blob(name, (size,), zero, is_learned=False)

    def compute(self, x: Tensor, *sums: Tensor, then: Layer | None = None) -> Tensor:
        """`then` is a Scale layer to apply in the same pass."""
        param = self.param
        scale, bias = (*then.blobs, None)[:2] if then else (None, None)
        means, variances, weight = sums
        if param.use_global_stats if "use_global_stats" in param else not self.is_training:
            share = torch.where(weight == 0, 0, 1 / weight)
            y = F.batch_norm(x, means * share, variances * share, scale, bias, eps=param.eps)
        else:
            y, mean, variance = batch_norm(x, scale, bias, param.eps)
            for total, term in ((means, mean), (variances, variance)):
                torch.add(term, total, alpha=param.moving_average_fraction, out=total)
            weight.mul_(param.moving_average_fraction).add_(1)
        return y


class LRN(Activation):
    section = "lrn"
    has_own_gradient = True  # for speed

    def setup(self, *bottoms: Shape) -> None:
        require_images(bottoms[0])
        if self.param.local_size % 2 == 0:
            raise InputError(f"local_size must be odd; got {self.param.local_size}.")
        self._is_across = self.param.norm_region == "ACROSS_CHANNELS"
        self._alpha = self.param.alpha / self.param.local_size ** (1 if self._is_across else 2)

    def compute(self, x: Tensor) -> Tensor:
        return self._factor(self._base(x)).mul_(x)

    def gradient(self, diff: Tensor, bottom: Tensor, top: Tensor) -> Tensor:
        base = self._base(bottom)
        shared = self._local_sum((top * diff).div_(base))
        weight = -2 * self._alpha * self.param.beta
        return self._factor(base).mul_(diff).addcmul_(bottom, shared, value=weight)

    def is_misled_by(self, later: list[Layer]) -> bool:
        return self._is_across and super().is_misled_by(later)

    def _base(self, x: Tensor) -> Tensor:
        offset = self.param.k if self._is_across else 1  # within a channel, Caffe ignores k
        return self._local_sum(x * x).mul_(self._alpha).add_(offset)

    def _factor(self, base: Tensor) -> Tensor:
        """base ** -beta, in its place. `pow` takes several times as long."""
        return base.log_().mul_(-self.param.beta).exp_()

    def _local_sum(self, x: Tensor) -> Tensor:
        size = self.param.local_size
        if not self._is_across:
            return F.avg_pool2d(x, size, 1, size // 2, divisor_override=1)
        total = x.clone()
        for shift in range(1, size // 2 + 1):
            total[:, shift:].add_(x[:, :-shift])
            total[:, :-shift].add_(x[:, shift:])
        return total


class MVN(ReadsTop):
    section = "mvn"
    # Caffe adds eps to the deviation, and derives as if it had added it to the variance.
    has_own_gradient = True

    def compute(self, x: Tensor) -> Tensor:
        centred = self._centred(x)
        if self.param.normalize_variance:
            centred = centred / self._deviation(centred)
        return centred.reshape(*x.shape, *[1] * (4 - x.dim()))  # Caffe gives it four axes

    def gradient(self, diff: Tensor, bottom: Tensor, top: Tensor) -> Tensor:
        rows = self._centred(diff)
        if self.param.normalize_variance:
            along = self._rows(diff * top).mean(1, keepdim=True)
            rows = (rows - self._rows(top) * along) / self._deviation(self._centred(bottom))
        return rows.reshape(bottom.shape)

    def is_misled_by(self, later: list[Layer]) -> bool:
        return bool(self.param.normalize_variance and later)

    def _rows(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[: 1 if self.param.across_channels else 2].numel(), -1)

    def _centred(self, x: Tensor) -> Tensor:
        rows = self._rows(x)
        return rows - rows.mean(1, keepdim=True)

    def _deviation(self, centred: Tensor) -> Tensor:
        return centred.square().mean(1, keepdim=True).sqrt().add(self.param.eps)
