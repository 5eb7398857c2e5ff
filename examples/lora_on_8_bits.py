"""Train LoRA adapters while the frozen layers under them multiply in int8."""

import argparse

import torch
from corpus import sequences
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusewire as fw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--length", type=int, default=256)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(options.model).to(device)
model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
# GPT-2's layers are too small to gain from 8 bits, and would otherwise be left in 16.
fw.patch(model, precision="int8", quantize_small=True)
print(fw.explain(model))

ids = sequences(AutoTokenizer.from_pretrained(options.model), options.length).to(device)
optimizer = fw.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-4, max_grad_norm=1.0)


@torch.no_grad()
def held_out_loss() -> float:
    return model.eval()(input_ids=ids[:8], labels=ids[:8]).loss.item()


before = held_out_loss()
model.train()
for _ in range(options.steps):
    batch = ids[torch.randint(8, len(ids), (4,))]
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"loss {before:.3f} -> {held_out_loss():.3f}")
