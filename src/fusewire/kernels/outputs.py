"""The tensors that the row kernels fill, on any back end. `torch.compile` traces with these too."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewire.runtime.tensors import Tensors, empty_like, gradient_for, promoted


def for_norm(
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


def for_norm_gradients(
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


def for_poly_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, eps: float, dtype: torch.dtype
) -> Tensor:
    return empty_like(x, dtype)


def for_poly_norm_gradients(
    x: Tensor, dy: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, eps: float, needs: Sequence[bool]
) -> Tensors:
    return tuple(map(gradient_for, (x, weight, bias, gate), needs))


def _rotated_like(x: Tensor, heads_inside: bool) -> Tensor:
    if not heads_inside:
        return empty_like(x)
    return torch.empty_permuted(x.shape, (0, 2, 1, 3) if x.ndim == 4 else (1, 0, 2), dtype=x.dtype, device=x.device)


def for_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_inside: Sequence[bool]) -> tuple[Tensor, Tensor]:
    """`heads_inside` says, for each result, whether its memory is ordered [batch, seq, heads, dim]."""
    return _rotated_like(q, heads_inside[0]), _rotated_like(k, heads_inside[1])
