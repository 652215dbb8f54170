"""SGD, Adam and AdamW in the kernel.

torch's `step` runs the script's closure, and then asks a method for each group's tensors. We stand
in for that method. At the first group the kernel updates every parameter that it can take, and
torch's loop is then given only the rest, which is usually none.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastdp import _C, torch_compat
from fastdp.errors import InputError
from fastdp.parallel import tracing
from fastdp.parallel.backend import native_device
from fastdp.parallel.peers import Peers
from fastdp.parallel.update import masters
from fastdp.parallel.update.base import Settings, Update, parameters_of
from fastdp.parallel.update.device_settings import DeviceSettings, is_on_gpu
from fastdp.parallel.update.masters import MASTER, Entry
from fastdp.parallel.update.rules import Group, Rule
from fastdp.tensors import NATIVE_DTYPES, TORCH_CALLS, conformed, empty_as, is_dense, is_plain

# Where the kernel runs. A model's own device does nothing after a failure that a GPU reports late.
Devices = tuple[torch.device, _C.Device]
# By the id of their group.
Parameters = dict[int, list[Tensor]]

_HOST = torch.device("cpu")


class FusedUpdate(Update):
    # Otherwise the host waits for a rate, or a GradScaler's verdict, that is on a GPU.
    reads_on_device = True

    def __init__(
        self, optimizer: Optimizer, rule: Rule, master_weights: bool, devices: Devices | None
    ) -> None:
        super().__init__(optimizer, master_weights)
        self.rule = rule
        self.devices = devices
        # Otherwise a step that the script compiles is torch's, as under DDP.
        self.needs_kernel = master_weights or self._holds_masters()
        self._left_to_torch: Parameters | None = None
        self.replace(torch_compat.LIST_GROUP, self._list_group)

    def settings(self, groups: list[Group]) -> tuple[list[_C.Hyper], Settings]:
        return [self.rule.hyperparameters(g) for g in groups if not _why_torchs(g)], []

    def _known_to_host(self, group: Group) -> _C.Hyper:
        is_unknown = self._is_read_on_device(group["lr"])
        return self.rule.hyperparameters(group | {"lr": 0.0} if is_unknown else group)

    def _restore(self, parameter: Tensor, saved: Entry, loaded: Entry) -> None:
        self.needs_kernel |= MASTER in saved
        super()._restore(parameter, saved, loaded)

    # torch.compile traces these two.
    def _before_step(self, *_: Any) -> None:
        if self.needs_kernel or not torch.compiler.is_compiling():
            self._set_stepping(True)

    def _after_step(self, *_: Any) -> None:
        if self.needs_kernel or not torch.compiler.is_compiling():
            self._set_stepping(False)

    @torch_compat.never_compiled
    def _set_stepping(self, is_stepping: bool) -> None:
        self.is_stepping, self._left_to_torch = is_stepping, None

    @torch_compat.never_compiled
    def _list_group(self, group: Group, *lists: Any, **named_lists: Any) -> Any:
        if self.is_stepping:
            if torch.compiler.is_compiling():  # which calls this once, and not in each step
                torch_compat.stop_compiling("fastdp's kernel runs this optimizer's update")
            if self._left_to_torch is None:
                self.was_fused, self.why_not_fused = False, None
                with tracing.span("fastdp.update"):
                    self._left_to_torch = self._update()
            group = {**group, "params": self._left_to_torch.get(id(group), [])}
        for parameter in group["params"]:
            self._convert_for_torch(group, parameter)
        torchs = getattr(type(self.optimizer), torch_compat.LIST_GROUP)
        return torchs(self.optimizer, group, *lists, **named_lists)

    def _update(self) -> Parameters:
        """Returns the parameters that are left to torch."""
        groups = self.optimizer.param_groups
        left, ours = {}, []
        for group in groups:
            if not self.needs_kernel and (why := _why_torchs(group)):
                left[id(group)] = group["params"]
                self._note_not_fused(why)
            else:
                ours.append(group)
        if not ours:
            return left
        if not self._has_device_settings(ours) and not self._unscale():
            return {}
        return left | self._update_locally(ours, [group["params"] for group in ours])

    def _note_not_fused(self, why: str) -> None:
        name = type(self.optimizer).__name__
        self.why_not_fused = f"torch's own {name} updates some parameters, because {why}."

    def _kernels_devices(self) -> Devices:
        self.devices = self.devices or _devices_for(parameters_of(self.optimizer)[0])
        return self.devices

    def _has_device_settings(self, groups: list[Group]) -> bool:
        values = vars(self.optimizer).get("found_inf"), *(group["lr"] for group in groups)
        return any(map(self._is_read_on_device, values))

    def _is_read_on_device(self, value: Any) -> bool:
        return self.reads_on_device and is_on_gpu(value) and self._kernels_devices()[0] != _HOST

    def _unscale(self) -> bool:
        """False if the step must be skipped. A GradScaler leaves both to a `fused=True` step."""
        attributes = vars(self.optimizer)
        found_inf, scale = attributes.get("found_inf"), attributes.get("grad_scale")
        if found_inf:
            return False
        if scale is not None:
            grads = [p.grad for p in parameters_of(self.optimizer) if p.grad is not None]
            for device in {grad.device for grad in grads}:
                torch_compat.foreach_div_(
                    [g for g in grads if g.device == device], scale.to(device)
                )
            attributes["grad_scale"] = None
        return True

    def _update_locally(self, groups: list[Group], members: Sequence[list[Tensor]]) -> Parameters:
        optimizer, rule = self.optimizer, self.rule
        device, native = self._kernels_devices()
        gpu = device.index if device.type == "cuda" else -1
        updates = _C.UpdateList(TORCH_CALLS, optimizer.state, gpu)
        if (factors := rule.rate_factors(optimizer)) is not None:
            updates.use_rates(parameters_of(optimizer), factors.data_ptr())
        settings = None
        if self._has_device_settings(groups):
            settings = DeviceSettings(optimizer, groups, device)
            settings.give_to(updates, rule.saves_step)
        left: Parameters = {}
        for number, (group, parameters) in enumerate(zip(groups, members, strict=True)):
            keys = rule.state_names(group)
            for p in updates.add_group(
                number, parameters, keys, rule.saves_step, self.master_weights
            ):
                if why := self._why_not_in_kernel(p, keys, device):
                    left.setdefault(id(group), []).append(p)
                    self._note_not_fused(why)
                else:
                    self._add_irregular(updates, number, p, keys, settings)
        if isinstance(native, _C.CpuDevice):
            native.set_threads(torch.get_num_threads())
        hypers = list(map(self._known_to_host, groups))
        updates.run(native, hypers, torch_compat.stream_getter(device)())
        # So that autograd notices a step between a forward pass and its backward pass.
        torch.autograd.graph.increment_version(updates.parameters)
        self.was_fused |= bool(updates.parameters) or not left
        return left

    def _why_not_in_kernel(
        self, parameter: Tensor, keys: tuple[str, ...], device: torch.device
    ) -> str | None:
        grad = parameter.grad
        assert grad is not None
        if grad.layout != torch.strided:
            return "their gradients are sparse"
        if parameter.dtype not in NATIVE_DTYPES:
            return f"they are {parameter.dtype}"
        if parameter.device != device:
            return f"they are on {parameter.device}, and the model is on {device}"
        if not is_plain(parameter):
            return f"they are of the class {type(parameter).__name__}"
        if not is_dense(parameter) or (parameter.numel() and not parameter.data_ptr()):
            return "their elements do not fill one run of memory"
        entry = self.optimizer.state.get(parameter, {})
        others = [grad, *map(entry.get, () if self.has_master(parameter, entry) else keys)]
        if any(getattr(other, "dtype", parameter.dtype) != parameter.dtype for other in others):
            return "their gradients or their state have another dtype than they do"
        return None

    def _add_irregular(
        self,
        updates: _C.UpdateList,
        group: int,
        parameter: Tensor,
        keys: tuple[str, ...],
        settings: DeviceSettings | None,
    ) -> None:
        assert parameter.grad is not None
        if settings and not self.rule.saves_step:
            # Only its state says that such a rule has begun, so a skipped step must not create it.
            entry = self.optimizer.state.get(parameter, {})
            if any(entry.get(key) is None for key in keys) and settings.is_skipped:
                return
        step, arrays = self.complete_entry(parameter, keys, bool(settings) and self.rule.saves_step)
        gradient = conformed(parameter.grad, parameter)
        if settings and gradient is not parameter.grad:  # the kernel unscales only the copy
            settings.unscale(parameter.grad)
        updates.add(group, parameter, gradient, step, arrays.get(MASTER), [arrays[k] for k in keys])

    def complete_entry(
        self, parameter: Tensor, keys: tuple[str, ...], counts_on_device: bool = False
    ) -> tuple[Tensor, Entry]:
        """Creates its state, or lays it out for the kernel. Returns its step count and arrays."""
        entry = self.optimizer.state.get(parameter, {})
        step, arrays = (
            self.step_count(entry, keys, parameter.device if counts_on_device else _HOST),
            {},
        )
        for key, dtype in self.array_dtypes(parameter, entry, keys).items():
            array = stored_array(entry, key, parameter)
            arrays[key] = (
                empty_as(parameter, dtype).zero_()
                if array is None
                else conformed(array, parameter, dtype)
            )
        self.store(parameter, step, arrays)
        return step, arrays

    def store(self, parameter: Tensor, step: Tensor, arrays: Entry) -> None:
        """In one call, so that a signal handler never saves half an entry."""
        if items := ({"step": step} if self.rule.saves_step else {}) | arrays:
            self.optimizer.state[parameter].update(items)

    def array_dtypes(
        self, parameter: Tensor, entry: Entry, keys: tuple[str, ...]
    ) -> dict[str, torch.dtype]:
        """A new master may be zero, since a weight wins over a master that it differs from."""
        if self.has_master(parameter, entry):
            return dict.fromkeys((*keys, MASTER), torch.float32)
        return dict.fromkeys(keys, parameter.dtype)

    def step_count(
        self, entry: Entry, keys: tuple[str, ...], device: torch.device = _HOST
    ) -> Tensor:
        """As the kernel needs it. A rule without one only asks whether its state has begun."""
        has_begun = any(entry.get(key) is not None for key in keys)
        step = entry.get("step", 0) if self.rule.saves_step else has_begun
        if (
            type(step) is Tensor
            and step.numel()
            and (step.device, step.dtype) == (device, torch.float32)
        ):
            return step
        with torch.inference_mode(False):
            return torch.full((), float(step), dtype=torch.float32, device=device)

    def _convert_for_torch(self, group: Group, parameter: Tensor) -> None:
        super()._convert_for_torch(group, parameter)
        entry = self.optimizer.state.get(parameter, {})
        if torch.is_tensor(entry.get("step")):
            counts_on_device = group.get("fused") or group.get("capturable")
            entry["step"] = entry["step"].to(parameter.device if counts_on_device else _HOST)


def stored_array(entry: Entry, key: str, parameter: Tensor) -> Tensor | None:
    array = entry.get(key)
    if array is None:
        return None
    if not isinstance(array, Tensor) or array.shape != parameter.shape:
        raise InputError(
            f"the optimizer's {key} for a parameter of shape {tuple(parameter.shape)} is not a "
            "tensor of that shape. Load state that was saved from this model."
        )
    if key == MASTER and array.dtype != torch.float32:
        masters.warn_of_rounded_state()
    return array


def _why_torchs(group: Group) -> str | None:
    if group.get("differentiable"):
        return "it has differentiable=True"
    if any(map(is_on_gpu, group["params"][:1])) and (
        group.get("capturable") or torch.cuda.is_current_stream_capturing()
    ):
        return "it is capturable, and the kernel cannot be captured in a CUDA graph"
    return None


def _devices_for(parameter: Tensor) -> Devices:
    """For an optimizer whose model has not been wrapped."""
    device = parameter.device if parameter.is_cuda else torch.device("cpu")
    return device, native_device(device, Peers.alone(device))
