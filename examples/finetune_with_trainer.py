"""Fine-tune a pretrained language model with transformers' Trainer."""

import argparse
import tempfile

import torch
from corpus import sequences
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import fusewire as fw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--length", type=int, default=256)
options = parser.parse_args()

model = fw.patch(AutoModelForCausalLM.from_pretrained(options.model))
ids = sequences(AutoTokenizer.from_pretrained(options.model), options.length)
rows = [{"input_ids": row, "labels": row} for row in ids]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        bf16=torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    # The trainer builds the optimizer, once it has sharded the model if it is asked to.
    optimizer = fw.optim.AdamW, {"lr": 1e-4}
    trainer = Trainer(
        model, arguments, train_dataset=rows[8:], eval_dataset=rows[:8], optimizer_cls_and_kwargs=optimizer
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"loss {before:.3f} -> {trainer.evaluate()['eval_loss']:.3f}")
