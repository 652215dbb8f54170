"""A tiny GPT-2 under Hugging Face's Trainer."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from tests.dropin.frameworks import outcome


class StepCounter(TrainerCallback):
    steps = 0

    def on_optimizer_step(self, *_, **__):
        self.steps += 1


def train(folder, resume, device, calls=1, **arguments):
    torch.manual_seed(0)
    size = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**size, bos_token_id=0, eos_token_id=0))
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(32, (48, 8))]
    settings = {
        "use_cpu": device == "cpu",
        "max_steps": 6,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,  # or Adam would amplify the rounding in gradients that should be 0
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_steps": 3,
        "logging_steps": 2,
        "disable_tqdm": True,
        "report_to": [],
    }
    counter = StepCounter()
    trainer = Trainer(
        model,
        TrainingArguments(str(folder), **settings | arguments),
        train_dataset=samples,
        eval_dataset=samples[:8],
        callbacks=[counter],
    )
    wrapper = None
    for _ in range(calls):
        before = counter.steps
        trainer.train(resume_from_checkpoint=resume and str(resume / "checkpoint-3"))
        if wrapper is not trainer.model_wrapped:
            wrapper, first_step = trainer.model_wrapped, before
    return outcome(model, wrapper, counter.steps - first_step)
