"""Teach a language model to prefer a function's own description to another's, with TRL's DPOTrainer."""

import argparse
import tempfile

import torch
from corpus import documented
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer

import fusewire as fw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--words", type=int, default=100, help="the most in an answer")
parser.add_argument("--batch", type=int, default=8)
options = parser.parse_args()

functions = documented(options.words)[: options.steps * options.batch]
rows = [
    {"prompt": f"{name} does this:", "chosen": f" {text}", "rejected": f" {functions[index - 1][1]}"}
    for index, (name, text) in enumerate(functions)
]
pairs = Dataset.from_list(rows)

model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
reference = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
fw.patch(model)
fw.patch(reference)

with tempfile.TemporaryDirectory() as folder:
    config = DPOConfig(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=1e-5,
        bf16=torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    trainer = DPOTrainer(model, reference, config, train_dataset=pairs, eval_dataset=pairs.take(min(len(pairs), 32)))
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    print(fw.explain(model))
    print(f"on the first training pairs, loss {before:.3f} -> {after:.3f}")
