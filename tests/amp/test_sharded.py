"""FSDP2 on two gloo processes gives what one process gives on the joined batch."""

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fusewire as fw
from fusewire.ops.multi_tensor.batches import local
from fusewire.runtime.backends import INTERPRETING

OPTIMIZERS = {
    "folded": lambda params: fw.optim.AdamW(params, 0.05, eps=1e-2, max_grad_norm=0.1),
    "stable": lambda params: fw.optim.StableAdamW(params, 0.05, betas=(0.9, 0.99)),
    "explicit": lambda params: torch.optim.SGD(params, 0.5),
}


def train(kind, rank=None, mesh=None):
    torch.manual_seed(0)
    # The last layer's one row leaves the second rank an empty shard.
    model = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 1))
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    params = list(model.parameters())
    optimizer, scaler, history = OPTIMIZERS[kind](params), fw.amp.GradScaler("cpu", 4.0), []
    for step in range(4):
        batch = torch.randn(2, 5, 6)
        loss = (model(batch if rank is None else batch[rank]) - 1).square().mean()
        scaler.scale(loss * (30 if step == 3 else 1)).backward()
        if step == 1 and rank != 0:
            local(params[1].grad)[-1] = torch.nan
        if kind == "explicit":
            scaler.unscale_(optimizer)
            norm = fw.optim.clip_grad_norm_(params, 0.1)
        scaler.step(optimizer)
        scaler.update()
        history.append((scaler.get_scale(), (norm if kind == "explicit" else optimizer.grad_norm).item()))
        optimizer.zero_grad()
    return history, [param.detach() if mesh is None else param.full_tensor().detach() for param in params]


def worker(rank, store, backends):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    sharded = init_device_mesh("cpu", (2,))
    replicated = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    for backend in backends:
        for kind, mesh in [*((kind, sharded) for kind in OPTIMIZERS), ("folded", replicated)]:
            with fw.backend(backend):
                found = train(kind, rank, mesh)
            assert [scale for scale, _ in found[0]] == [4, 2, 2, 2]
            torch.testing.assert_close(found, train(kind), rtol=1e-4, atol=1e-5, equal_nan=True)
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_gloo_available(), reason="needs gloo")
def test_an_overflow_on_one_rank_skips_all_and_norms_are_global(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "store", ["reference", *["triton"] * INTERPRETING]), nprocs=2)
