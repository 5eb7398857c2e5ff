"""LayerNorm and RMSNorm, alone or after a residual add: four functions over one operator."""

import math
from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from fusewire.kernels.torch.dropout import draw_seed
from fusewire.ops.norm_autograd import NORM
from fusewire.ops.norm_shortcut import try_norm
from fusewire.runtime import checks
from fusewire.runtime.autocast import float32_devices, in_float32
from fusewire.runtime.tensors import promoted

Shape = int | Sequence[int]

_UPCAST = {True: float32_devices("layer_norm"), False: float32_devices("rms_norm")}
_FLOAT32_EPS = torch.finfo(torch.float32).eps
_FLOAT64_EPS = torch.finfo(torch.float64).eps


@overload
def layer_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    axis: int | None = None,
    return_stats: Literal[False] = False,
) -> Tensor: ...
@overload
def layer_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    axis: int | None = None,
    return_stats: Literal[True],
) -> tuple[Tensor, Tensor, Tensor]: ...
def layer_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    axis: int | None = None,
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`torch.nn.functional.layer_norm`, over any run of dimensions.

    `axis` is where `normalized_shape` starts; by default it is trailing. `return_stats` gives
    `(y, mean, std)` with `std = sqrt(var + eps)`. Both statistics are float32 (float64 for float64
    input), keep the normalised dimensions at size 1, and carry no gradient.
    """
    if axis is None and not return_stats:
        y = try_norm(input, normalized_shape, weight, bias, eps, True)
        if y is not None:
            return y
    y, _, mean, std = normalize(input, None, normalized_shape, weight, bias, eps, True, axis=axis, stats=return_stats)
    return (y, mean, std) if return_stats else y


def rms_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.rms_norm`, scaled by `weight + weight_offset` (Gemma uses an offset of 1)."""
    weight_offset = checks.number("weight_offset", weight_offset)
    if weight is None and weight_offset:
        raise ValueError(f"weight_offset must be 0 when weight is None, got {weight_offset}")
    if not weight_offset:
        y = try_norm(input, normalized_shape, weight, None, _FLOAT32_EPS if eps is None else eps, False)
        if y is not None:
            return y
    return normalize(input, None, normalized_shape, weight, None, eps, False, weight_offset=weight_offset)[0]


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`(layer_norm(s), s)` with `s = dropout(input) + residual`.

    Dropout follows torch's generator, but draws other masks than `torch.nn.functional.dropout`.
    """
    checks.floating("residual", residual)
    dropout_p = checks.number("dropout_p", dropout_p, 0.0, 1.0)
    return normalize(input, residual, normalized_shape, weight, bias, eps, True, dropout_p=dropout_p)[:2]


def add_rms_norm(
    input: Tensor, residual: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(s), s)` with `s = input + residual`."""
    checks.floating("residual", residual)
    return normalize(input, residual, normalized_shape, weight, None, eps, False)[:2]


def normalize(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    center: bool,
    *,
    axis: int | None = None,
    weight_offset: float = 0.0,
    dropout_p: float = 0.0,
    stats: bool = False,
    dtype: torch.dtype | None = None,
) -> Any:
    """Check the arguments and return `(y, sum, mean, std)`. `dtype` is `y`'s, and torch's own by default."""
    checks.floating("input", input)
    shape = checks.sizes("normalized_shape", normalized_shape)
    sizes = tuple(input.shape)
    start = len(sizes) - len(shape) if axis is None else _first_axis(axis, len(sizes))
    end = start + len(shape)
    if start < 0 or sizes[start:end] != shape:
        where = "the last dimensions" if axis is None else f"the dimensions from axis {axis} on"
        raise ValueError(f"normalized_shape must match {where} of input, whose shape is {sizes}, got {shape}")
    if weight is not None:
        checks.companion("weight", weight, input, shape)
    if bias is not None:
        checks.companion("bias", bias, input, shape)
    sum_dtype = input.dtype
    if residual is not None:
        checks.companion("residual", residual, input, sizes)
        sum_dtype = promoted(sum_dtype, residual.dtype)
    if eps is None and not center:
        eps = _FLOAT64_EPS if sum_dtype is torch.float64 else _FLOAT32_EPS
    eps = checks.number("eps", eps, 0.0)  # type: ignore[arg-type]
    if dtype is None:
        dtype = torch.float32 if sum_dtype is not torch.float64 and in_float32(input, _UPCAST[center]) else sum_dtype

    inner, moved = 1, None
    if end < len(sizes):
        # A channels-last tensor already has its normalised elements side by side.
        axes, last = tuple(range(start, end)), tuple(range(-len(shape), 0))
        if not input.is_contiguous() and input.movedim(axes, last).is_contiguous():
            input, moved = input.movedim(axes, last), (last, axes)
        else:
            inner = math.prod(sizes[end:])

    seed = draw_seed(input.device) if dropout_p else None
    stats_rows = math.prod(sizes[:start] + sizes[end:]) if stats else None
    options = (math.prod(shape), inner, center, eps, weight_offset, dropout_p, dtype, stats_rows)
    results = NORM((input, residual, weight, bias, seed), options)
    if moved is None and not stats:
        return results
    y, total, mean, std = results
    if stats:
        kept = sizes[:start] + (1,) * len(shape) + sizes[end:]
        mean, std = mean.view(kept), std.view(kept)
    return y if moved is None else y.movedim(*moved), total, mean, std


def _first_axis(axis: int, rank: int) -> int:
    if not isinstance(axis, int) or isinstance(axis, bool):
        raise TypeError(f"axis must be an integer or None, got {type(axis).__name__}")
    if not -rank <= axis < rank:
        raise ValueError(f"axis must be from {-rank} to {rank - 1} for an input of {rank} dimensions, got {axis}")
    return axis % rank
