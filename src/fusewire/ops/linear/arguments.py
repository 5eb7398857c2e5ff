"""Checking and casting the arguments of matrix products."""

from typing import Any

import torch
from torch import Tensor

from fusewire.ops.linear import sharing
from fusewire.runtime import autocast, checks

_KINDS = {"none": "gelu", "tanh": "gelu_tanh"}


def gelu_kind(approximate: str) -> str:
    if not isinstance(approximate, str) or approximate not in _KINDS:
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return _KINDS[approximate]


def cast_input(input: Tensor) -> Tensor:
    """`input`, checked, in the dtype that products run in."""
    checks.floating("input", input)
    if input.ndim == 0:
        raise ValueError("input must have at least one dimension, got a scalar")
    dtype = autocast.active_dtype(input)
    if dtype is None or input.dtype in (dtype, torch.float64):
        return input
    return sharing.once("cast", input, (dtype, torch.is_grad_enabled()), lambda: input.to(dtype))


def cast_parameter(
    name: str, tensor: Tensor | None, x: Tensor, shape: tuple[int | None, ...], precision: str | None
) -> Any:
    """A weight or bias, checked, in the dtype that its product reads. An 8-bit product quantises the master copy."""
    if tensor is None and len(shape) == 1:
        return None
    check_parameter(name, tensor, x, shape)
    assert tensor is not None
    return tensor.to(x.dtype) if precision is None and tensor.dtype is not x.dtype else tensor


def check_parameter(name: str, tensor: Any, x: Tensor, shape: tuple[int | None, ...]) -> None:
    """In `shape`, None is any size."""
    checks.companion(name, tensor, x, None)
    if tensor.ndim != len(shape) or any(
        size is not None and size != found for size, found in zip(shape, tensor.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape ({wanted}{',' * (len(shape) == 1)}), got {tuple(tensor.shape)}")
    if tensor.dtype is x.dtype:
        return
    is_master = tensor.dtype is torch.float32 and x.dtype is not torch.float64
    if not is_master and (autocast.active_dtype(x) is not x.dtype or tensor.dtype is torch.float64):
        raise TypeError(f"{name} must be {x.dtype} like input, or float32 beside a 16-bit input, got {tensor.dtype}")


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
