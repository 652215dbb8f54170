"""Builds a net's layers in order: checks their bottoms, tops and shapes, and gives them blobs."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from fastdp.errors import InputError
from fastdp.formats.block import Block
from fastdp.messages import did_you_mean, printable, quoted
from fastdp.netfile import fillers, layers
from fastdp.netfile.definition import Definition
from fastdp.netfile.layers.base import MANY, Layer, Shape, Slot, UsersError

_MAX_ELEMENTS = 2**31 - 1  # Caffe's limit


@contextlib.contextmanager
def blamed(spec: Block, *also: type[Exception]) -> Iterator[None]:
    """Puts the file and the layer in front of an InputError, or of an error of the types `also`."""
    kinds: tuple[type[Exception], ...] = (InputError, *also)
    try:
        yield
    except UsersError as error:
        raise error.__cause__ or error from None
    except kinds as error:
        cause = printable(str(error).partition("\n")[0])
        raise InputError(f"{spec.place}: layer {quoted(spec.name)}: {cause}") from None


def build(definition: Definition, lenders: Sequence[Layer]) -> list[Layer]:
    """A layer takes the blobs of the one in `lenders` that has its name."""
    built: list[Layer] = []
    shapes: dict[str, Shape] = {}
    owners: dict[str, Slot] = {}
    namesakes = by_name(lenders)
    for spec in definition.net.layer:
        with blamed(spec, RuntimeError, IndexError):
            if definition.includes(spec):
                layer = layers.make(spec, definition)
                _connect(layer, shapes, definition)
                if layer.slots and namesakes.get(layer.name):
                    borrow(layer, namesakes[layer.name].pop(0))
                _give_blobs(layer, owners)
                layer.link_blobs()
                built.append(layer)
    if not built:
        raise InputError(f"{definition.source} has no layer for the phase {definition.phase}.")
    return built


def by_name(among: Sequence[Layer]) -> dict[str, list[Layer]]:
    """The layers that have blobs. Caffe lets several have one name."""
    found: dict[str, list[Layer]] = {}
    for layer in among:
        if layer.slots:
            found.setdefault(layer.name, []).append(layer)
    return found


def borrow(layer: Layer, lender: Layer) -> None:
    require_same_shapes(layer, lender)
    layer.slots = list(lender.slots)


def require_same_shapes(layer: Layer, lender: Layer) -> None:
    if layer.blob_shapes != lender.blob_shapes:
        raise InputError(
            f"its blobs have the shapes {[list(shape) for shape in layer.blob_shapes]}, and those "
            f"of its namesake in the net that it shares them with "
            f"{[list(shape) for shape in lender.blob_shapes]}."
        )


def _connect(layer: Layer, shapes: dict[str, Shape], definition: Definition) -> None:
    _check_count("bottom", len(layer.bottoms), layer.bottom_count)
    _check_count("top", len(layer.tops), layer.top_count)
    for name in layer.bottoms:
        if name not in shapes:
            raise InputError(
                f"unknown bottom {quoted(name)}: no earlier layer of the {definition.phase} net "
                f"has that top.{did_you_mean(name, shapes)}"
            )
    for index, name in enumerate(layer.tops):
        is_in_place = layer.bottoms[index : index + 1] == [name]
        if (name in shapes and not is_in_place) or name in layer.tops[:index]:
            raise InputError(
                f"its top {quoted(name)} is already the top of a layer in the {definition.phase} "
                "net. Give it another name, or include only one of the two in this phase."
            )
    if len(layer.spec.propagate_down) not in (0, len(layer.bottoms)):
        raise InputError("give one propagate_down for each bottom, or none.")
    bottoms = [shapes[name] for name in layer.bottoms]
    layer.setup(*bottoms)
    if len(layer.loss_weights) not in (0, len(layer.tops)):
        raise InputError("give one loss_weight for each top, or none.")
    tops = layer.top_shapes(*bottoms)
    if len(tops) < len(layer.tops):
        raise InputError(f"it names {len(layer.tops)} tops, and gives {len(tops)}.")
    for shape in (*tops, *layer.blob_shapes):
        if math.prod(shape) > _MAX_ELEMENTS:
            raise InputError(
                f"the shape {list(shape)} is over the limit of 2^31 values for a blob."
            )
    shapes.update((name, shape) for name, shape in zip(layer.tops, tops, strict=False) if name)


def _check_count(what: str, count: int, allowed: tuple[int, int]) -> None:
    least, most = allowed
    if not least <= count <= most:
        wanted = (
            least if least == most else f"{least} or more" if most == MANY else f"{least} to {most}"
        )
        raise InputError(f"it has {count} {what}{'s' * (count != 1)}, and takes {wanted}.")


def _give_blobs(layer: Layer, owners: dict[str, Slot]) -> None:
    specs, written = layer.spec.param, layer.spec.blobs
    if len(specs) > len(layer.slots) or len(written) not in (0, len(layer.slots)):
        count = max(len(specs), len(written))
        raise InputError(f"it has {len(layer.slots)} blobs, and the file describes {count}.")
    for index, shape in enumerate(layer.blob_shapes):
        spec, slot = specs[index] if index < len(specs) else Block("ParamSpec"), layer.slots[index]
        if slot.owner is layer and spec.name in owners:
            slot = layer.slots[index] = owners[spec.name]
            is_permissive = spec.share_mode == "PERMISSIVE"
            if math.prod(shape) != math.prod(slot.shape) or (
                shape != slot.shape and not is_permissive
            ):
                raise InputError(
                    f"it needs the shape {list(shape)} for the shared param {quoted(spec.name)}, "
                    f"which has {list(slot.shape)} in the layer {quoted(slot.owner.name)}."
                )
        elif slot.owner is layer:
            _allocate(slot, written[index] if written else None)
        if spec.name:
            owners.setdefault(spec.name, slot)
        if slot.owner.definition is layer.definition:  # a test net has no say in the training
            _set_multipliers(slot, spec)


def _allocate(slot: Slot, written: Block | None) -> None:
    if written:
        data = written.double_data or written.data
        if len(data) != math.prod(slot.shape):
            raise InputError(f"a blob of the shape {list(slot.shape)} has {len(data)} values.")
        values = torch.tensor(data, dtype=torch.float32).reshape(slot.shape)
    elif isinstance(slot.initial, Tensor):
        values = slot.initial
    else:
        values = fillers.filled(slot.shape, slot.initial)
    if slot.is_learned:
        slot.owner.register_parameter(slot.name, nn.Parameter(values))
    else:
        slot.owner.register_buffer(slot.name, values)


def _set_multipliers(slot: Slot, spec: Block) -> None:
    for name in ("lr_mult", "decay_mult"):
        if name in spec:
            factor = getattr(spec, name)
            if not 0 <= factor < math.inf:
                raise InputError(f"{name} must be 0 or more; got {factor:g}.")
            if slot.multipliers.setdefault(name, factor) != factor:
                raise InputError(
                    f"the shared param {quoted(spec.name)} has the {name} {factor:g} here, and "
                    f"{slot.multipliers[name]:g} in an earlier layer."
                )
    if slot.multipliers.get("lr_mult") == 0:
        slot.tensor.requires_grad_(False)
