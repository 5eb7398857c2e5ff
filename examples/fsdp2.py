"""Shard a patched Llama over processes: torchrun --standalone --nproc-per-node=2 examples/fsdp2.py"""

import argparse
import inspect
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import fusewire as fw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=512)
parser.add_argument("--steps", type=int, default=50)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))

torch.manual_seed(0)
sizes = {"hidden_size": options.width, "intermediate_size": 3 * options.width, "num_hidden_layers": 2}
model = fw.patch(LlamaForCausalLM(LlamaConfig(vocab_size=256, num_attention_heads=4, use_cache=False, **sizes)))
policy = MixedPrecisionPolicy(torch.bfloat16 if device == "cuda" else None, reduce_dtype=torch.float32)
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh, mp_policy=policy)
# The norm that it clips by is that of all the shards.
optimizer = fw.optim.AdamW(model.parameters(), lr=3e-3, max_grad_norm=1.0)

torch.manual_seed(dist.get_rank())
windows = torch.tensor(list(inspect.getsource(argparse).encode()), device=device).unfold(0, 128, 1)
losses = []
for _ in range(options.steps):
    batch = windows[torch.randint(len(windows), (4,))]
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.detach())
if dist.get_rank() == 0:
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
dist.barrier()
dist.destroy_process_group()
