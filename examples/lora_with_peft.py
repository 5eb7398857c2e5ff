"""Train PEFT's LoRA adapters in a plain loop, on padded batches whose prompts have no labels."""

import argparse
import random

import torch
from corpus import documented
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

import fusewire as fw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--words", type=int, default=200, help="the most in a completion")
parser.add_argument("--batch", type=int, default=8)
options = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
collate = DataCollatorForSeq2Seq(tokenizer)

rows = []
for name, text in documented(options.words):
    prompt = tokenizer.encode(f"{name} does this:")
    completion = tokenizer.encode(f" {text}", add_special_tokens=False)
    rows.append({"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion})
train, held_out = rows[8:], rows[:8]

model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear"))
fw.patch(model)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-4)


@torch.no_grad()
def held_out_loss() -> float:
    return model.eval()(**collate(held_out).to(device)).loss.item()


before, sampler = held_out_loss(), random.Random(0)
model.train()
for _ in range(options.steps):
    batch = collate(sampler.sample(train, options.batch)).to(device)
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(fw.explain(model))
print(f"loss {before:.3f} -> {held_out_loss():.3f}")
