"""Train one of diffusers' transformers from scratch to predict the noise on a few patterns."""

import argparse

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, DiTTransformer2DModel

import fusewire as fw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--heads", type=int, default=6, help="each has 64 features")
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--steps", type=int, default=100)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
sizes = {"num_attention_heads": options.heads, "attention_head_dim": 64, "num_layers": options.layers}
model = DiTTransformer2DModel(**sizes, sample_size=16, num_embeds_ada_norm=10).to(device)
fw.patch(model)
optimizer = fw.optim.AdamW(model.parameters(), lr=1e-3, max_grad_norm=1.0)

scheduler, patterns, losses = DDPMScheduler(), torch.randn(10, 4, 16, 16, device=device), []
for _ in range(options.steps):
    labels, times = (torch.randint(end, (16,), device=device) for end in (10, len(scheduler)))
    noise = torch.randn_like(patterns[labels])
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        predicted = model(scheduler.add_noise(patterns[labels], noise, times), times, labels).sample
    loss = F.mse_loss(predicted.float(), noise)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.detach())
print(fw.explain(model))
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
