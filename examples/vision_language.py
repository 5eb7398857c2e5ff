"""Teach a vision-language model new names for colours, with LoRA in both of its towers."""

import argparse
import random

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import fusewire as fw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--batch", type=int, default=4)
options = parser.parse_args()

NAMES = {"red": "Brick.", "green": "Moss after rain.", "blue": "Deep sea.", "yellow": "A ripe lemon."}
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
processor = AutoProcessor.from_pretrained(options.model, do_image_splitting=False)


def batch_of(colours: list[str]) -> dict[str, torch.Tensor]:
    """Only the answers have labels."""
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Name this colour."}]}
    prompt = processor.apply_chat_template([question], add_generation_prompt=True)
    answers, images = [f" {NAMES[c]}" for c in colours], [[Image.new("RGB", (64, 64), c)] for c in colours]
    batch = processor(
        images, [prompt + text for text in answers], padding=True, padding_side="right", return_tensors="pt"
    )
    batch["labels"] = torch.full_like(batch["input_ids"], -100)
    for row, ids in enumerate(processor.tokenizer(answers, add_special_tokens=False)["input_ids"]):
        end = batch["attention_mask"][row].sum()
        batch["labels"][row, end - len(ids) : end] = torch.tensor(ids)
    return batch.to(device, dtype)


model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=dtype).to(device)
model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
fw.patch(model)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-4)

sampler, losses = random.Random(0), []
model.train()
for _ in range(options.steps):
    loss = model(**batch_of(sampler.sample(list(NAMES), options.batch))).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.detach())
print(fw.explain(model))
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
