"""Prints the projection in docs/performance.md, which explains the model. Nothing is measured.

python -m benchmarks.cost_model
"""

from dataclasses import dataclass

GRADIENT_BYTES, UPDATE_BYTES = 4, 28  # per parameter, for fp32 AdamW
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
    "check: mlp, 1 Gbit/s": CHECK,
}


def exposed_seconds(job: Job) -> dict[str, float]:
    gradients = GRADIENT_BYTES * job.parameters
    buckets = -(-gradients // BUCKET_BYTES)
    on_link = gradients * (1 - 1 / job.ranks) / job.link
    half, half_in_16_bits = (time + buckets * job.latency for time in (on_link, on_link / 2))
    update = UPDATE_BYTES * job.parameters / job.memory
    share = update / job.ranks

    def left_of(seconds: float, under: float = job.backward) -> float:
        """One bucket's share of a pass runs alone, and one bucket's share of the traffic does."""
        return max(seconds - under * (1 - 1 / buckets), seconds / buckets)

    gather = left_of(share + half, under=job.backward / 2)
    return {
        "DDP, unsharded": left_of(2 * half) + update,
        "sharded, none": 2 * half + share,
        "sharded, reduce": left_of(half) + share + half,
        "sharded, forward": left_of(half) + gather,
        "sharded, update": left_of(2 * half + share),
        "unsharded, 16-bit": left_of(2 * half_in_16_bits) + update,
        "forward, 16-bit": left_of(half_in_16_bits) + gather,
    }


def main() -> None:
    rows = {name: exposed_seconds(job) for name, job in JOBS.items()}
    print(f"{'exposed ms a step':28}", *(f"{kind:>17}" for kind in next(iter(rows.values()))))
    for name, row in rows.items():
        print(f"{name:28}", *(f"{1e3 * seconds:17.1f}" for seconds in row.values()))


if __name__ == "__main__":
    main()
