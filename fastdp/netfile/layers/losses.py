"""The loss layers, and Accuracy."""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdp.errors import InputError
from fastdp.formats import binary
from fastdp.netfile.layers.base import Layer, Shape, around, axis_of, mismatch

# Caffe takes the logarithm of no smaller probability. That bounds the loss, but not its gradient.
_SOFTMAX_FLOOR = torch.finfo(torch.float32).tiny
_FLOOR = 1e-20
_NO_LABEL = -(2**62)


class Loss(Layer):
    bottom_count, top_count = (2, 2), (0, 1)
    default_normalization: ClassVar[str] = "VALID"

    def setup(self, *bottoms: Shape) -> None:
        self.count_as_loss()
        options = self.spec.loss_param
        self.ignored: int | None = options.ignore_label if "ignore_label" in options else None
        self._normalization: str = self.default_normalization
        if "normalization" in options:
            self._normalization = options.normalization
        elif "normalize" in options:
            self._normalization = "VALID" if options.normalize else "BATCH_SIZE"

    def normalized(self, losses: Tensor, labels: Tensor) -> Tensor:
        """`labels` has a row for each item of the batch."""
        if self._normalization == "VALID" and self.ignored is not None:
            return losses.sum() / (labels != self.ignored).sum().clamp(min=1)
        count = {"BATCH_SIZE": len(labels), "NONE": 1}.get(self._normalization, labels.numel())
        return losses.sum() / max(count, 1)


class SoftmaxWithLoss(Loss):
    section = "softmax"
    top_count = (0, 2)

    def setup(self, *bottoms: Shape) -> None:
        super().setup(*bottoms)
        options, classes = self.spec.loss_param, around(bottoms[0], self.param.axis)[1]
        self._class_weights = None
        if options.weight_by_label_freqs:
            if len(options.class_weighting) != classes:
                raise InputError(f"give one class_weighting for each of the {classes} classes.")
            self._class_weights = _Constant(torch.tensor(options.class_weighting))

    def compute(self, x: Tensor, truth: Tensor) -> list[Tensor]:
        scores, labels = _by_class(x, truth, self.param.axis)
        ignored = _NO_LABEL if self.ignored is None else self.ignored
        if scores.shape[2] == 1:  # torch's quicker path
            losses = F.cross_entropy(
                scores.squeeze(2), labels.squeeze(1), ignore_index=ignored, reduction="none"
            )
        else:
            losses = F.cross_entropy(scores, labels, ignore_index=ignored, reduction="none")
        losses.detach().clamp_(max=-math.log(_SOFTMAX_FLOOR))
        if self._class_weights:
            weights = self._class_weights.on(x.device)
            losses = losses * weights[labels.clamp(0, len(weights) - 1)].view_as(losses)
        chances = [x.detach().softmax(self.param.axis)] if len(self.tops) == 2 else []
        return [self.normalized(losses, labels), *chances]


class InfogainLoss(Loss):
    """Since Caffe 1.0 its first bottom holds scores, and the softmax is part of the layer."""

    section = "infogain_loss"
    bottom_count, top_count = (2, 3), (0, 2)

    def setup(self, *bottoms: Shape) -> None:
        super().setup(*bottoms)
        if len(bottoms) == 2:
            if not self.param.source:
                raise InputError("it needs its matrix, as a third bottom or as a source.")
            matrix = binary.read_blob(self.definition.find(self.param.source))
            self._matrix = _Constant(torch.from_numpy(matrix))

    def compute(self, x: Tensor, truth: Tensor, matrix: Tensor | None = None) -> list[Tensor]:
        scores, labels = _by_class(x, truth, self.param.axis)
        classes = scores.shape[1]
        matrix = self._matrix.on(x.device) if matrix is None else matrix.detach()
        if matrix.numel() != classes**2:
            raise InputError(f"its matrix must be {classes} x {classes}, not {list(matrix.shape)}.")
        counts = labels != (_NO_LABEL if self.ignored is None else self.ignored)
        gains = F.embedding(labels * counts, matrix.reshape(classes, classes)) * counts[..., None]
        losses = -gains.transpose(1, 2) * _floored(scores.log_softmax(1), math.log(_FLOOR))
        return [self.normalized(losses, labels), x.detach().softmax(self.param.axis)]


class SigmoidCrossEntropyLoss(Loss):
    default_normalization = "BATCH_SIZE"

    def compute(self, x: Tensor, truth: Tensor) -> Tensor:
        scores, targets = _paired(x, truth.detach())
        losses = F.binary_cross_entropy_with_logits(scores, targets, reduction="none")
        if self.ignored is None:
            return self.normalized(losses, targets)
        labels = targets.long()
        return self.normalized(losses * (labels != self.ignored), labels)


