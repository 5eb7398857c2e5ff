"""Small tensor helpers for operators."""

import torch
from torch import Tensor


def empty_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous uninitialised tensor of `tensor`'s shape, whatever its strides."""
    return torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)


def gradient_for(tensor: Tensor | None, needed: bool) -> Tensor | None:
    return empty_like(tensor) if needed and tensor is not None else None


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def zero_all(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            tensor.zero_()


def widened(*tensors: Tensor | None) -> torch.dtype:
    """The dtype that a reference computes in: float64 if any tensor is, else float32."""
    return torch.float64 if any(t is not None and t.dtype is torch.float64 for t in tensors) else torch.float32
