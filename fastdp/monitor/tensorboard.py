"""The destination that writes TensorBoard's event files."""

from pathlib import Path

from fastdp.errors import InputError
from fastdp.monitor.records import Record

FOLDER = "tensorboard"


class TensorBoard:
    """Rank 0's scalars and norms under their own names, and each rank's timing under `rank N/`."""

    def __init__(self, run_dir: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise InputError(
                f"The TensorBoard destination cannot start: {error}. Run: pip install tensorboard"
            ) from None
        self._writer = SummaryWriter(str(run_dir / FOLDER), flush_secs=5)

    def __call__(self, record: Record) -> None:
        values, own = {}, f"rank {record['rank']}"
        if record["rank"] == 0 and "scalars" in record:
            phase = "test" if record["kind"] == "test" else "train"
            values = {f"{phase}/{name}": value for name, value in record["scalars"].items()}
        if record["kind"] == "interval" and record["steps"]:
            for part, seconds in record["split"].items():
                values[f"{own}/{part} ms"] = 1000 * seconds / record["steps"]
            for name in ("samples_per_second", "queue_depth", "memory_bytes"):
                values[f"{own}/{name}"] = record[name]
            values |= {f"{own}/gpu {name}": v for name, v in record.get("gpu", {}).items()}
            for kind, norms in record.get("norms", {}).items():
                values |= {f"{kind} norm/{name}": norm for name, norm in norms.items()}
        for tag, value in values.items():
            if value is not None:
                self._writer.add_scalar(tag, float(value), record["step"], record["time"])

    def close(self) -> None:
        self._writer.close()
