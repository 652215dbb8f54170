"""LSTM and RNN. Their bottoms have time as the first axis, and the streams as the second."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdp.errors import InputError
from fastdp.netfile.layers.base import Layer, Shape, mismatch


class Recurrent(Layer):
    """Its bottoms are the input, a flag that is 0 where a sequence starts, and optionally an input
    that is the same at all times. With expose_hidden, the state comes in by further bottoms and
    leaves by further tops. No gradient passes through those.
    """

    section = "recurrent"
    bottom_count, top_count = (2, 5), (1, 3)
    state_count: ClassVar[int]
    gate_count: ClassVar[int]

    def setup(self, *bottoms: Shape) -> None:
        self.positive("num_output")
        param = self.param
        self._exposed = self.state_count if param.expose_hidden else 0
        inputs = len(bottoms) - self._exposed
        if inputs not in (2, 3) or len(self.tops) != 1 + self._exposed:
            raise InputError(
                f"with{'' if self._exposed else 'out'} expose_hidden it takes {2 + self._exposed} "
                f"or {3 + self._exposed} bottoms, and {1 + self._exposed} of tops."
            )
        self._has_static = inputs == 3
        # Where the last batch ended, and the next goes on. It is no buffer: each rank has its own.
        self.carried: list[Tensor] = []
        rows = self.gate_count * param.num_output
        self.add_blob("weight", (rows, math.prod(bottoms[0][2:])), param.weight_filler)
        self.add_blob("bias", (rows,), param.bias_filler)
        if self._has_static:
            self.add_blob("static_weight", (rows, math.prod(bottoms[2][1:])), param.weight_filler)
        self.add_blob("hidden_weight", (rows, param.num_output), param.weight_filler)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        x, flags, *others = bottoms
        if len(x) < 3 or flags != x[:2]:
            raise InputError(
                "its first bottom must be (times, streams, features), and its second (times, "
                f"streams); they are {list(x)} and {list(flags)}."
            )
        if self._has_static and others[0][:1] != x[1:2]:
            raise InputError(f"its third bottom needs a row for each of the {x[1]} streams.")
        state = (1, x[1], self.param.num_output)
        if any(shape != state for shape in others[self._has_static :]):
            raise InputError(f"its bottoms for the hidden state must be {list(state)}.")
        return [(*x[:2], self.param.num_output), *[state] * self._exposed]

    def compute(self, *tensors: Tensor) -> list[Tensor]:
        bottoms, blobs = tensors[: len(self.bottoms)], list(tensors[len(self.bottoms) :])
        self.top_shapes(*(tuple(bottom.shape) for bottom in bottoms))
        x, flags = bottoms[:2]
        driven = F.linear(x.flatten(2), blobs.pop(0), blobs.pop(0))
        if self._has_static:
            driven = driven + F.linear(bottoms[2].reshape(x.shape[1], -1), blobs.pop(0))
        hidden_weight, state, outputs = blobs.pop(0), self._first_state(bottoms), []
        for now, flag in zip(driven.unbind(), flags.detach()[..., None].unbind(), strict=True):
            state = self.advance(torch.addmm(now, state[0] * flag, hidden_weight.t()), state, flag)
            outputs.append(state[0])
        self.carried = [part.detach() for part in state]
        last = [part[None] for part in self.carried[: self._exposed]]
        return [self.read_out(torch.stack(outputs), *blobs), *last]

    def advance(self, gates: Tensor, state: Sequence[Tensor], flag: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def read_out(self, hidden: Tensor, *blobs: Tensor) -> Tensor:
        return hidden

    def _first_state(self, bottoms: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._exposed:
            return [bottom.detach()[0] for bottom in bottoms[-self._exposed :]]
        x, shape = bottoms[0], (bottoms[0].shape[1], self.param.num_output)
        if self.carried and self.carried[0].shape == shape:
            return [part.to(x) for part in self.carried]
        return [x.new_zeros(shape)] * self.state_count


class RNN(Recurrent):
    state_count = gate_count = 1

    def setup(self, *bottoms: Shape) -> None:
        super().setup(*bottoms)
        size = self.param.num_output
        self.add_blob("output_weight", (size, size), self.param.weight_filler)
        self.add_blob("output_bias", (size,), self.param.bias_filler)

    def advance(self, gates: Tensor, state: Sequence[Tensor], flag: Tensor) -> Sequence[Tensor]:
        return [gates.tanh()]

    def read_out(self, hidden: Tensor, *blobs: Tensor) -> Tensor:
        return F.linear(hidden, *blobs).tanh()


class LSTM(Recurrent):
    state_count, gate_count = 2, 4

    def advance(self, gates: Tensor, state: Sequence[Tensor], flag: Tensor) -> Sequence[Tensor]:
        return _lstm_step(gates, state[1], flag)


class LSTMUnit(Layer):
    """One step of an LSTM, for nets that are unrolled in the file."""

    bottom_count, top_count = (3, 3), (2, 2)

    def compute(self, cell: Tensor, gates: Tensor, flag: Tensor) -> Sequence[Tensor]:
        if cell.dim() != 3 or (gates.shape, flag.shape) != (
            (*cell.shape[:2], 4 * cell.shape[2]),
            cell.shape[:2],
        ):
            raise mismatch("it takes (1, N, D), (1, N, 4D) and (1, N)", cell, gates, flag)
        return _lstm_step(gates, cell, flag.detach()[..., None])[::-1]


def carried_by(model: nn.Module) -> dict[str, list[Tensor]]:
    """The state that each recurrent layer takes into the next batch, by its name in the model."""
    return {
        name: [part.cpu() for part in layer.carried]
        for name, layer in model.named_modules()
        if isinstance(layer, Recurrent)
    }


def carry_on(model: nn.Module, carried: Mapping[str, list[Tensor]]) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, Recurrent):
            layer.carried = carried.get(name, [])


def _lstm_step(gates: Tensor, cell: Tensor, flag: Tensor) -> Sequence[Tensor]:
    """The new hidden state and cell. Caffe's order of gates differs from torch's."""
    size = cell.shape[-1]
    openings, candidate = gates.split([3 * size, size], -1)
    enter, keep, leave = openings.sigmoid().chunk(3, -1)
    cell = torch.addcmul(enter * candidate.tanh(), keep * flag, cell)
    return leave * cell.tanh(), cell
