"""The three products of a LoRA adapter that pass through its dropout, over a back end's `dropout_add`."""

from collections.abc import Callable

import torch
from torch import Tensor

from fusewire.runtime.tensors import in_dtype

Dropout = Callable[..., Tensor]


def dropped_fprop(dropout_add: Dropout, x: Tensor, lora_a: Tensor, seed: Tensor, p: float, scale: float) -> Tensor:
    return torch.mm(dropout_add(x, seed, p), in_dtype(lora_a, x.dtype).t()).mul_(scale)


def dropped_dgrad(
    dropout_add: Dropout, dlow_rank: Tensor, lora_a: Tensor, seed: Tensor, p: float, addend: Tensor | None
) -> Tensor:
    return dropout_add(torch.mm(dlow_rank, in_dtype(lora_a, dlow_rank.dtype)), seed, p, addend)


def dropped_wgrad(dropout_add: Dropout, dlow_rank: Tensor, x: Tensor, seed: Tensor, p: float) -> Tensor:
    return torch.mm(dlow_rank.t(), dropout_add(x, seed, p))
