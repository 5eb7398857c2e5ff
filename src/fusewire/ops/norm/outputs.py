"""The tensors that the norm's kernels fill, on any back end. `torch.compile` traces with these too."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewire.runtime.tensors import empty_like, gradient_for, promoted


def allocate(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    width: int,
    inner: int,
    center: bool,
    eps: float,
    weight_offset: float,
    dropout_p: float,
    dtype: torch.dtype,
    stats_rows: int | None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The normalised tensor, the residual sum, and the flat mean and deviation."""
    total = None if residual is None else empty_like(x, promoted(x.dtype, residual.dtype))
    if stats_rows is None:
        return empty_like(x, dtype), total, None, None
    mean = x.new_empty(stats_rows, dtype=torch.float32)
    return empty_like(x, dtype), total, mean, torch.empty_like(mean)


def allocate_gradients(
    x: Tensor,
    dy: Tensor,
    dsum: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    width: int,
    inner: int,
    center: bool,
    eps: float,
    weight_offset: float,
    dropout_p: float,
    dx_dtype: torch.dtype | None,
    dresidual_dtype: torch.dtype | None,
    parameter_needs: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of input, residual, weight and bias. A dtype of None means that one is not wanted."""
    return (
        None if dx_dtype is None else empty_like(x, dx_dtype),
        None if dresidual_dtype is None else empty_like(x, dresidual_dtype),
        gradient_for(weight, parameter_needs[0]),
        gradient_for(bias, parameter_needs[1]),
    )
