"""Direct preference optimisation from per-token log-probabilities, without ever holding the logits."""

import argparse

import torch
import torch.nn.functional as F
from corpus import sequences
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusewire as fw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--length", type=int, default=128)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
# Evaluation mode turns dropout off, as preference training wants. Gradients still flow.
model = fw.patch(AutoModelForCausalLM.from_pretrained(options.model).to(device)).eval()
optimizer = fw.optim.AdamW(model.parameters(), lr=1e-5, max_grad_norm=1.0)

# Each prompt is followed once by its own text, which is preferred, and once by another's.
prompt = options.length // 2
chosen = sequences(AutoTokenizer.from_pretrained(options.model), options.length)[:2].to(device)
ids = torch.cat([chosen, torch.cat([chosen[:, :prompt], chosen.roll(1, 0)[:, prompt:]], 1)])


def margins() -> torch.Tensor:
    """The log-probability of each chosen answer over that of the rejected one."""
    hidden = model.base_model(input_ids=ids).last_hidden_state[:, prompt - 1 : -1]
    per_token = -fw.linear_cross_entropy(hidden, model.lm_head.weight, ids[:, prompt:], reduction="none")
    preferred, rejected = per_token.sum(1).chunk(2)
    return preferred - rejected


with torch.no_grad():
    initial = margins()
losses = []
for _ in range(options.steps):
    loss = -F.logsigmoid(0.1 * (margins() - initial)).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.detach())
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
