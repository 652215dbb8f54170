"""Nets written in Python: `n.conv = layers.Convolution(n.data, ...)`, and then `n.to_proto()`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fastdp.caffe.proto import caffe_pb2
from fastdp.errors import InputError
from fastdp.formats import spelling
from fastdp.messages import quoted

# The field of a layer that has each type's own settings, such as "inner_product_param".
_SECTIONS = {
    field.message_type.name.removesuffix("Parameter"): field.name
    for field in caffe_pb2.LayerParameter.DESCRIPTOR.fields
    if field.name.endswith("_param")
} | dict.fromkeys(("Deconvolution", "ConvolutionDepthwise", "Im2col"), "convolution_param")
_SECTIONS |= dict.fromkeys(("LSTM", "RNN"), "recurrent_param")


class Function:
    """A layer. Beside its fields, `params` may have `ntop` and `in_place`."""

    def __init__(self, type_name: str, inputs: Iterable["Top"], params: Mapping[str, Any]) -> None:
        self.type_name, self.inputs, self.params = type_name, tuple(inputs), dict(params)
        for index, bottom in enumerate(self.inputs):
            if not isinstance(bottom, Top):
                raise TypeError(
                    f"Bottom {index} of {type_name} is a {type(bottom).__name__}. Pass the top of "
                    "another layer."
                )
        self.ntop: int = self.params.pop("ntop", 1)
        self.in_place: bool = self.params.pop("in_place", False)
        self.tops = tuple(Top(self, index) for index in range(self.ntop))


class Top:
    """The top of `fn` with the index `n`."""

    def __init__(self, fn: Function, n: int) -> None:
        self.fn, self.n = fn, n

    def to_proto(self) -> Any:
        return to_proto(self)


class NetSpec:
    """Assigning a top to an attribute or an item names it. A layer has its first top's name."""

    tops: dict[str, Top | Function]

    def __init__(self) -> None:
        vars(self)["tops"] = {}

    def __setitem__(self, name: str, top: Top | Function) -> None:
        self.tops[name] = top

    def __getitem__(self, name: str) -> Any:
        return self.tops[name]

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("tops", ()):
            raise AttributeError(f"This NetSpec has no top {quoted(name)}.")
        return self.tops[name]

    __setattr__ = __setitem__
    __delattr__ = __delitem__

    def __iter__(self) -> Iterator[str]:
        return iter(self.tops)

    def keys(self) -> list[str]:
        return list(self.tops)

    def update(self, tops: Mapping[str, Top | Function]) -> None:
        self.tops.update(tops)

    def to_proto(self) -> Any:
        """A NetParameter, whose str() is a net file."""
        for name, top in self.tops.items():
            if not isinstance(top, Top | Function):
                raise InputError(
                    f"{quoted(name)} is a {type(top).__name__}. Give each top a name of its own."
                )
        return _net(self.tops.values(), {top: name for name, top in self.tops.items()})


def to_proto(*tops: Top) -> Any:
    """A NetParameter with all that these tops need. Names are the type and a number."""
    return _net(tops, {})


def _net(ends: Iterable[Top | Function], names: dict[Top | Function, str]) -> Any:
    net, counts, written = caffe_pb2.NetParameter(), Counter[str](), dict[Function, Any]()

    def name_of(item: Top | Function, kind: str) -> str:
        if item not in names:
            counts[kind] += 1
            names[item] = f"{kind}{counts[kind]}"
        return names[item]

    for fn in _in_order(ends):
        layer = written[fn] = net.layer.add(type=fn.type_name)
        layer.bottom.extend(written[bottom.fn].top[bottom.n] for bottom in fn.inputs)
        layer.top.extend(
            layer.bottom if fn.in_place else [name_of(top, fn.type_name) for top in fn.tops]
        )
        layer.name = name_of(fn.tops[0] if fn.tops else fn, fn.type_name)
        own = getattr(layer, _SECTIONS[fn.type_name]) if fn.type_name in _SECTIONS else layer
        for name, value in fn.params.items():
            is_own = name in own.DESCRIPTOR.fields_by_name or not hasattr(layer, name)
            assign_proto(own if is_own else layer, name, value)
    return net


def _in_order(ends: Iterable[Top | Function]) -> Iterator[Function]:
    """Each layer after those of its bottoms. It does not recurse, since nets can be deep."""
    done: set[Function] = set()
    for end in ends:
        path = [end.fn if isinstance(end, Top) else end]
        while path:
            if earlier := next((x.fn for x in path[-1].inputs if x.fn not in done), None):
                path.append(earlier)
            elif (fn := path.pop()) not in done:
                done.add(fn)
                yield fn


def assign_proto(proto: Any, name: str, val: Any) -> None:
    """A dict sets a block, and a list or a single value sets a field that repeats."""
    fields = proto.DESCRIPTOR.fields_by_name
    if name not in fields:
        raise AttributeError(
            f"{proto.DESCRIPTOR.name} has no field {quoted(name)}."
            f"{spelling.correction(name, fields)}"
        )
    field, target = fields[name], getattr(proto, name)
    is_list = field.is_repeated and isinstance(val, list | tuple | np.ndarray)
    for value in val if is_list else [val]:
        if field.message_type:
            block = target.add() if field.is_repeated else target
            if not isinstance(value, Mapping):
                block.CopyFrom(value)
                continue
            for key, inner in value.items():
                assign_proto(block, key, inner)
            continue
        value = value.item() if isinstance(value, np.generic) else value
        if field.is_repeated:
            target.append(value)
        else:
            setattr(proto, name, value)


class Layers:
    """`layers.Type(*bottoms, **fields)` returns the top, several, or the layer if it has none."""

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        if type_name.startswith("__"):
            raise AttributeError(type_name)

        def make(*bottoms: Top, **params: Any) -> Any:
            fn = Function(type_name, bottoms, params)
            return fn.tops[0] if fn.ntop == 1 else fn.tops or fn

        return make


class Parameters:
    """The values of enums, as in `params.Pooling.MAX`."""

    def __getattr__(self, type_name: str) -> Any:
        return getattr(caffe_pb2, f"{type_name}Parameter")


layers = Layers()
params = Parameters()
