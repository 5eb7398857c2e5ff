"""Small tensor helpers for operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Tensors = tuple[Tensor | None, ...]


def empty_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous uninitialised tensor of `tensor`'s shape, whatever its strides."""
    if (dtype is None or dtype is tensor.dtype) and tensor.is_contiguous():
        return torch.empty_like(tensor)  # Keywords would cost a microsecond.
    return torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)


def promoted(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """`torch.promote_types` for floating-point dtypes, without a call into torch's dispatcher."""
    return first if first is second else torch.float64 if torch.float64 in (first, second) else torch.float32


def in_dtype(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype is dtype else tensor.to(dtype)


def gradient_for(tensor: Tensor | None, needed: bool) -> Tensor | None:
    return empty_like(tensor) if needed and tensor is not None else None


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def is_transposed(matrices: Tensor) -> bool:
    """Whether the last two dimensions lie in memory the other way round."""
    return not matrices.is_contiguous() and matrices.mT.is_contiguous()


def with_true_signs(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """Kernels read memory. A view such as `z.conj().imag` holds the opposite values there, and a flag that says so."""
    for tensor in tensors:
        if tensor is not None and tensor.is_neg():
            return tuple(None if each is None else each.resolve_neg() for each in tensors)
    return tensors


def zero_all(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            tensor.zero_()


def widened(*tensors: Tensor | None) -> torch.dtype:
    """The dtype that a reference computes in: float64 if any tensor is, else float32."""
    return torch.float64 if any(t is not None and t.dtype is torch.float64 for t in tensors) else torch.float32


def as_rows(tensor: Tensor) -> Tensor:
    """The tensor as a matrix of its last dimension, even if it is empty or a scalar."""
    rank = tensor.ndim
    return tensor if rank == 2 else tensor.flatten(0, -2) if rank > 2 else tensor.reshape(1, tensor.numel())


def reshaped(fresh: Tensor, shape: Sequence[int]) -> Tensor:
    """A new contiguous tensor, which nothing else holds, in another shape. A view could not be changed in place."""
    if type(fresh) is Tensor and not fresh.requires_grad and not fresh.is_meta and fresh.is_contiguous():
        return fresh.resize_(shape)  # Several times cheaper than the operator below, which tracing needs.
    return fresh if fresh.shape == shape else torch.ops.aten._unsafe_view.default(fresh, shape)


def with_leading(fresh: Tensor, like: Tensor) -> Tensor:
    """A new matrix with the leading dimensions of `like`."""
    return reshaped(fresh, (*like.shape[:-1], fresh.shape[1]))


def padded(size: int) -> int:
    """The width of a row of 8-bit values: tensor cores load 16 bytes at a time."""
    return (size + 15) // 16 * 16


def is_aligned(matrix: Tensor) -> bool:
    """Whether a GPU's copy engine can read its rows."""
    *strides, step = matrix.stride()
    item = matrix.element_size()
    return step == 1 and matrix.data_ptr() % 16 == 0 and all(stride and stride * item % 16 == 0 for stride in strides)


def aligned(matrix: Tensor) -> Tensor:
    return matrix if is_aligned(matrix) else matrix.new_empty(matrix.shape).copy_(matrix)
