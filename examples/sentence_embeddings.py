"""Teach a sentence-transformers model to find a function's docstring from its name."""

import argparse
import tempfile

import torch
from corpus import documented
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import fusewire as fw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--words", type=int, default=200, help="the most in a docstring")
options = parser.parse_args()

rows = [{"anchor": name, "positive": text} for name, text in documented(options.words)]
train, held_out = Dataset.from_list(rows[32:]), Dataset.from_list(rows[:32])

model = SentenceTransformer(options.model)
fw.patch(model, unpad=True)

with tempfile.TemporaryDirectory() as folder:
    arguments = SentenceTransformerTrainingArguments(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=32,
        bf16=torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    trainer = SentenceTransformerTrainer(model, arguments, train, held_out, loss=MultipleNegativesRankingLoss(model))
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(fw.explain(model))
    print(f"loss {before:.3f} -> {trainer.evaluate()['eval_loss']:.3f}")
