"""Prints the projection in docs/performance.md, which explains the model. Nothing is measured.

python -m benchmarks.cost_model
"""

from dataclasses import dataclass

WEIGHT_BYTES, UPDATE_BYTES = 4, 28  # per parameter, for fp32 AdamW
# The bytes of a gradient on the link, by `compress`. A block of 64 codes has a scale of 2 bytes.
TRAVELS_AS = {"exact": WEIGHT_BYTES, "bf16": 2, "int8": 66 / 64, "int4": 34 / 64}
CHECKSUM_PERIOD = 16
BUCKET_BYTES = 25 << 20


@dataclass(frozen=True)
class Job:
    ranks: int
    link: float  # bytes a second, into and out of each rank
    latency: float  # seconds for half an allreduce of nothing
    parameters: float = 1e9
    memory: float = 3e12  # bytes a second
    backward: float = 0.1  # seconds, and twice the forward pass


CHECK = Job(2, 0.1196e9, 1e-3, 25.2e6, memory=17e9, backward=0.085)
JOBS = {
    "8 GPUs, NVLink": Job(8, 370e9, 20e-6),
    "64 GPUs, 8 x 400 Gbit/s": Job(64, 300e9, 100e-6),
    "1,024 GPUs, 8 x 400 Gbit/s": Job(1024, 300e9, 300e-6),
    "64 GPUs, 100 Gbit/s": Job(64, 12e9, 100e-6),
    "16 GPUs, 10 Gbit/s": Job(16, 1.2e9, 100e-6),
    "4 GPUs, PCIe without peer access": Job(4, 8e9, 50e-6, memory=1e12),
    "check: mlp, 1 Gbit/s": CHECK,
}


def passes(job: Job, travels_as: float = WEIGHT_BYTES) -> dict[str, float]:
    """The bytes that each pass over a rank's memory reads and writes, for each parameter."""
    own, copy, convert = 1 / job.ranks, 2 * WEIGHT_BYTES, WEIGHT_BYTES + travels_as
    is_encoded = travels_as < TRAVELS_AS["bf16"]
    return {
        "pack": convert,
        "reduce-scatter": travels_as * (1 + own),
        "sum the codes": travels_as * (1 + own) * is_encoded,
        "all-gather": travels_as,
        # Unsharded
        "unpack": convert,
        "checksum of a part": WEIGHT_BYTES / CHECKSUM_PERIOD,
        "update": UPDATE_BYTES,
        # Sharded
        "keep own mean": convert * own,
        "checksum": WEIGHT_BYTES,
        "update own": UPDATE_BYTES * own,
        "stage in the update": WEIGHT_BYTES * own,
        "stage after it": copy * own,
        "encode own change": 3 * (copy + travels_as) * own * is_encoded,
        "unpack weights": (copy + travels_as * is_encoded) * (1 - own),
    }


def exposed_seconds(job: Job, travels_as: float = WEIGHT_BYTES) -> dict[str, float]:
    """`travels_as` is the bytes of a gradient on the link. The codec applies to weights too."""
    weights_as = travels_as if travels_as < TRAVELS_AS["bf16"] else WEIGHT_BYTES
    buckets = -(-WEIGHT_BYTES * job.parameters // BUCKET_BYTES)

    def memory(*names: str, size: float = travels_as) -> float:
        return sum(passes(job, size)[name] for name in names) * job.parameters / job.memory

    def half(name: str, size: float) -> float:
        """A collective reads and writes while the link runs, so the slower sets its pace."""
        on_link = size * job.parameters * (1 - 1 / job.ranks) / job.link
        return max(on_link, memory(name, size=size)) + buckets * job.latency

    def left_of(seconds: float, under: float = job.backward) -> float:
        """One bucket's share of a pass runs alone, and one bucket's share of the traffic does."""
        return max(seconds - under * (1 - 1 / buckets), seconds / buckets)

    summed = half("reduce-scatter", travels_as) + memory("sum the codes")
    allreduce = summed + half("all-gather", travels_as)
    # The script's stream packs, and afterwards unpacks each bucket while the later ones travel.
    pack, unpack = memory("pack"), memory("unpack")

    def unsharded(checks: float) -> float:
        late = left_of(allreduce + checks, under=job.backward + pack)
        return pack + max(late + unpack / buckets, unpack) + memory("update")

    # Under sharding the side stream does all of these, one after another.
    scatter = summed + memory("pack", "keep own mean")
    update = memory("checksum", "update own")
    gather = half("all-gather", weights_as) + memory("encode own change", "unpack weights")
    step = update + memory("stage in the update") + gather
    late_gather = left_of(memory("stage after it") + gather, under=job.backward / 2)
    return {
        "DDP": unsharded(0),
        "unsharded": unsharded(memory("checksum of a part")),
        "sharded, none": scatter + step,
        "sharded, reduce": left_of(scatter) + step,
        "sharded, forward": left_of(scatter) + update + late_gather,
        "sharded, update": left_of(scatter + step),
    }


def print_table(title: str, rows: dict[str, dict[str, float]], scale: float) -> None:
    print(f"{title:33}", *(f"{column:>17}" for column in next(iter(rows.values()))))
    for name, row in rows.items():
        print(f"{name:33}", *(f"{scale * value:17.1f}" for value in row.values()))
    print()


def main() -> None:
    for compress, size in TRAVELS_AS.items():
        exposed = {name: exposed_seconds(job, size) for name, job in JOBS.items()}
        print_table(f"exposed ms a step, {compress}", exposed, 1e3)
    by_ranks = {f"{job.ranks} ranks": passes(job) for job in JOBS.values()}
    rows = {name: {w: row[name] for w, row in by_ranks.items()} for name in passes(CHECK)}
    print_table("bytes a parameter", rows, 1)


if __name__ == "__main__":
    main()
