"""Times a small GPT-2 under Hugging Face's Trainer, with and without `fastdp run`.

    python -m benchmarks.trainer [--rounds N] [--steps N] [--batch-size B]

The same script runs under torchrun on two CPU ranks of one thread, in turns with plain DDP and with
fastdp. It keeps Trainer's defaults, which are fused AdamW and clipping, and spares DDP the search
for unused parameters. A step is timed from the end of the one before, so all of Trainer counts.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

WARM_UP_STEPS = 5
SEQUENCE = 128
MODEL = {"vocab_size": 8192, "n_positions": SEQUENCE, "n_embd": 384, "n_layer": 6, "n_head": 6}


def train(folder: Path, steps: int, batch_size: int) -> None:
    """One rank. This script does not import fastdp."""
    import torch
    import transformers

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    torch.manual_seed(0)
    config = transformers.GPT2Config(**MODEL, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    rows = torch.randint(config.vocab_size, (2 * batch_size * (WARM_UP_STEPS + steps), SEQUENCE))
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=batch_size,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to=[],
    )
    samples = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=samples, callbacks=[Clock()])
    loss = trainer.train().training_loss
    if trainer.is_world_process_zero():
        result = {
            "ms": [1e3 * (b - a) for a, b in itertools.pairwise(ends[WARM_UP_STEPS - 1 :])],
            "loss": loss,
            "parameters": model.num_parameters(),
            "fused_steps": getattr(trainer.model_wrapped, "stats", dict)().get("fused_steps", 0),
        }
        (folder / "result.json").write_text(json.dumps(result))


def measure(with_fastdp: bool, steps: int, batch_size: int) -> dict:
    from tests.programs import TORCHRUN, python

    with tempfile.TemporaryDirectory() as folder:
        script = "-m", "benchmarks.trainer", "--rank-of", folder
        options = "--steps", steps, "--batch-size", batch_size
        prefix = ("-m", "fastdp", "run") if with_fastdp else ()
        python(*TORCHRUN, "--nproc-per-node=2", *prefix, *script, *options, OMP_NUM_THREADS="1")
        result = json.loads(Path(folder, "result.json").read_text())
    assert result["fused_steps"] == (WARM_UP_STEPS + steps) * with_fastdp
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20, help="timed in each round")
    parser.add_argument("--batch-size", type=int, default=1, help="sequences on each rank")
    parser.add_argument("--rank-of", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.rounds, args.steps, args.batch_size) < 1:
        parser.error("pass at least 1 round, step and sequence")
    if args.rank_of:
        return train(args.rank_of, args.steps, args.batch_size)

    results = {False: [], True: []}
    for number in range(args.rounds):
        for with_fastdp in (False, True) if number % 2 else (True, False):
            results[with_fastdp].append(measure(with_fastdp, args.steps, args.batch_size))
    medians = {key: [statistics.median(r["ms"]) for r in runs] for key, runs in results.items()}
    ratios = [ddp / ours for ddp, ours in zip(medians[False], medians[True], strict=True)]
    print(
        f"GPT-2 with {results[True][0]['parameters']:,} parameters, {args.batch_size} x {SEQUENCE} "
        f"tokens a rank; median (range) of {args.rounds} rounds' median steps"
    )
    for name, key in (("DDP", False), ("fastdp run", True)):
        row, loss = medians[key], results[key][0]["loss"]
        spread = f"({min(row):.1f}-{max(row):.1f})"
        print(f"{name:12}{statistics.median(row):8.1f} ms {spread}, mean loss {loss:.5f}")
    print(
        f"{'speed-up':12}{statistics.median(ratios):8.2f}x  ({min(ratios):.2f}-{max(ratios):.2f})"
    )


if __name__ == "__main__":
    main()
