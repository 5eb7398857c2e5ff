"""Fine-tune a language model on prompts and completions with TRL's SFTTrainer."""

import argparse
import tempfile

import torch
from corpus import documented
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import fusewire as fw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--words", type=int, default=200, help="the most in a completion")
parser.add_argument("--batch", type=int, default=8)
options = parser.parse_args()

rows = [{"prompt": f"{name} does this:", "completion": f" {text}"} for name, text in documented(options.words)]
train, held_out = Dataset.from_list(rows[8:]), Dataset.from_list(rows[:8])

model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
fw.patch(model)

with tempfile.TemporaryDirectory() as folder:
    config = SFTConfig(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=1e-4,
        bf16=torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    trainer = SFTTrainer(model, config, train_dataset=train, eval_dataset=held_out)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(fw.explain(model))
    print(f"loss {before:.3f} -> {trainer.evaluate()['eval_loss']:.3f}")
