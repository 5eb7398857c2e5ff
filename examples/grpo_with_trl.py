"""Teach a language model to count on, with TRL's GRPOTrainer, LoRA and a reward that checks its numbers."""

import argparse
import re
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

import fusewire as fw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--batch", type=int, default=32, help="completions in a step, eight for each prompt")
options = parser.parse_args()

NUMBERS = 3


def share_of_right_numbers(completions: list[str], following: list[int], **_) -> list[float]:
    numbers = [re.findall(r"\d+", completion)[:NUMBERS] for completion in completions]
    return [
        sum(number == str(first + place) for place, number in enumerate(found)) / NUMBERS
        for found, first in zip(numbers, following, strict=True)
    ]


def held_out_reward(trainer: GRPOTrainer) -> float:
    trainer.evaluate()
    return trainer.state.log_history[-1]["eval_reward"]


rows = [{"prompt": f"Count on: {start}, {start + 1}, {start + 2},", "following": start + 3} for start in range(5, 85)]
split = Dataset.from_list(rows).train_test_split(8, seed=0)
adapters = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")

model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
fw.patch(model)

with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        per_device_eval_batch_size=options.batch,
        num_generations=8,
        max_completion_length=12,
        learning_rate=5e-4,
        bf16=torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    data = {"train_dataset": split["train"], "eval_dataset": split["test"]}
    trainer = GRPOTrainer(model, share_of_right_numbers, config, peft_config=adapters, **data)
    before = held_out_reward(trainer)
    trainer.train()
    after = held_out_reward(trainer)
    print(fw.explain(model))
    print(f"held-out reward {before:.3f} -> {after:.3f}")
