"""Checking and casting the arguments of matrix products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire.runtime import autocast, checks
from fusewire.runtime.tensors import in_dtype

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
    return input.to(dtype)


def cast_parameter(
    name: str, tensor: Tensor | None, x: Tensor, shape: tuple[int | None, ...], precision: str | None
) -> Any:
    """A weight or bias, checked, in the dtype that its product reads. An 8-bit product quantises the master copy."""
    check_parameter(name, tensor, x, shape)
    return in_dtype(tensor, x.dtype) if precision is None else tensor


def check_parameter(name: str, tensor: Any, x: Tensor, shape: tuple[int | None, ...]) -> None:
    """A weight, or a bias or None. In `shape`, only the first size or the second may be None, for any size."""
    if tensor is None and len(shape) == 1:
        return
    checks.companion(name, tensor, x, None)
    found = tuple(tensor.shape)
    if found != shape and shape not in ((None, *found[1:]), (*found[:1], None, *found[2:]))[: len(found)]:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape ({wanted}{',' * (len(shape) == 1)}), got {tuple(tensor.shape)}")
    if tensor.dtype is x.dtype:
        return
    is_master = tensor.dtype is torch.float32 and x.dtype is not torch.float64
    if not is_master and (autocast.active_dtype(x) is not x.dtype or tensor.dtype is torch.float64):
        raise TypeError(f"{name} must be {x.dtype} like input, or float32 beside a 16-bit input, got {tensor.dtype}")


def needs_gradients(*tensors: Tensor | None) -> bool:
    return any(each_needs_gradient(tensors))


def each_needs_gradient(tensors: Sequence[Tensor | None]) -> list[bool]:
    enabled = torch.is_grad_enabled()
    return [enabled and tensor is not None and tensor.requires_grad for tensor in tensors]
