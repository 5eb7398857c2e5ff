"""Combining what batches measure, across dtypes, devices and ranks.

Statistics are a float32 pair on the device: the sum of squares, and a number above 0 if any value is not finite.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewire.ops.multi_tensor.batches import Batch, Sharding


def sum_over_ranks(tensor: Tensor, sharding: Sharding) -> Tensor:
    """The sum of every shard's `tensor`, each counted once however many ranks hold it. All ranks get it."""
    # Shards may be offloaded to the CPU, where NCCL cannot reduce.
    total = (tensor.to(sharding.mesh.device_type) if tensor.is_cpu else tensor) / sharding.copies
    for group in sharding.mesh.get_all_groups():
        torch.distributed.all_reduce(total, group=group)
    return on_device(total, tensor.device)


def combine(batches: Sequence[Batch], parts: Sequence[Tensor]) -> Tensor:
    """The batches' statistics as one pair, on the first batch's device."""
    sharded = next((batch.sharding for batch in batches if batch.sharding is not None), None)
    # Every rank holds the unsharded tensors. They join the reduction so that an overflow on one rank reaches all.
    replicated = None if sharded is None else Sharding(sharded.mesh, sharded.mesh.size())
    totals: dict[Sharding | None, Tensor] = {}
    for batch, part in zip(batches, parts, strict=True):
        key, part = batch.sharding or replicated, on_device(part, parts[0].device)
        totals[key] = totals[key] + part if key in totals else part
    first, *others = (total if key is None else sum_over_ranks(total, key) for key, total in totals.items())
    return sum(others, first)


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    # The host would read a copy to the CPU before it had arrived.
    return tensor if tensor.device == device else tensor.to(device, non_blocking=device.type != "cpu")
