"""What NVIDIA's management library says of the GPUs. Nothing here starts CUDA."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def _library() -> Any:
    import pynvml  # type: ignore[import-untyped]

    return pynvml


def _optional(query: Callable[..., T], *arguments: Any) -> T | None:
    """Many GPUs, and MIG instances, lack some sensor."""
    try:
        return query(*arguments)
    except _library().NVMLError:
        return None


@contextlib.contextmanager
def _session() -> Iterator[Any]:
    nvml = _library()
    nvml.nvmlInit()  # counted, so it disturbs no other user in the process
    try:
        yield nvml
    finally:
        _optional(nvml.nvmlShutdown)


def query_gpus() -> dict[str, Any]:
    """The driver and the machine's GPUs. "error" says why, if a driver is there and fails."""
    found: dict[str, Any] = {"driver": None, "driver_cuda": None, "gpus": [], "error": None}
    try:
        with _session() as nvml:
            found["driver"] = nvml.nvmlSystemGetDriverVersion()
            if version := _optional(nvml.nvmlSystemGetCudaDriverVersion):
                found["driver_cuda"] = f"{version // 1000}.{version % 1000 // 10}"
            for index in range(nvml.nvmlDeviceGetCount()):
                if handle := _optional(nvml.nvmlDeviceGetHandleByIndex, index):
                    found["gpus"].append(_describe(nvml, index, handle))
    except _library().NVMLError as error:
        if error.value != _library().NVML_ERROR_LIBRARY_NOT_FOUND:
            found["error"] = str(error)
    return found


def _describe(nvml: Any, index: int, handle: Any) -> dict[str, Any]:
    memory = _optional(nvml.nvmlDeviceGetMemoryInfo, handle)
    capability = _optional(nvml.nvmlDeviceGetCudaComputeCapability, handle)
    return {
        "index": index,
        "name": _optional(nvml.nvmlDeviceGetName, handle),
        "memory_bytes": memory.total if memory else None,
        "capability": "{}.{}".format(*capability) if capability else None,
    }


class GpuSampler:
    """One GPU's utilisation and power. It goes by UUID, since CUDA numbers GPUs differently."""

    def __init__(self, uuid: str) -> None:
        self._open = contextlib.ExitStack()
        self._handle = None
        # The sampling thread appends, and `take` swaps the list.
        self._samples: list[tuple[float | None, float | None]] = []
        with contextlib.suppress(_library().NVMLError):
            self._handle = self._open.enter_context(_session()).nvmlDeviceGetHandleByUUID(uuid)

    def sample(self) -> None:
        if self._handle is None:
            return
        rates = _optional(_library().nvmlDeviceGetUtilizationRates, self._handle)
        milliwatts = _optional(_library().nvmlDeviceGetPowerUsage, self._handle)
        self._samples.append(
            (rates.gpu / 100 if rates else None, milliwatts / 1000 if milliwatts else None)
        )

    def take(self) -> dict[str, float | None]:
        """The means since the last call."""
        samples, self._samples = self._samples, []
        means = {}
        for column, name in enumerate(("utilization", "power_watts")):
            values = [value for sample in samples if (value := sample[column]) is not None]
            means[name] = sum(values) / len(values) if values else None
        return means

    def close(self) -> None:
        self._handle = None
        self._open.close()
