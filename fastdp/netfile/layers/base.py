"""What all layers share: their settings, their blobs, and the way to Caffe's own gradients."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastdp.errors import InputError
from fastdp.formats.block import Block
from fastdp.netfile.definition import Definition

Shape = tuple[int, ...]
MANY = 1 << 30


@dataclass(eq=False)
class Slot:
    """One of a layer's blobs. Of the layers that share it, only the first has it as an attribute.

    The others look it up there in every pass, since `.to()` replaces a buffer by a new tensor.
    """

    owner: "Layer"
    name: str
    shape: Shape
    # A filler, or the values themselves.
    initial: Block | Tensor
    is_learned: bool
    # lr_mult and decay_mult, where the file gives them.
    multipliers: dict[str, float] = field(default_factory=dict)

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = getattr(self.owner, self.name)
        return tensor


class Layer(nn.Module):
    """A subclass declares its blobs in `setup`, and has `compute(*bottoms, *blobs)`.

    `compute` returns one top or a sequence of them. It also runs on meta tensors, to find their
    shapes. Its InputError says only the cause: the graph adds the file and the layer.
    """

    # Its settings are in `<section>_param`.
    section: ClassVar[str] = ""
    # The least and the most that it takes.
    bottom_count: ClassVar[tuple[int, int]] = (1, 1)
    top_count: ClassVar[tuple[int, int]] = (1, 1)
    # Whether its tops are its bottom's memory in Caffe.
    is_view = False
    compute: Any

    def __init__(self, spec: Block, definition: Definition) -> None:
        super().__init__()
        self.spec = spec
        self.definition = definition
        self.name: str = spec.name
        self.param: Block = getattr(spec, f"{self.section}_param") if self.section else spec
        self.bottoms: list[str] = spec.bottom
        self.tops: list[str] = spec.top
        self.loss_weights: list[float] = spec.loss_weight
        self.phase: str = spec.phase if "phase" in spec else definition.phase
        self.is_in_place = bool(self.bottoms) and self.bottoms[:1] == self.tops[:1]
        # The shapes that this layer sees, which a PERMISSIVE owner's may differ from.
        self.blob_shapes: list[Shape] = []
        self.slots: list[Slot] = []

    @property
    def is_training(self) -> bool:
        return self.training and self.phase == "TRAIN"

    @property
    def blobs(self) -> list[Tensor]:
        return [
            slot.tensor if slot.shape == shape else slot.tensor.view(shape)
            for slot, shape in zip(self.slots, self.blob_shapes, strict=True)
        ]

    def setup(self, *bottoms: Shape) -> None:
        pass

    def link_blobs(self) -> None:
        """Called once the blobs have their tensors."""

    def add_blob(
        self, name: str, shape: Sequence[int], initial: Block | Tensor, is_learned: bool = True
    ) -> None:
        self.blob_shapes.append(tuple(shape))
        self.slots.append(Slot(self, name, tuple(shape), initial, is_learned))

    def forward(self, *bottoms: Tensor, **options: Any) -> Sequence[Tensor]:
        return _as_sequence(self.compute(*bottoms, *self.blobs, **options))

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        tensors = [torch.empty(shape, device="meta") for shape in (*bottoms, *self.blob_shapes)]
        return [tuple(top.shape) for top in _as_sequence(self.compute(*tensors))]

    def count_as_loss(self) -> None:
        """Its first top gets a loss weight of 1 unless the file gives one, and needs no name."""
        self.tops = self.tops or [""]
        self.loss_weights = self.loss_weights or [1.0, *[0.0] * (len(self.tops) - 1)]

    def force_multipliers(self, factor: float, *indices: int) -> None:
        """Sets lr_mult and decay_mult of some blobs, whatever the file says."""
        specs = list(self.spec.param)
        specs += [Block("ParamSpec")] * (len(self.slots) - len(specs))
        for index in indices:
            specs[index] = specs[index].changed(lr_mult=factor, decay_mult=factor)
        self.spec = self.spec.changed(param=specs)

    def positive(self, *names: str) -> None:
        for name in names:
            if getattr(self.param, name) < 1:
                raise InputError(f"{self.section}_param needs a {name} of 1 or more.")

    def extra_repr(self) -> str:
        return f"{', '.join(self.bottoms)} -> {', '.join(self.tops)}"


class ReadsTop(Layer):
    """In Caffe, its backward pass reads the top blob, even if a later layer has overwritten that.

    The graph then passes `final`, a list to which it adds what the blob holds in the end.
    """

    # Whether `gradient` differs from the derivative of `compute` in any case.
    has_own_gradient: ClassVar[bool] = False

    def gradient(self, diff: Tensor, bottom: Tensor, top: Tensor) -> Tensor:
        raise NotImplementedError

    def is_misled_by(self, later: list[Layer]) -> bool:
        """`later` are the layers that work in place on the top."""
        return bool(later)

    def forward(self, *bottoms: Tensor, **options: Any) -> Sequence[Tensor]:
        if options or self.has_own_gradient:
            return (_CaffeGradient.apply(self, options.get("final"), *bottoms),)
        return (self.compute(*bottoms),)


class _CaffeGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: ReadsTop, final: list[Tensor] | None, bottom: Tensor) -> Tensor:
        top: Tensor = layer.compute(bottom)
        ctx.layer, ctx.final = layer, final
        ctx.save_for_backward(bottom, top)
        return top

    @staticmethod
    def backward(ctx: Any, *diffs: Tensor) -> tuple[None, None, Tensor]:
        bottom, top = ctx.saved_tensors
        top = ctx.final[-1].reshape(top.shape) if ctx.final else top
        return None, None, ctx.layer.gradient(diffs[0], bottom, top)


class UsersError(Exception):
    """Carries an error of the user's code past the graph, which would drop its traceback."""


@contextlib.contextmanager
def users_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UsersError from error


def _as_sequence(tops: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return (tops,) if isinstance(tops, Tensor) else tops


def axis_of(shape: Sequence[int], axis: int) -> int:
    """Counts a negative axis from the end."""
    if not -len(shape) <= axis < len(shape):
        raise InputError(f"its bottom has the shape {list(shape)}, and so no axis {axis}.")
    return axis % len(shape)


def around(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """The number of elements before the axis, along it, and after it."""
    axis = axis_of(shape, axis)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def require_images(shape: Sequence[int]) -> None:
    if len(shape) != 4:
        raise InputError(
            f"its bottom must have four axes (batch, channels, height, width), not {list(shape)}."
        )


def mismatch(rule: str, *bottoms: Tensor) -> InputError:
    shapes = " and ".join(str(list(bottom.shape)) for bottom in bottoms)
    return InputError(f"{rule}; they have the shapes {shapes}.")
