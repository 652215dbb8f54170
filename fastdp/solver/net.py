"""Net: the model, its loss and its data; what a net file is to Caffe."""

import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastdp import torch_compat
from fastdp.errors import InputError
from fastdp.messages import listed, quoted
from fastdp.netfile.graph import Graph
from fastdp.solver.checkpoint import weights


@dataclass(eq=False)
class Net:
    """What a Solver trains.

    Attributes:
        model: A plain torch module. It is trained on its device, to which batches are moved.
        loss: `loss(model, batch)` returns a scalar, or a dict of scalars with a "loss" key.
            The other entries are logged and tested too.
        train: Yields this rank's batches, and starts again whenever it runs out, so the ranks' may
            differ in length. `set_epoch` is called on it, its sampler and its dataset, where they
            have one.
        tests: The test sets, each like `train`.
        lr_mult: Factors on the rate, by glob over parameter names. The last glob that matches
            counts, one that matches nothing is an error, and 0 clears `requires_grad`.
        decay_mult: Factors on the weight decay, in the same form.
        prefetch: How many training batches a thread may load ahead. 0 loads each in its turn.
    """

    model: nn.Module
    loss: Callable[[Any, Any], torch.Tensor | Mapping[str, Any]]
    train: Iterable[Any]
    tests: Sequence[Iterable[Any]] = ()
    lr_mult: Mapping[str, float] = field(default_factory=dict)
    decay_mult: Mapping[str, float] = field(default_factory=dict)
    prefetch: int = 4

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise InputError(f"model must be a torch.nn.Module, got {type(self.model).__name__}.")
        if not callable(self.loss) or isinstance(self.loss, torch_compat.Loss):
            raise InputError(
                "loss must be a function of the model and a batch, such as "
                "lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])."
            )
        if not isinstance(self.tests, list | tuple):
            raise InputError("tests must be a list of test sets. For one, write tests=[loader].")
        for data in (self.train, *self.tests):
            if not hasattr(data, "__iter__") and not hasattr(data, "__getitem__"):
                raise InputError(
                    "train and each of tests must yield batches, as a list or DataLoader does; "
                    f"got {type(data).__name__}."
                )
        if type(self.prefetch) is not int or self.prefetch < 0:
            raise InputError(f"prefetch is a number of batches, 0 or more; got {self.prefetch!r}.")
        multipliers(self)

    def copy_from(self, path: str | os.PathLike[str]) -> None:
        """Loads the layers whose names match from a snapshot, safetensors or .caffemodel file.

        It warns of parameters that the file lacks. A wrong shape is an error, and changes nothing.
        """
        weights.copy_from(self.model, Path(path))


def title_of(net: Net) -> str:
    return (isinstance(net.model, Graph) and net.model.name) or type(net.model).__name__


def multipliers(net: Net) -> dict[str, tuple[float, float]]:
    """(lr_mult, decay_mult) by parameter name."""
    rates = _resolve("lr_mult", net.lr_mult, net.model)
    decays = _resolve("decay_mult", net.decay_mult, net.model)
    return {
        name: (rates.get(id(parameter), 1.0), decays.get(id(parameter), 1.0))
        for name, parameter in net.model.named_parameters()
    }


def _resolve(setting: str, factors: Mapping[str, float], model: nn.Module) -> dict[int, float]:
    # A tied parameter answers to each of its names.
    named = dict(model.named_parameters(remove_duplicate=False))
    resolved: dict[int, float] = {}
    for glob, factor in factors.items():
        if not isinstance(factor, numbers.Real) or not 0 <= float(factor) < math.inf:
            raise InputError(f"{setting}[{quoted(glob)}] must be 0 or more, got {factor!r}.")
        names = [glob] if glob in named else (name for name in named if fnmatchcase(name, glob))
        matched = [named[name] for name in names]
        if not matched:
            raise InputError(
                f"{setting}: {quoted(glob)} matches no parameter. The model has {listed(named)}."
            )
        resolved |= {id(parameter): float(factor) for parameter in matched}
    return resolved
