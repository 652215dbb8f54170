"""What a pass does around each layer: follow Caffe's work in place, fuse, and free memory.

Layers here never overwrite their bottoms. In Caffe they do, and where that changes what another
layer sees, the plan makes it see the same.
"""

from collections import Counter
from dataclasses import dataclass

from fastdp.messages import quoted, warn
from fastdp.netfile.layers.base import Layer, ReadsTop
from fastdp.netfile.layers.dense import Scale
from fastdp.netfile.layers.elementwise import ReLU
from fastdp.netfile.layers.normalization import BatchNorm


@dataclass(eq=False)
class Step:
    layer: Layer
    # The last layer that works in place on this one's top, if Caffe's gradient sees its values.
    overwriter: Layer | None = None
    # Other layers' bottoms that this one overwrites, since in Caffe they are the same memory.
    aliases: tuple[str, ...] = ()
    # A Scale layer that this BatchNorm can apply in the same pass.
    then: Layer | None = None
    # The blobs that nothing needs afterwards.
    frees: tuple[str, ...] = ()


def make(layers: list[Layer], outputs: list[str]) -> list[Step]:
    steps = [Step(layer) for layer in layers]
    _follow_overwrites(steps)
    needed = set(outputs)
    following: Step | None = None
    for step in reversed(steps):
        layer = step.layer
        step.frees = tuple({*layer.bottoms, *layer.tops, *step.aliases} - needed)
        needed.update(step.frees)
        if following and _can_fuse(step, following):
            step.then = following.layer
        following = step
    return steps


def _follow_overwrites(steps: list[Step]) -> None:
    # For each blob, the names of all that are the same memory in Caffe. The first stands for it.
    sharers: dict[str, list[str]] = {}
    unread = Counter(name for step in steps for name in step.layer.bottoms)
    read_so_far: set[str] = set()
    writers: dict[str, list[Step]] = {}
    for step in steps:
        layer = step.layer
        unread.subtract(layer.bottoms)
        if layer.is_view:
            for top in layer.tops:
                sharers[top] = sharers[layer.bottoms[0]]
                sharers[top].append(top)
            continue
        if layer.is_in_place:
            names, top = sharers[layer.tops[0]], layer.tops[0]
            # A name that no layer reads is dropped, which keeps a long chain of views linear.
            names[1:] = [x for x in names[1:] if x == top or x in read_so_far or unread[x]]
            step.aliases = tuple(x for x in names if x != top and (x in read_so_far or unread[x]))
        read_so_far.update(layer.bottoms[layer.is_in_place :])
        for top in layer.tops:
            writers.setdefault(sharers.setdefault(top, [top])[0], []).append(step)
        if step.aliases:
            _warn(layer, f"also overwrites {quoted(step.aliases[0])}, which is the same memory")
    for writing in writers.values():
        # One of each kind is enough to judge by, which keeps a long chain linear.
        later: dict[tuple[type, bool], Layer] = {}
        for step in reversed(writing):
            if isinstance(step.layer, ReadsTop) and step.layer.is_misled_by([*later.values()]):
                step.overwriter = writing[-1].layer
                _warn(
                    step.overwriter,
                    f"overwrites values that the gradient of {quoted(step.layer.name)} needs",
                )
            is_leaky = isinstance(step.layer, ReLU) and bool(step.layer.param.negative_slope)
            later[type(step.layer), is_leaky] = step.layer


def _warn(layer: Layer, harm: str) -> None:
    if layer.definition.phase == "TRAIN":
        warn(
            f"{layer.spec.place}: the layer {quoted(layer.name)} works in place, and so {harm}. "
            "fastdp repeats Caffe's result. For the true one, give that layer a top of its own."
        )


def _can_fuse(step: Step, following: Step) -> bool:
    layer, scale = step.layer, following.layer
    return (
        isinstance(layer, BatchNorm)
        and isinstance(scale, Scale)
        and scale.is_per_channel
        and scale.bottoms == scale.tops == layer.tops
        and not (scale.spec.propagate_down or layer.loss_weights or step.aliases)
    )
