"""LayerNorm and RMSNorm in plain PyTorch: the specification, and the fallback."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire.kernels.torch.dropout import drop
from fusewire.kernels.torch.gradients import gradients_of
from fusewire.runtime.tensors import Tensors, in_dtype, widened


def norm_fwd(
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
    """Normalise the `width` elements that lie `inner` apart, after dropout and the residual if given."""
    wide = widened(x, residual, weight, bias)
    total = None
    if residual is not None:
        kept = x if seed is None else drop(x.to(wide), seed, width, dropout_p)
        x = total = (kept + residual).to(torch.promote_types(x.dtype, residual.dtype))

    # The leading dimensions stay as they are where they can, since a sharded one cannot be flattened.
    trailing = inner == 1 and x.shape[-1] == width
    outer = x.numel() // max(width * inner, 1)
    rows = (x if trailing else x.reshape(outer, width, inner).transpose(1, 2)).to(wide)
    scale = None if weight is None else weight.to(wide).reshape(width)
    if scale is not None and weight_offset:
        scale = scale + weight_offset
    if center:
        y = F.layer_norm(rows, (width,), scale, None if bias is None else bias.to(wide).reshape(width), eps)
    else:
        y = F.rms_norm(rows, (width,), scale, eps)
    if not trailing:
        y = y.transpose(1, 2).reshape(x.shape)

    if stats_rows is None:
        return y.to(dtype), total, None, None
    values = rows.detach().reshape(stats_rows, width)
    mean = values.mean(1)
    return y.to(dtype), total, mean, ((values - mean[:, None]).square().mean(1) + eps).sqrt()


def norm_bwd(
    x: Tensor, dy: Any, dsum: Any, weight: Any, bias: Any, seed: Any, *options: Any, addend: Tensor | None = None
) -> Tensors:
    """The norm's input was `x`, or `x + addend`. `dsum` is that input's gradient from its other readers."""
    *settings, dx_dtype, dresidual_dtype, parameter_needs = options

    def norm(total: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return norm_fwd(total, None, weight, bias, None, *settings, dy.dtype, None)[0]  # type: ignore[call-arg]

    dtotal, dweight, dbias = dsum, None, None
    if dy is not None:
        needs = (dx_dtype or dresidual_dtype) is not None, *parameter_needs
        dtotal, dweight, dbias = gradients_of(norm, (x if addend is None else x + addend, weight, bias), needs, dy)
        if dtotal is not None and dsum is not None:
            dtotal = dtotal + dsum
    dx = dtotal if dtotal is None or seed is None else drop(dtotal.to(widened(dtotal)), seed, settings[0], settings[5])
    return dx_dtype and in_dtype(dx, dx_dtype), dresidual_dtype and in_dtype(dtotal, dresidual_dtype), dweight, dbias


def modulated_norm_fwd(x: Tensor, scale: Tensor, shift: Tensor, center: bool, eps: float, dtype: torch.dtype) -> Tensor:
    wide = widened(x, scale, shift)
    y = norm_fwd(x, None, None, None, None, x.shape[2], 1, center, eps, 0.0, 0.0, wide, None)[0]
    return (y * scale[:, None] + shift[:, None]).to(dtype)


def modulated_norm_bwd(x: Tensor, dy: Tensor, scale: Tensor, shift: Tensor, center: bool, eps: float) -> Tensors:
    norm = functools.partial(modulated_norm_fwd, center=center, eps=eps, dtype=dy.dtype)
    return gradients_of(norm, (x, scale, shift), (True, True, True), dy)
