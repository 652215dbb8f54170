"""Which device each rank of a machine gets, and which of torch's back ends go with it."""

from collections.abc import Sequence

import torch

from fastdp.errors import InputError


def checked_gpus(numbers: Sequence[int], cause: str, fix: str) -> list[torch.device]:
    """The GPUs of these numbers. An error blames `cause` for a missing one, and ends with `fix`."""
    available = torch.cuda.device_count()
    if not available:
        raise InputError(f"{cause} needs a GPU, and torch finds none. {fix}")
    if not numbers or not all(0 <= number < available for number in numbers):
        raise InputError(
            f"{cause} asks for GPUs {list(numbers)}, and this machine has {available}. {fix}"
        )
    return [torch.device("cuda", number) for number in numbers]


def choose_devices(
    world_size: int | None, devices: Sequence[int | str | torch.device] | None
) -> list[torch.device]:
    """One device for each rank, from the arguments of `spawn`."""
    if world_size is not None and (type(world_size) is not int or world_size < 1):
        raise InputError(f"world_size is {world_size!r}. Pass a whole number, 1 or more.")
    if devices is None:
        gpus = torch.cuda.device_count()
        size = world_size or max(gpus, 1)
        devices = range(size) if gpus >= size else ["cpu"] * size
    try:
        chosen = [
            torch.device("cuda", d) if isinstance(d, int) else torch.device(d) for d in devices
        ]
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"devices is {devices!r}. Pass a list such as [0, 1] or ['cpu', 'cpu']."
        ) from error
    if not chosen or len(chosen) != (world_size or len(chosen)):
        raise InputError(
            f"world_size is {world_size}, but devices is {devices!r}. Name one per rank."
        )
    if all(device.type == "cpu" for device in chosen):
        return chosen
    fix = "Pass only the numbers of this machine's GPUs, or only 'cpu'."
    if any(device.type != "cuda" or device.index is None for device in chosen):
        raise InputError(f"devices is {devices!r}. {fix}")
    return checked_gpus([device.index for device in chosen], "devices", fix)


def backends_for(device: torch.device) -> str:
    """GPU ranks get Gloo too, for exchanges that should not wait for the device."""
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
