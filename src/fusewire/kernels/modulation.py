"""A norm whose weight and bias differ from sample to sample, by one call of a back end's plain norm for each."""

from collections.abc import Callable

import torch
from torch import Tensor

from fusewire.runtime.tensors import Tensors


def forward(
    norm_fwd: Callable[..., Tensors],
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    center: bool,
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    options = x.shape[2], 1, center, eps, 0.0, 0.0, dtype, None
    samples = zip(x, scale, shift, strict=True)
    return torch.stack([norm_fwd(rows, None, weight, bias, None, *options)[0] for rows, weight, bias in samples])  # type: ignore[misc]


def backward(
    norm_bwd: Callable[..., Tensors], x: Tensor, dy: Tensor, scale: Tensor, shift: Tensor, center: bool, eps: float
) -> Tensors:
    options = x.shape[2], 1, center, eps, 0.0, 0.0, x.dtype, None, (True, True)
    samples = zip(x, dy, scale, shift, strict=True)
    found = [norm_bwd(rows, grad, None, weight, bias, None, *options) for rows, grad, weight, bias in samples]
    dx, _, dscale, dshift = zip(*found, strict=True)
    return torch.stack(dx), torch.stack(dscale), torch.stack(dshift)
