"""Train a ViT from scratch with SwitchBack's int8 layers and StableAdamW, on noisy patterns."""

import argparse

import torch
from transformers import ViTConfig, ViTForImageClassification

import fusewire as fw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=1024)
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--steps", type=int, default=50)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
config = ViTConfig(
    hidden_size=options.width,
    intermediate_size=4 * options.width,
    num_hidden_layers=options.layers,
    num_attention_heads=max(options.width // 64, 1),
    image_size=64,
    num_labels=10,
)
model = fw.patch(ViTForImageClassification(config).to(device), precision="int8", quantize_small=True)
optimizer = fw.optim.StableAdamW(model.parameters(), lr=3e-4, betas=(0.9, 0.99), weight_decay=0.1)

patterns, losses = torch.randn(10, 3, 64, 64, device=device), []
for _ in range(options.steps):
    labels = torch.randint(10, (32,), device=device)
    images = patterns[labels] + torch.randn(32, 3, 64, 64, device=device)
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss = model(pixel_values=images, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.detach())
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
