"""The layers of ENet's fork of Caffe. No recording of that fork backs them."""

import ast

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdp.errors import InputError
from fastdp.messages import quoted
from fastdp.netfile.layers.base import Layer, Shape, mismatch, require_images
from fastdp.netfile.layers.normalization import batch_norm


class BN(Layer):
    """It keeps no statistics: for inference, ENet's tools fold them into the scale and shift."""

    section = "bn"
    top_count = (1, 3)

    def setup(self, *bottoms: Shape) -> None:
        require_images(bottoms[0])
        shape = (1, bottoms[0][1], 1, 1)
        self.add_blob("weight", shape, self.param.scale_filler)
        self.add_blob("bias", shape, self.param.shift_filler)

    def compute(self, x: Tensor, scale: Tensor, shift: Tensor) -> list[Tensor]:
        if self.param.bn_mode == "INFERENCE":
            tops = [torch.addcmul(shift, x, scale)]
        else:
            tops = [batch_norm(x, scale.flatten(), shift.flatten(), 1e-9)[0]]
        if len(self.tops) > 1:
            variance, mean = torch.var_mean(x.detach(), (0, 2, 3), correction=0, keepdim=True)
            tops += mean, variance
        return tops


class Upsample(Layer):
    """Puts each value where the mask of a MAX pooling says that it came from."""

    section = "upsample"
    bottom_count = (2, 2)

    def compute(self, x: Tensor, mask: Tensor) -> Tensor:
        require_images(x.shape)
        if x.shape != mask.shape:
            raise mismatch("its bottom and the mask must have one shape", x, mask)
        param = self.param
        height = param.upsample_h or x.shape[2] * (param.scale_h or param.scale) - param.pad_out_h
        width = param.upsample_w or x.shape[3] * (param.scale_w or param.scale) - param.pad_out_w
        canvas = x.new_zeros(*x.shape[:2], height * width)
        canvas = canvas.scatter(2, mask.flatten(2).long(), x.flatten(2))
        return canvas.view(*x.shape[:2], height, width)


class SpatialDropout(Layer):
    """Stands in for the Python layer that comes with the fork, which only Python 2 can run."""

    section = "python"
    stands_for = ("spatial_dropout", "SpatialDropoutLayer")

    def setup(self, *bottoms: Shape) -> None:
        require_images(bottoms[0])
        try:
            settings = ast.literal_eval(self.param.param_str)
            self._ratio, self._drops = float(settings["p"]), settings["phase"] == "TRAIN"
        except (SyntaxError, ValueError, TypeError, KeyError):
            self._ratio = -1
        if not 0 <= self._ratio < 1:
            raise InputError(
                "param_str must be like \"{'phase': 'TRAIN', 'p': '0.1'}\"; got "
                f"{quoted(self.param.param_str)}."
            )

    def compute(self, x: Tensor) -> Tensor:
        # The original follows param_str, not the net's phase, and scales in either case.
        return F.dropout2d(x, self._ratio) if self._drops else x / (1 - self._ratio)
