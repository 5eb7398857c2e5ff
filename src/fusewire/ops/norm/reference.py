"""LayerNorm and RMSNorm in plain PyTorch: the specification, and the fallback."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire.runtime.dropout import drop
from fusewire.runtime.tensors import widened


def normalize(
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