class MultinomialLogisticLoss(Loss):
    def compute(self, x: Tensor, truth: Tensor) -> Tensor:
        chances, labels = _by_row(x, truth)
        return -_floored(chances.gather(1, labels), _FLOOR).log().sum() / len(x)


class EuclideanLoss(Loss):
    def compute(self, x: Tensor, truth: Tensor) -> Tensor:
        return F.mse_loss(*_paired(x, truth), reduction="sum") / (2 * len(x))


class HingeLoss(Loss):
    section = "hinge_loss"

    def compute(self, x: Tensor, truth: Tensor) -> Tensor:
        scores, labels = _by_row(x, truth)
        margins = (1 + scores * torch.ones_like(scores).scatter(1, labels, -1)).relu()
        return (margins if self.param.norm == "L1" else margins.square()).sum() / len(x)


class ContrastiveLoss(Loss):
    section = "contrastive_loss"
    bottom_count = (3, 3)

    def compute(self, first: Tensor, second: Tensor, truth: Tensor) -> Tensor:
        squared = torch.sub(*_paired(first, second)).square().sum(1)
        is_similar = _by_row(first, truth)[1].squeeze(1) != 0
        if self.param.legacy_version:
            apart = (self.param.margin - squared).relu()
        else:
            distance = squared.detach().sqrt()
            gap = (self.param.margin - distance).relu()
            # The derivative of gap² by distance², with Caffe's guard against a distance of 0.
            apart = gap.square() - gap / (distance + 1e-4) * (squared - squared.detach())
        return torch.where(is_similar, squared, apart).sum() / (2 * len(first))


class Accuracy(Layer):
    section = "accuracy"
    bottom_count, top_count = (2, 2), (1, 2)

    def compute(self, x: Tensor, truth: Tensor) -> list[Tensor]:
        param = self.param
        scores, labels = _by_class(x.detach(), truth, param.axis)
        classes = scores.shape[1]
        if not 1 <= param.top_k <= classes:
            raise InputError(f"top_k must be from 1 to the {classes} classes; got {param.top_k}.")
        counts = labels != (param.ignore_label if "ignore_label" in param else _NO_LABEL)
        # ENet's file leaves out ignore_label here. Caffe counts a label of no class as a miss.
        known = labels.clamp(0, classes - 1)
        own = scores.gather(1, known.unsqueeze(1))
        # Of equal scores, Caffe ranks the later class first.
        is_later = torch.arange(classes, device=x.device).unsqueeze(1) > known.unsqueeze(1)
        ahead = torch.where(is_later, scores >= own, scores > own).sum(1)
        valid = counts & (known == labels)
        hits = valid & (ahead < param.top_k)
        tops = [hits.sum() / counts.sum().clamp(min=1)]
        if len(self.tops) == 2:
            right, seen = (
                x.new_zeros(classes).index_add(0, known.flatten(), mask.flatten().to(x.dtype))
                for mask in (hits, valid)
            )
            tops.append(right / seen.clamp(min=1))
        return tops


class _Constant:
    """A tensor that is no part of the weights, with a copy on each device that asks for one."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._copies: dict[torch.device, Tensor] = {}

    def on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = self._tensor.to(device)
        return self._copies[device]


def _by_class(x: Tensor, truth: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The scores as (items, classes, places), and the labels as (items, places)."""
    items, classes, places = around(x.shape, axis)
    if truth.numel() != items * places:
        rule = f"its second bottom needs a label for each of {items * places} predictions"
        raise mismatch(rule, x, truth)
    return x.reshape(items, classes, places), truth.reshape(items, places).long()


def _by_row(x: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    rows = x.shape[axis_of(x.shape, 0)]
    if truth.numel() != rows:
        raise mismatch("its last bottom needs a label for each row of the first", x, truth)
    return x.reshape(rows, -1), truth.reshape(rows, 1).long()


def _paired(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    if not x.dim() or x.shape[:1] != y.shape[:1] or x.numel() != y.numel():
        raise mismatch("its bottoms need the same batch size and number of values", x, y)
    return x.reshape(len(x), -1), y.reshape(len(x), -1)


def _floored(x: Tensor, floor: float) -> Tensor:
    """The gradient passes as if there were no floor."""
    return x - x.detach() + x.detach().clamp(min=floor)
